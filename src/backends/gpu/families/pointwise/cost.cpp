#include "backends/gpu/families/pointwise/cost.hpp"

#include "backends/gpu/model/cost_model.hpp"

namespace faltung::gpu::pointwise {

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/pointwise/hopper_costs.inc"
  };
  return kCosts;
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const double copying = costs.copied_byte * c.copied_bytes + costs.narrow_byte * c.narrow_bytes +
                         costs.register_byte * c.register_bytes;
  const double k_tile = costs.k_tile + smooth_max(costs.multiply_add * c.multiply_adds, copying,
                                                  costs.wait / (c.stages - 1));
  const double job = costs.job + c.k_tiles * k_tile + costs.stored_sum * c.stored_sums +
                     costs.narrow_sum * c.narrow_sums;
  const double memory = costs.memory_share * copy_cycles(c.memory_bytes, hardware);
  return (costs.start + sharper_max(c.jobs * job, memory) + weight_launch_cycles(c, costs)) /
         hardware.clock;
}

}  // namespace faltung::gpu::pointwise
