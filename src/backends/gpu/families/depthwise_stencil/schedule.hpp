// What the stencil solvers share once a tiling is chosen: splitting the jobs over the grid, keeping
// the most promising schedules, and writing them out as programs.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "backends/gpu/families/depthwise_stencil/tilings.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::stencil {

/// The lanes of a block along each kind of work.
struct Lanes {
  int channels = 1;
  int tap_blocks = 1;
  int tiles = 1;

  [[nodiscard]] int threads() const {
    return static_cast<int>(round_up(int64_t{channels} * tap_blocks * tiles, kWarp));
  }
  [[nodiscard]] bool suit(const Recipe& wanted) const {
    return wanted.allows("lanes", channels, 2) && wanted.allows("lanes", tap_blocks, 1) &&
           wanted.allows("lanes", tiles);
  }
};

/// A tiling spread over threads and blocks.
struct Schedule {
  const Tiling* tiling = nullptr;
  Lanes lanes;
  int64_t slices = 1;
  int64_t jobs = 1;  ///< In each channel of a slice.
  int64_t jobs_per_split = 1;
  Workload workload;
  double seconds = 0;

  /// Walks that differ only in their length share a kernel.
  [[nodiscard]] std::tuple<const Tiling*, int, int, int> kind() const {
    if (tiling->walk == 0) return {tiling, 0, 0, 0};
    const kernels::Stencil& s = tiling->stencil;
    return {nullptr, s.channels, s.axes[kHeight].outputs, s.axes[kWidth].outputs};
  }
  [[nodiscard]] int64_t splits() const { return slices * ceil_div(jobs, jobs_per_split); }
  [[nodiscard]] int64_t channel_groups(const Problem& problem) const;
  [[nodiscard]] int64_t block_groups() const {
    return ceil_div(tiling->shared_tap_blocks, lanes.tap_blocks);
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
  /// A program of the one launch, and for the weight pass its split-K reduction.
  [[nodiscard]] Program program(const Problem& problem, const Hardware& hardware,
                                const std::string& more_options, const Instantiation& kernel,
                                std::vector<std::byte> arguments) const;
};

/// The shared memory that a block's weights take, at its start.
int64_t weight_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes);
/// The shared memory in which a block adds its threads' sums or moments, once all else is done.
int exchange_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes);

/// How many lanes a block may give to blocks of taps.
std::vector<int> block_lane_choices(const Tiling& tiling, int most);

/// How many tilings get schedules.
inline constexpr std::size_t kScheduledTilings = 24;

}  // namespace faltung::gpu::stencil
