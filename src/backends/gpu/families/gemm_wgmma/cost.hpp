// The cost model: what a schedule does, and what each of those things costs.
#pragma once

#include "backends/gpu/families/gemm_wgmma/config.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "faltung/problem.hpp"

namespace faltung::gpu::wgmma {

/// A schedule's work. A tile is a phase of a job.
struct Counts {
  double waves = 1;
  double blocks = 1;  ///< That run at once.
  double tiles = 1;   ///< In the block that has the most.
  bool hides_stores = false;

  // For each tile.
  double products = 0;  ///< Cycles of the tensor cores.
  double groups = 0;    ///< Of products that are issued together.
  double shared_bytes = 0;
  double cached_bytes = 0;  ///< That come from the L2 cache or go there.
  /// The block's share of those, if blocks that read the same at the same time count as one.
  double distinct_bytes = 0;
  double copied_boxes = 0;
  double copied_lines = 0;  ///< By the TMA.
  /// Loads that follow each other, in the ring of the sources and in that of the weights.
  double source_waits = 0;
  double weight_waits = 0;
  /// What a thread that amends tiles sits out and issues.
  double trips = 0;
  double border_instructions = 0;
  double prologue_instructions = 0;
  double boxed_sums = 0;  ///< Of one thread.

  // Once.
  double first_bytes = 0;  ///< That a block loads before its first product.
  double memory_bytes = 0;
  double packed_bytes = 0;
  double partial_bytes = 0;
  double scattered_weights = 0;

  /// Adds the products of one k-tile's steps with so many matrices of rows.
  void add_products(double steps, int matrices, int columns);
  /// Adds `times` loads of a box, which has so many of its line's bytes in the tensor.
  void add_copies(double times, const kernels::LineTile& tile, double real_bytes);
  /// Adds the amending of such a box by so many warps, if it gets that.
  void add_amendments(double times, const kernels::LineTile& tile, const Problem& problem,
                      int warps);
};

/// Cycles for one unit of a count, unless the name says otherwise.
struct Costs {
  double product, group, shared_byte, cached_byte, all_cached_byte, distinct_byte, copied_box,
      copied_line;
  double source_wait, weight_wait, trip, border_instruction, prologue_instruction;
  double boxed_sum, tile, start, first_byte;
  double memory_share;  ///< A plain copy's speed over the kernel's.
  double packing, packed_byte, reducing, partial_byte, scattered_weight;
};

/// The table for sm_90.
const Costs& hopper_costs();

double seconds(const Counts& counts, const Hardware& hardware, const Costs& costs = hopper_costs());

}  // namespace faltung::gpu::wgmma
