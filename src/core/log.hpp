// Messages on standard error. Each goes out in one write, so that threads and ranks do not mingle.
#pragma once

#include <string_view>

namespace faltung {

/// Whether FALTUNG_LOG is set to anything but "" or "0".
bool logging();
/// A line for those who asked. Anything that is not a problem's text form stands behind a `#`.
void log(std::string_view line);
/// Something that went wrong and was worked around. Always shown.
void warn(std::string_view message);

}  // namespace faltung
