// The cost model: what a schedule does, and what each of those things costs.
#pragma once

#include "backends/gpu/runtime/hardware.hpp"

namespace faltung::gpu::planar {

/// A schedule's work. In the weight pass a job is one k-tile.
struct Counts {
  int consumers = 1;
  double waves = 1;
  double blocks = 1;  ///< That run at once.
  double jobs = 1;    ///< In the block that has the most.

  // For each job: of one consumer's warp.
  double products = 0;
  int columns = 0;
  double groups = 0;  ///< Of products that are issued together.
  double k_tiles = 0;
  double loads = 0;
  double load_cycles = 0;  ///< For which those occupy shared memory.
  double operands = 0;
  double stores = 0;
  double stored_sectors = 0;
  double shuffles = 0;

  // For each job: of the block's producer.
  double cached_bytes = 0;  ///< That come from the L2 cache.
  double filled_bytes = 0;
  double copied_boxes = 0;
  double copied_lines = 0;  ///< By the TMA.
  double rounds = 0;        ///< In which each thread finds an access.
  double copies = 0;        ///< A warp's, that are asynchronous.
  double moves = 0;         ///< And those through registers.
  double trips = 0;         ///< To memory, that a thread sits out.
  double waits = 0;         ///< Loads that follow each other round the ring.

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
  double column, narrowest_product, group, operand;
  double shared_column, load_cycle, filled_byte, copy, move, shared_store;
  double lone_column, lone_group, lone_k_tile, lone_load, lone_operand, lone_store, lone_job;
  double stored_sector, exposed_share;
  double cached_byte, all_cached_byte, copied_box, copied_line;
  double round, issued_copy, issued_move, trip, wait;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  double start, first_byte, packing, packed_byte, reducing, partial_byte, scattered_weight;
};

/// The table for sm_90, which bench/fit_costs.cpp prints.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::planar
