// hipRTC compiles the covering list of portable kernels, for waves of 64 and of 32.
#include <gmock/gmock.h>

#include "harness/covering_list.hpp"

namespace faltung::testing {
namespace {

/// An architecture, and one half of the list. The halves keep two cores equally busy.
class Hiprtc : public ::testing::TestWithParam<std::tuple<const char*, int>> {};

TEST_P(Hiprtc, CompilesEveryPortableKernel) {
  const auto [architecture, half] = GetParam();
  std::set<std::string> names;
  int index = 0;
  for (const gpu::KernelSource& source :
       covering_list({.capability = 0, .multiprocessors = 2, .shared_bytes = 64 << 10})) {
    names.insert(source.name);
    if (index++ % 2 != half) continue;
    EXPECT_NE(gpu::Compiler::hiprtc().compile(source, architecture).find(source.name + ".kd"),
              std::string::npos);
  }
  EXPECT_EQ(names, portable_kernel_names());
}

// The first two have waves of 64 and nearly the same instructions, so they share one list.
INSTANTIATE_TEST_SUITE_P(Amd, Hiprtc,
                         ::testing::Values(std::tuple("gfx90a", 0), std::tuple("gfx942", 1),
                                           std::tuple("gfx1100", 0), std::tuple("gfx1100", 1)),
                         [](const auto& test) {
                           return std::get<0>(test.param) +
                                  ('_' + std::to_string(std::get<1>(test.param)));
                         });

}  // namespace
}  // namespace faltung::testing
