// The first thing that every kernel does.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/device/overlap.hpp"

namespace faltung::gpu::kernels {

/// A prefetch is safe before the wait, even if the previous kernel still writes those bytes: its
/// writes go to the same cache.
inline void follow_previous_kernel(const Overlap& overlap) {
  if (threadIdx.x == 0) {
#pragma unroll
    for (const Prefetch& input : overlap.inputs) {
      int run = blockIdx.x;
      if (run >= input.pieces) continue;
      const int piece = input.pieces_per_run.divmod(run);
      prefetch_bulk(input.first + run * input.run_stride + piece * input.piece_bytes,
                    input.piece_bytes);
    }
  }
  if (overlap.waits) grid_dependency_wait();
}

}  // namespace faltung::gpu::kernels
