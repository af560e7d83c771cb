// The cost model: what a Toeplitz kernel does, and what each of those things costs.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/config.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "faltung/problem.hpp"

namespace faltung::gpu::toeplitz {

struct Counts {
  int warps = 1;             ///< In a block.
  int resident_blocks = 0;   ///< In a multiprocessor. Zero if a block does not fit.
  int resident_threads = 0;  ///< As in Instantiation.
  int shared_bytes = 0;
  bool loads_ahead = false;

  // What one warp does for one job.
  double products = 0;        ///< In the time of one of 16 by 8 by 16.
  double split_products = 0;  ///< Those of them that are for f32.
  double multiplying_instructions = 0;
  double moving_instructions = 0;
  double shared_cycles = 0;
  double requests = 0;         ///< For lines of the L1 cache.
  double cached_bytes = 0;     ///< That come from the L2 cache or go there, in whole sectors.
  double partial_sectors = 0;  ///< That are written. Memory has to read those first.
  /// And once.
  double fixed_instructions = 0;

  // Of the launch.
  double blocks = 1;
  double jobs = 1;  ///< In a block.
  double memory_bytes = 0;
  double partial_bytes = 0;
};

/// All but the blocks, the jobs and the partial sums, which depend on the splits.
Counts count(const kernels::ToeplitzConfig& config, const Problem& problem,
             const Hardware& hardware);

/// Cycles for one unit of a count, unless the name says otherwise.
struct Costs {
  // A multiprocessor's warps share these.
  double product, split_product, instruction, shared_cycle, request, cached_byte, partial_sector;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  // These are what a warp sits out.
  double lone_product, lone_multiplying, lone_moving, lone_shared_cycle, lone_fixed;
  double wait, awaited_byte, block;
  double start, reducing, partial_byte;
};

/// The table for sm_90.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::toeplitz
