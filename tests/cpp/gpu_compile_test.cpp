// NVRTC compiles a short list of kernels that covers every template and code path. It needs no GPU.
#include <gmock/gmock.h>

#include <set>

#include "core/text.hpp"
#include "support/covering_list.hpp"
#include "support/environment.hpp"

namespace faltung::testing {
namespace {

class Nvrtc : public ::testing::TestWithParam<int> {};

TEST_P(Nvrtc, CompilesEveryKernel) {
  if (const std::string why = nvrtc_unavailable(); !why.empty()) GTEST_SKIP() << why;
  const std::string architecture = GetParam() == 90 ? "sm_90a" : concat("sm_", GetParam());
  std::set<std::string> names;
  for (const gpu::KernelSource& source :
       covering_list({.capability = GetParam(), .multiprocessors = 2})) {
    EXPECT_NE(gpu::compile(source, architecture).find(source.name), std::string::npos);
    names.insert(source.name.substr(std::string_view("faltung_").size()));
  }
  EXPECT_THAT(
      names, ::testing::IsSupersetOf({"add_slabs", "copy", "depthwise_bands", "depthwise_pixels",
                                      "depthwise_planes", "direct", "direct_weight", "fill", "gemm",
                                      "pack_weights", "tiled", "transpose", "unpack_gradient"}));
}

INSTANTIATE_TEST_SUITE_P(Gpu, Nvrtc, ::testing::Values(80, 90),
                         [](const auto& test) { return concat("sm_", test.param); });

}  // namespace
}  // namespace faltung::testing
