#include "backends/gpu/families/gemm_wgmma/cost.hpp"

#include <algorithm>
#include <cmath>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::wgmma {
namespace {

constexpr double kSector = 32;
constexpr double kCacheLine = 128;

}  // namespace

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/gemm_wgmma/hopper_costs.inc"
  };
  return kCosts;
}

void Counts::add_products(double steps, int matrices, int columns) {
  products += steps * matrices * columns / 2;
  shared_bytes += steps * matrices * (kernels::kWarpgroupRows + columns) * kernels::kStepBytes;
}

void Counts::add_copies(double times, const kernels::LineTile& tile, double real_bytes) {
  shared_bytes += times * tile.box_bytes();
  cached_bytes += times * tile.box.count() * real_bytes;
  copied_boxes += times;
  copied_lines += times * tile.box.count();
}

void Counts::add_amendments(double times, const kernels::LineTile& tile, const Problem& problem,
                            int warps) {
  if (!tile.amended) return;
  const double rounds = 2.0 * ceil_div(tile.box_bytes(), int64_t{warps} * kernels::kTileAlignment);
  if (has_padding_modes(problem)) {
    fill_instructions += times * (40 + 100.0 * ceil_div(tile.box.count(), warps * kWarp));
    trips += times / 2;
  }
  if (!has_prologue(problem) || problem.primal) return;
  shared_bytes += times * 2 * tile.box_bytes();
  fill_instructions += times * (80 + rounds * (20 + 8 * prologue_instructions(problem)));
}

void Counts::add_rows(double times, const kernels::LineTile& tile, double real_bytes, int warps) {
  const double vectors = 1.0 * tile.vectors().count() * tile.vector;
  shared_bytes += times * (tile.rows_bytes() + 2 * vectors * tile.line_bytes);
  cached_bytes += times * tile.rows_bytes() * real_bytes / tile.line_bytes;
  copied_lines += times * tile.rows_bytes() / kCacheLine;
  transposed_bytes += times * vectors * tile.line_bytes / warps;
  copied_boxes += times * tile.rows();
  transposed_boxes += times;
}

void Counts::add_fills(double times, const kernels::LineTile& tile, double real_bytes, int warps,
                       int held_words, int element_bytes, int cache_bytes) {
  const int batch = tile.batch(warps, held_words, element_bytes);
  const auto batches = static_cast<double>(ceil_div(tile.rounds(warps), batch));
  const int loads = tile.own_chunks() * kernels::kChunkBytes / element_bytes;
  const int stores = tile.own_chunks() * tile.vector;

  // A run is what lies together in memory: a row of one channel.
  const double run = 1.0 * tile.vectors().axes[2] * tile.vector * element_bytes;
  const double runs = real_bytes / element_bytes * tile.rows();
  const double bytes = runs * (run + kSector / 2);
  const double piece =
      std::min(run, 1.0 * kWarp / tile.chunk_lanes() * tile.vector * element_bytes);
  shared_bytes += times * (tile.box_bytes() + bytes);
  cached_bytes += times * bytes;
  fill_requests += times * runs * run / piece;
  trips += times * std::max(batches, bytes / cache_bytes);
  fill_instructions += times * batches * batch * (60 + 2 * loads + 7 * stores);
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const double storing = costs.boxed_sum * c.boxed_sums + costs.staged_sum * c.staged_sums +
                         costs.strip_store * c.strip_stores;
  const double multiplying = costs.product * c.products + costs.group * c.groups;
  const double consuming = multiplying + storing + costs.tile;
  const double filling = costs.trip * c.trips + costs.fill_instruction * c.fill_instructions +
                         costs.transposed_byte * c.transposed_bytes +
                         costs.transposed_box * c.transposed_boxes;
  const auto sharp_max = [](auto... terms) { return std::sqrt(smooth_max((terms * terms)...)); };
  const double tile =
      sharp_max(c.hides_stores ? std::max(multiplying, consuming / 2) : consuming,
                costs.shared_byte * c.shared_bytes + costs.request * c.fill_requests,
                std::max(costs.cached_byte, costs.all_cached_byte * c.blocks) * c.cached_bytes,
                costs.distinct_byte * c.blocks * c.distinct_bytes,
                costs.copied_box * c.copied_boxes + costs.copied_line * c.copied_lines,
                costs.source_wait * c.source_waits, costs.weight_wait * c.weight_waits, filling);

  const double memory = costs.memory_share * c.memory_bytes / hardware.bandwidth * hardware.clock;
  const double ends =
      costs.start + costs.first_byte * c.first_bytes + (c.hides_stores ? storing : 0);
  double cycles = sharp_max(c.waves * c.tiles * tile, memory) + c.waves * ends;
  if (c.packed_bytes > 0) cycles += costs.packing + costs.packed_byte * c.packed_bytes;
  if (c.partial_bytes > 0) {
    cycles += costs.reducing + costs.partial_byte * c.partial_bytes +
              costs.scattered_weight * c.scattered_weights;
  }
  return cycles / hardware.clock;
}

}  // namespace faltung::gpu::wgmma
