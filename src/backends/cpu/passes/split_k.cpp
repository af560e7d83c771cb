#include "backends/cpu/passes/split_k.hpp"

namespace faltung::cpu {

int64_t SplitSum::splits_for(const Grid& grid) {
  // More tasks end more evenly, but each has a partial sum to clear and to add.
  constexpr int64_t kMaxFiltersInSmallPartial = 1024;
  const int64_t filters = grid.tile[kGroups] * grid.tile[kTargets] * grid.tile[kSources];
  const int64_t tasks_per_thread = filters <= kMaxFiltersInSmallPartial ? 12 : 4;
  const int64_t threads = planned_threads();
  const int64_t tiles = grid.count(kFilterLoops);
  return std::min(ceil_div(tasks_per_thread * threads, tiles), grid.count(kPixelLoops));
}

Estimate SplitSum::estimate(const Grid& grid, int64_t splits, const Costs& costs) {
  constexpr double kCyclesPerPartialByte = 0.25;
  const auto regions = static_cast<double>(ceil_div(grid.count(kPixelLoops), splits));
  const double partial = splits == 1 ? 0 : costs.partial_bytes * kCyclesPerPartialByte;
  return {.tasks = grid.count(kFilterLoops) * splits,
          .task_cycles = regions * costs.region_cycles + partial +
                         costs.store_cycles / static_cast<double>(splits),
          .bytes = costs.partial_bytes + costs.other_bytes};
}

SplitSum::SplitSum(const Grid& grid, int64_t splits, int64_t partial_elements)
    : grid_(grid),
      tiles_(grid.count(kFilterLoops)),
      splits_(splits),
      partial_(round_up(partial_elements, kLineBytes / sizeof(float))) {}

Range SplitSum::split(int64_t number) const {
  const int64_t regions = grid_.count(kPixelLoops);
  const auto start = [&](int64_t i) {
    return regions / splits_ * i + std::min(i, regions % splits_);
  };
  return {start(number), start(number + 1)};
}

}  // namespace faltung::cpu
