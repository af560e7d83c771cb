#include "backends/gpu/runtime/driver.hpp"

#include "core/text.hpp"

namespace faltung::gpu {

void Driver::check(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  const char* text = nullptr;
  error_string(result, &text);
  throw Error(concat("CUDA could not ", action, ": ", text != nullptr ? text : "unknown error",
                     " (", result, ')'));
}

const Driver& driver() {
  static const Driver* const started = [] {
    Driver loaded;
    loaded.check(loaded.init(0), "start");
    return new Driver(loaded);
  }();
  return *started;
}

}  // namespace faltung::gpu
