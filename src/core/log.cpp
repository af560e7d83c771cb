#include "core/log.hpp"

#include <cstdio>
#include <cstdlib>

#include "core/text.hpp"

namespace faltung {

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

bool logging() {
  static const bool enabled = is_switched_on("FALTUNG_LOG");
  return enabled;
}

void log(std::string_view line) {
  if (logging()) std::fputs(concat(line, '\n').c_str(), stderr);
}

void warn(std::string_view message) {
  std::string text = "# faltung warning: ";
  text += join(split(message, '\n'), "\n# ") + '\n';
  std::fputs(text.c_str(), stderr);
}

}  // namespace faltung
