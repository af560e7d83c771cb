// The cost model: what a tiling does, and what each of those things costs.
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
  double runs_read = 0;  ///< Separate rows of a channels-first tensor.
  double runs_written = 0;
  double filling = 0;     ///< Instructions, for one warp of each warpgroup.
  double storing = 0;     ///< Instructions of each consumer warp.
  double trips = 0;       ///< Round trips to memory that a producer has to wait for.
  double iterations = 0;  ///< Iterations of the pipeline.
  double waits = 0;       ///< How often each consumer waits for a group of products.

  static JobCounts of(const Tiling& tiling);
};

/// The bytes of packed weights, or of partial sums.
int64_t workspace_bytes(const Tiling& tiling, int64_t splits);

struct Counts {
  JobCounts job;
  kernels::PipelineConfig pipeline;
  int resident_blocks = 1;
  double blocks = 1;
  double jobs = 1;  ///< In the block that has the most.
  double memory_bytes = 0;
  double packed_bytes = 0;
  double partial_bytes = 0;
  double scattered_weights = 0;  ///< Partial sums whose rows are not in the weights' order.

  static Counts of(const Tiling& tiling, const JobCounts& job, int64_t splits);
};

/// Cycles for one unit of a count, unless the name says otherwise.
struct Costs {
  // A multiprocessor's warps share these.
  double product, operand, deposit, line_read, line_written, byte_read, byte_written;
  double run_read, run_written;
  double filling_issue, storing_issue;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  // These are what a warpgroup sits out, while others can go on.
  double filling, filled_line, trip, storing, lone_line_written, wait, iteration, lone_product, job;
  double latency;  ///< From a stage's release until it is full again.
  double start, first_job, packing, packed_byte, reducing, partial_byte, scattered_weight;
};

/// The table for sm_90.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::gemm
