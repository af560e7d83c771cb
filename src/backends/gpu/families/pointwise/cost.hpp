// The cost model: what a pointwise kernel does, and what each of those things costs.
#pragma once

#include "backends/gpu/runtime/hardware.hpp"

namespace faltung::gpu::pointwise {

struct Counts {
  double jobs = 1;     ///< In the block that has the most.
  double k_tiles = 1;  ///< In each job.

  // For each k-tile.
  double multiply_adds = 0;
  double copied_bytes = 0;
  double narrow_bytes = 0;    ///< Those again for each halving of their copies' width.
  double register_bytes = 0;  ///< Those that go through registers.
  int stages = 2;

  // For each job.
  double stored_sums = 0;
  double narrow_sums = 0;  ///< Those again for each halving of their stores' width.

  // Once.
  double memory_bytes = 0;
  double packed_bytes = 0;
  double partial_bytes = 0;
  double scattered_weights = 0;
};

/// Cycles for one unit of a count, unless the name says otherwise.
struct Costs {
  double multiply_add, copied_byte, narrow_byte, register_byte, k_tile, wait;
  double job, stored_sum, narrow_sum;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  double start, packing, packed_byte, reducing, partial_byte, scattered_weight;
};

/// The table for sm_90.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::pointwise
