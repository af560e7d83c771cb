// What the stencil solvers share once a tiling is chosen: splitting the jobs over the grid, keeping
// the most promising schedules, and writing them out as programs.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "backends/gpu/depthwise/tilings.hpp"
#include "backends/gpu/estimate.hpp"

namespace faltung::gpu::depthwise {

/// The lanes of a block along each kind of work.
struct Lanes {
  int channels = 1;
  int blocks = 1;
  int tiles = 1;

  [[nodiscard]] int threads() const {
    return static_cast<int>(round_up(int64_t{channels} * blocks * tiles, kWarp));
  }
};

/// A tiling spread over threads and blocks.
struct Schedule {
  const Tiling* tiling = nullptr;
  Lanes lanes;
  int64_t jobs = 1;  ///< In each channel.
  int64_t jobs_per_split = 1;
  Workload workload;
  double seconds = 0;

  [[nodiscard]] int64_t splits() const { return ceil_div(jobs, jobs_per_split); }
  [[nodiscard]] int64_t channel_groups(const Problem& problem) const;
  [[nodiscard]] int64_t block_groups() const {
    return ceil_div(tiling->shared_blocks, lanes.blocks);
  }

  /// Lengths of a split that fill the GPU a whole number of times, as multiples of `granule`. The
  /// workload's threads and shared memory must be set.
  [[nodiscard]] std::vector<int64_t> split_lengths(const Problem& problem, const Hardware& hardware,
                                                   int64_t granule) const;
  /// Completes the workload, whose counts for each warp must be set, and estimates the time.
  void estimate(const Problem& problem, const Hardware& hardware);

  [[nodiscard]] kernels::StencilArguments arguments(const Problem& problem) const;
  /// The template arguments that both kernels begin with.
  [[nodiscard]] std::string config(const Problem& problem) const;
  /// A program of the one launch, and for the weight pass the sum of its slabs.
  [[nodiscard]] Program program(const Problem& problem, const Hardware& hardware,
                                const std::string& more_options, const Instantiation& kernel,
                                std::vector<std::byte> arguments) const;
};

/// The shared memory that a block's weights take, at its start.
int64_t weight_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes);
/// The shared memory in which the weight pass adds its threads' sums, once all else is done.
int exchange_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes);

/// How many lanes a block may give to blocks of taps.
std::vector<int> block_lane_choices(const Tiling& tiling, int most);

/// How many tilings get schedules, and how many schedules are proposed.
extern std::size_t kScheduledTilings;
extern std::size_t kProposedSchedules;
extern std::size_t kSchedulesPerTiling;
std::vector<std::size_t> tuning_pick(const std::vector<const Schedule*>&);

/// The quickest schedule of each of the best few tilings.
template <class AnySchedule>
std::vector<AnySchedule> best_of(std::vector<AnySchedule> schedules) {
  std::stable_sort(schedules.begin(), schedules.end(),
                   [](const Schedule& a, const Schedule& b) { return a.seconds < b.seconds; });
  std::vector<AnySchedule> best;
  if (kSchedulesPerTiling > 1) {
    std::vector<const Schedule*> all;
    for (auto& s : schedules) all.push_back(&s);
    for (auto i : tuning_pick(all)) best.push_back(schedules[i]);
    return best;
  }
  for (const AnySchedule& schedule : schedules) {
    const auto same = [&](const Schedule& other) { return other.tiling == schedule.tiling; };
    if (std::none_of(best.begin(), best.end(), same)) best.push_back(schedule);
    if (best.size() == kProposedSchedules) break;
  }
  return best;
}

}  // namespace faltung::gpu::depthwise
