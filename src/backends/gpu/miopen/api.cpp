#include "backends/gpu/miopen/api.hpp"

#include "core/text.hpp"

namespace faltung::gpu::miopen {

Api::Pass Api::find(const std::string& prefix) const {
  return {library[(prefix + "GetSolution").c_str()], library[(prefix + "CompileSolution").c_str()],
          library[(prefix + "Immediate").c_str()]};
}

void Api::check(int status, std::string_view action) const {
  if (status != 0) throw Error(concat("MIOpen could not ", action, ": ", error_string(status)));
}

const Api& api() {
  static const Api* const loaded = new Api();
  return *loaded;
}

}  // namespace faltung::gpu::miopen
