// cuda.thin on layers that take each of its routes.
#include <gtest/gtest.h>

#include "harness/environment.hpp"
#include "harness/thin_layers.hpp"

namespace faltung::testing {
namespace {

TEST(Thin, ProgramsConformOnAGpu) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  check_thin_layers(device, 4);
}

}  // namespace
}  // namespace faltung::testing
