// Messages on standard error. Each goes out in one write, so that threads and ranks do not mingle.
#pragma once

#include <string_view>

namespace faltung {

/// Whether an environment variable is set to anything but "" or "0".
bool is_switched_on(const char* variable);

/// Whether FALTUNG_LOG is switched on.
bool logging();
/// A line for those who asked. Anything that is not a problem's text form stands behind a `#`.
void log(std::string_view line);
/// Something that went wrong and was worked around. Always shown.
void warn(std::string_view message);
/// The same, unless this process has had a warning on the topic already.
void warn_once(std::string_view topic, std::string_view message);

}  // namespace faltung
