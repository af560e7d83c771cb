// NVRTC compiles a short list of kernels that covers every template and code path. It needs no GPU.
#include <gmock/gmock.h>

#include <set>

#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

class Nvrtc : public ::testing::TestWithParam<int> {};

TEST_P(Nvrtc, CompilesEveryKernel) {
  if (const std::string why = nvrtc_unavailable(); !why.empty()) GTEST_SKIP() << why;
  const std::string architecture = GetParam() == 90 ? "sm_90a" : concat("sm_", GetParam());
  std::set<std::string> names;
  for (const gpu::KernelSource& source :
       covering_list({.capability = GetParam(), .multiprocessors = 2})) {
    EXPECT_THAT(gpu::require_compiler().compile(source, architecture), HasSubstr(source.name));
    names.insert(source.name);
  }
  std::set<std::string> expected = GetParam() < 80 ? portable_kernel_names() : all_kernel_names();
  std::erase_if(expected, [](const std::string& name) {
    return GetParam() != 90 &&
           (name.find("pointwise") != std::string::npos || name.ends_with("_tma") ||
            name.starts_with("faltung_wgmma") || name.starts_with("faltung_planar"));
  });
  EXPECT_EQ(names, expected);
}

INSTANTIATE_TEST_SUITE_P(Gpu, Nvrtc, ::testing::Values(75, 80, 90),
                         [](const auto& test) { return concat("sm_", test.param); });

}  // namespace
}  // namespace faltung::testing
