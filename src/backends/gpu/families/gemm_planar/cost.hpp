// The cost model: what a schedule does, and what each of those things costs.
#pragma once

#include "backends/gpu/runtime/hardware.hpp"

namespace faltung::gpu::planar {

/// What the TMA does to fill stages.
struct Fill {
  double cached_bytes = 0;  ///< That come from the L2 cache.
  double shared_bytes = 0;
  double boxes = 0;
  double lines = 0;        ///< Of those boxes.
  double zero_chunks = 0;  ///< In them, that lie outside the tensor.
  double runs = 0;
};

/// A schedule's work. In the weight pass a job is one k-tile.
struct Counts {
  int consumers = 1;
  double waves = 1;
  double blocks = 1;  ///< That run at once.
  double jobs = 1;    ///< In the block that has the most.

  double k_tiles = 1;  ///< In each job.

  // For each k-tile.
  Fill fill;
  int stages = 2;
  // Of one consumer's warp, as are those for each job.
  double products = 0;
  int columns = 0;
  double groups = 0;  ///< Of products that are issued together.
  double loads = 0;
  double load_cycles = 0;  ///< For which those occupy shared memory.
  double operands = 0;
  double cleared_operands = 0;

  // For each job.
  double parts = 0;
  double stores = 0;
  double stored_lines = 0;
  double stored_sectors = 0;
  double shuffles = 0;

  // Once.
  double first_bytes = 0;  ///< That a block loads before its first product.
  double memory_bytes = 0;
  double packed_bytes = 0;
  double partial_bytes = 0;
  double scattered_weights = 0;
};

/// Cycles for one unit of a count, unless the name says otherwise. A lone cost is what one consumer
/// waits, while the others can go on.
struct Costs {
  double column, narrowest_product, group, operand, cleared_operand;
  double shared_column, load_cycle, filled_byte;
  double lone_column, lone_group, lone_k_tile, lone_load, lone_operand, lone_cleared_operand;
  double cached_byte, all_cached_byte, order, box, line, zero_chunk, run, wait;
  double job, part, stored_line, stored_sector, shuffle;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  double start, first_byte, packing, packed_byte, reducing, partial_byte, scattered_weight;
};

/// The table for sm_90.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::planar
