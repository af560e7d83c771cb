// cuda.depthwise_bands on a GPU. tests/amd executes the same cases on the CPU.
#include "harness/bands.hpp"

#include <gtest/gtest.h>

#include "backends/gpu/backend.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

void check_on_a_gpu(const std::vector<BandCase>& cases, int capability) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  if (gpu::Gpu::at(device).hardware().capability < capability)
    GTEST_SKIP() << "it needs sm_" << capability;
  std::vector<BandCase> all =
      random_band_cases(samples() / 2, setting("FALTUNG_TEST_SEED", 1), capability);
  all.insert(all.end(), cases.begin(), cases.end());
  for_each_index(device, all.size(),
                 [&](std::size_t i) { check_program(all[i].first, all[i].second, device); });
  check_split_f32(device);
}

TEST(Bands, ProgramsConformOnAGpu) { check_on_a_gpu(band_cases(), 80); }

TEST(Bands, ProgramsWithTheTmaConformOnAGpu) { check_on_a_gpu(band_cases_for_tma(), 90); }

}  // namespace
}  // namespace faltung::testing
