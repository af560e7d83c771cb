#pragma once

#include "backends/gpu/device/weight_sum.cuh"
#include "backends/gpu/families/weight_runs/config.hpp"

namespace faltung::gpu::kernels {

/// A thread's run of kRun channels.
template <int kRun>
struct MatrixRun {
  int row, tap, channel;
  int offset;  ///< In the matrix.

  MatrixRun(const WeightRunsArguments& arguments, int index) : row(index) {
    const int run = arguments.inner_runs.divmod(row);
    tap = arguments.taps.divmod(row);
    channel = (arguments.outer_runs.divmod(row) * arguments.inner_runs.value + run) * kRun;
    const int runs = arguments.outer_runs.value * arguments.inner_runs.value;
    offset = (row * arguments.taps.value + tap) * runs * kRun + channel;
  }

  Weight first(const WeightRunsArguments& arguments) const {
    int depth = tap;
    const int width = arguments.width.divmod(depth);
    const int height = arguments.height.divmod(depth);
    return {{depth, height, width},
            arguments.reversed ? row : channel,
            arguments.reversed ? channel : row};
  }
};

}  // namespace faltung::gpu::kernels
