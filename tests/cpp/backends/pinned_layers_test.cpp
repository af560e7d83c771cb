// cuda.thin, and the walks of cuda.depthwise_pixels, on layers that take each of their routes.
#include <gtest/gtest.h>

#include "harness/environment.hpp"
#include "harness/pinned_layers.hpp"

namespace faltung::testing {
namespace {

TEST(Thin, ProgramsConformOnAGpu) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  check_thin_layers(device, 4);
}

TEST(Walks, ProgramsConformOnAGpu) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  check_walks(device, 4);
}

}  // namespace
}  // namespace faltung::testing
