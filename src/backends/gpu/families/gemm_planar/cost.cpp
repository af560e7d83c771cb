#include "backends/gpu/families/gemm_planar/cost.hpp"

#include <algorithm>

#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::planar {

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/gemm_planar/hopper_costs.inc"
  };
  return kCosts;
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const double warps = 4.0 * c.consumers;
  const double columns = c.products * c.columns;
  const Fill& fill = c.fill;
  const double multiplying =
      c.consumers * (std::max(costs.column * columns, costs.narrowest_product * c.products) +
                     costs.group * c.groups + costs.operand * c.operands +
                     costs.cleared_operand * c.cleared_operands);
  const double sharing = c.consumers * costs.shared_column * columns +
                         warps * costs.load_cycle * c.load_cycles +
                         costs.filled_byte * fill.shared_bytes;
  const double alone = costs.lone_column * columns + costs.lone_group * c.groups +
                       costs.lone_k_tile + costs.lone_load * c.loads +
                       costs.lone_operand * c.operands +
                       costs.lone_cleared_operand * c.cleared_operands;
  const double ordering = costs.box * fill.boxes + costs.line * fill.lines +
                          costs.zero_chunk * fill.zero_chunks + costs.run * fill.runs;
  const double fetching =
      std::max(costs.cached_byte, costs.all_cached_byte * c.blocks) * fill.cached_bytes;
  const double k_tile = sharper_max(multiplying, sharing, alone, costs.order + ordering, fetching,
                                    (costs.wait + ordering + fetching) / (c.stages - 0.5));
  const double storing = warps * (std::max(costs.stored_line * c.stored_lines,
                                           costs.stored_sector * c.stored_sectors) +
                                  costs.shuffle * c.shuffles);
  const double job =
      c.k_tiles * k_tile + (c.stores > 0 ? costs.job + costs.part * c.parts + storing : 0);

  const double memory = costs.memory_share * copy_cycles(c.memory_bytes, hardware);
  const double ends = costs.start + costs.first_byte * c.first_bytes;
  const double cycles = sharper_max(c.waves * c.jobs * job, memory) + c.waves * ends;
  return (cycles + weight_launch_cycles(c, costs)) / hardware.clock;
}

}  // namespace faltung::gpu::planar
