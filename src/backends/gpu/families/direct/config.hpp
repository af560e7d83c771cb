// What the host hands to the direct kernels.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

struct DirectWeightArguments {
  DeviceProblem problem;
  int splits;  ///< With one, there are no partial sums.
};

}  // namespace faltung::gpu::kernels
