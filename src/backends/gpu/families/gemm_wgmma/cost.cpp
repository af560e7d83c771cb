#include "backends/gpu/families/gemm_wgmma/cost.hpp"

#include <algorithm>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::wgmma {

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
    border_instructions += times * (40 + 100.0 * ceil_div(tile.box.count(), warps * kWarp));
    trips += times / 2;
  }
  if (!has_prologue(problem) || problem.primal) return;
  shared_bytes += times * 2 * tile.box_bytes();
  prologue_instructions += times * (80 + rounds * (20 + 8 * gpu::prologue_instructions(problem)));
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const double storing = costs.boxed_sum * c.boxed_sums;
  const double multiplying = costs.product * c.products + costs.group * c.groups;
  const double consuming = multiplying + storing + costs.tile;
  const double amending = costs.trip * c.trips + costs.border_instruction * c.border_instructions +
                          costs.prologue_instruction * c.prologue_instructions;
  const double tile =
      sharper_max(c.hides_stores ? std::max(multiplying, consuming / 2) : consuming,
                  costs.shared_byte * c.shared_bytes,
                  std::max(costs.cached_byte, costs.all_cached_byte * c.blocks) * c.cached_bytes,
                  costs.distinct_byte * c.blocks * c.distinct_bytes,
                  costs.copied_box * c.copied_boxes + costs.copied_line * c.copied_lines,
                  costs.source_wait * c.source_waits, costs.weight_wait * c.weight_waits, amending);

  const double memory = costs.memory_share * copy_cycles(c.memory_bytes, hardware);
  const double ends =
      costs.start + costs.first_byte * c.first_bytes + (c.hides_stores ? storing : 0);
  const double cycles = sharper_max(c.waves * c.tiles * tile, memory) + c.waves * ends;
  return (cycles + weight_launch_cycles(c, costs)) / hardware.clock;
}

}  // namespace faltung::gpu::wgmma
