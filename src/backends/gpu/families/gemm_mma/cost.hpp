// A model of an implicit GEMM's time. It only has to rank tilings well enough for a short list.
#pragma once

#include "backends/gpu/families/gemm_mma/tiling.hpp"

namespace faltung::gpu::gemm {

/// What one block does for one job.
struct JobCounts {
  double products = 0;    ///< Cycles of the tensor cores.
  double operands = 0;    ///< Cycles of shared memory, for the products.
  double deposits = 0;    ///< The same for filling it.
  double lines_read = 0;  ///< Requests to the L1 cache.
  double lines_written = 0;
  double bytes_read = 0;  ///< From the L2 cache, in whole sectors.
  double bytes_written = 0;
  double filling = 0;     ///< Instructions, for one warp of each warpgroup.
  double storing = 0;     ///< Instructions of each consumer warp.
  double trips = 0;       ///< Round trips to memory that a producer has to wait for.
  double iterations = 0;  ///< Iterations of the pipeline.
  double waits = 0;       ///< How often each consumer waits for a group of products.

  static JobCounts of(const Tiling& tiling);
};

/// The bytes of packed weights, or of partial sums.
int64_t workspace_bytes(const Tiling& tiling, int64_t splits);

double seconds(const Tiling& tiling, const JobCounts& job, int64_t splits,
               const Hardware& hardware);

}  // namespace faltung::gpu::gemm
