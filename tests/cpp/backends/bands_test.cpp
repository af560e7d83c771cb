// cuda.depthwise_bands on a GPU. tests/amd executes the same cases on the CPU.
#include "harness/bands.hpp"

#include <gtest/gtest.h>

#include "backends/gpu/backend.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

TEST(Bands, ProgramsConformOnAGpu) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  if (gpu::Gpu::at(device).hardware().capability < 80) GTEST_SKIP() << "it needs sm_80";
  std::vector<BandCase> cases = band_cases();
  std::ranges::move(random_band_cases(samples(), setting("FALTUNG_TEST_SEED", 1)),
                    std::back_inserter(cases));
  for_each_index(device, cases.size(),
                 [&](std::size_t i) { check_program(cases[i].first, cases[i].second, device); });
  check_split_f32(device);
}

}  // namespace
}  // namespace faltung::testing
