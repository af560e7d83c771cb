#include "support/log.hpp"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "support/fork.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// Never destroyed, since another thread may warn while the process exits.
struct Topics {
  ForkSafeMutex mutex;
  std::set<std::string, std::less<>> names;
};
Topics& warned_of = *new Topics();

}  // namespace

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

bool logging() {
  return made_once([] { return is_switched_on("FALTUNG_LOG"); });
}

void log(std::string_view line) {
  if (logging()) std::fputs(concat(line, '\n').c_str(), stderr);
}

void warn(std::string_view message) {
  std::string text = "# faltung warning: ";
  text += join(split(message, '\n'), "\n# ") + '\n';
  std::fputs(text.c_str(), stderr);
}

void warn_once(std::string_view topic, std::string_view message) {
  std::unique_lock lock(warned_of.mutex);
  const bool first = warned_of.names.emplace(topic).second;
  lock.unlock();
  if (first) warn(message);
}

}  // namespace faltung
