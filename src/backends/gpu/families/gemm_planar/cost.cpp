#include "backends/gpu/families/gemm_planar/cost.hpp"

#include <algorithm>
#include <cmath>

#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::planar {

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/gemm_planar/hopper_costs.inc"
  };
  return kCosts;
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const auto sharp_max = [](auto... terms) { return std::sqrt(smooth_max((terms * terms)...)); };
  const double warps = 4.0 * c.consumers;
  const double columns = c.products * c.columns;
  const double multiplying =
      c.consumers * (std::max(costs.column * columns, costs.narrowest_product * c.products) +
                     costs.group * c.groups + costs.operand * c.operands);
  const double sharing =
      c.consumers * costs.shared_column * columns +
      warps * (costs.load_cycle * c.load_cycles + costs.shared_store * (c.stores + c.shuffles)) +
      costs.filled_byte * c.filled_bytes + costs.copy * c.copies + costs.move * c.moves;
  const double storing = costs.lone_store * (c.stores + c.shuffles / 2) +
                         4 * costs.stored_sector * c.stored_sectors + costs.lone_job;
  const double alone = costs.lone_column * columns + costs.lone_group * c.groups +
                       costs.lone_k_tile * c.k_tiles + costs.lone_load * c.loads +
                       costs.lone_operand * c.operands + (c.stores > 0 ? storing : 0);
  const double filling = costs.copied_box * c.copied_boxes + costs.copied_line * c.copied_lines +
                         costs.round * c.rounds + costs.issued_copy * c.copies +
                         costs.issued_move * c.moves + costs.trip * c.trips;
  const double job =
      sharp_max(multiplying + (c.stores > 0 ? costs.exposed_share * storing : 0), sharing, alone,
                filling, warps * costs.stored_sector * c.stored_sectors, costs.wait * c.waits,
                std::max(costs.cached_byte, costs.all_cached_byte * c.blocks) * c.cached_bytes);

  const double memory = costs.memory_share * c.memory_bytes / hardware.bandwidth * hardware.clock;
  const double ends = costs.start + costs.first_byte * c.first_bytes + storing;
  double cycles = sharp_max(c.waves * c.jobs * job, memory) + c.waves * ends;
  if (c.packed_bytes > 0) cycles += costs.packing + costs.packed_byte * c.packed_bytes;
  if (c.partial_bytes > 0) {
    cycles += costs.reducing + costs.partial_byte * c.partial_bytes +
              costs.scattered_weight * c.scattered_weights;
  }
  return cycles / hardware.clock;
}

}  // namespace faltung::gpu::planar
