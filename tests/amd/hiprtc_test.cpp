// hipRTC compiles the covering list of portable kernels, for waves of 64 and of 32.
#include <gmock/gmock.h>

#include "harness/covering_list.hpp"

namespace faltung::testing {
namespace {

class Hiprtc : public ::testing::TestWithParam<const char*> {};

TEST_P(Hiprtc, CompilesEveryPortableKernel) {
  std::set<std::string> names;
  for (const gpu::KernelSource& source :
       covering_list({.capability = 0, .multiprocessors = 2, .shared_bytes = 64 << 10})) {
    EXPECT_NE(gpu::Compiler::hiprtc().compile(source, GetParam()).find(source.name + ".kd"),
              std::string::npos);
    names.insert(source.name);
  }
  EXPECT_EQ(names, portable_kernel_names());
}

INSTANTIATE_TEST_SUITE_P(Amd, Hiprtc, ::testing::Values("gfx90a", "gfx942", "gfx1100"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace faltung::testing
