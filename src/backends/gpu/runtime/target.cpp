#include "backends/gpu/runtime/target.hpp"

#include <algorithm>
#include <set>

#include "backends/gpu/runtime/cuda.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

Target cuda_target(int capability) {
  // A driver loads machine code from any NVRTC of its own major version, or of an earlier one.
  const int driver_major = cuda_driver().major_version();
  std::vector<std::string> reasons;
  for (const int major : nvrtc_majors(driver_major)) {
    try {
      const Compiler& nvrtc = Compiler::nvrtc(major);
      if (auto architecture = nvrtc_architecture(capability, nvrtc.capabilities())) {
        return {&nvrtc, *std::move(architecture)};
      }
      reasons.push_back(concat(nvrtc.name(), " needs a newer GPU"));
    } catch (const UnsupportedError& error) {
      reasons.emplace_back(error.what());
    }
  }
  if (reasons.empty()) reasons.emplace_back("the driver is too old for NVRTC 12");
  throw UnsupportedError(concat("nothing compiles for sm_", capability, " under a driver for CUDA ",
                                driver_major, ": ", join(reasons, "; ")));
}

std::string nvrtc_versions() {
  int count = 0;
  try {
    count = cuda_driver().device_count();
  } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): NVRTC needs no driver.
  }
  if (count == 0) return require_compiler().name();

  std::set<std::string> names;
  std::string reason;
  for (int index = 0; index < count; ++index) {
    try {
      names.insert(target_for(cuda_driver().describe(index)).compiler->name());
    } catch (const UnsupportedError& error) {
      reason = error.what();
    }
  }
  if (names.empty()) throw UnsupportedError(reason);
  return join(names, " and ");
}

}  // namespace

std::optional<std::string> nvrtc_architecture(int capability, std::span<const int> known) {
  const auto knows = [&](int wanted) { return std::ranges::find(known, wanted) != known.end(); };
  if (knows(capability)) return concat("sm_", capability, capability == 90 ? "a" : "");
  // Machine code also runs on later GPUs of its major version. Only each version's first will do,
  // since some of the others are Tegra's, whose code runs nowhere else.
  const int first = capability / 10 * 10;
  if (knows(first)) return concat("sm_", first);
  // The driver is as new as its GPU, so it can finish an older NVRTC's PTX.
  for (int earlier = first - 10; earlier > 0; earlier -= 10) {
    if (knows(earlier)) return concat("compute_", earlier);
  }
  return std::nullopt;
}

Target target_for(const Driver::Description& gpu) {
  if (gpu.amd_architecture.empty()) return cuda_target(gpu.hardware.capability);
  return {&Compiler::hiprtc(), gpu.amd_architecture};
}

std::string compiler_version(Device::Kind kind) {
  if (kind == Device::Kind::hip) return Compiler::hiprtc().name();
  static const auto* const versions = new std::string(nvrtc_versions());
  return *versions;
}

}  // namespace faltung::gpu
