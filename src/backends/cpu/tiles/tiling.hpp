// Cutting a nest of loops into tiles, and choosing their size from a model of their cost.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/tiles/stencil.hpp"

namespace faltung::cpu {

struct Grid {
  Nest extents{};
  Nest tile{};

  [[nodiscard]] int64_t count(int loop) const { return ceil_div(extents[loop], tile[loop]); }
  [[nodiscard]] int64_t count(std::span<const int> loops) const;
  /// Narrows a region to one tile of these loops. The first loop varies fastest with `number`.
  [[nodiscard]] Region select(Region region, std::span<const int> loops, int64_t number) const;
  [[nodiscard]] std::optional<Region> select(const Region& region, std::span<const int> loops,
                                             std::optional<int64_t> number) const {
    return number ? std::optional(select(region, loops, *number)) : std::nullopt;
  }
  /// What a thread works on after one chunk of a task's sources, if that is known.
  [[nodiscard]] std::optional<Region> chunk_after(const Region& task, int64_t chunk,
                                                  const std::optional<Region>& next_task) const;
  /// The inverse of `select`.
  [[nodiscard]] int64_t number(const Region& region, std::span<const int> loops) const;
  [[nodiscard]] Region whole() const { return {{}, extents}; }
  /// Positions in a whole tile, over its batch.
  [[nodiscard]] int64_t pixels() const {
    return tile[kBatch] * tile[kPositions] * tile[kPositions + 1] * tile[kPositions + 2];
  }
};

/// The loops over the batch and the positions, innermost first.
inline constexpr std::array<int, 4> kPixelLoops{kPositions + kWidth, kPositions + kHeight,
                                                kPositions + kDepth, kBatch};

/// The loops that cut the weights, or their gradient.
inline constexpr std::array<int, 3> kFilterLoops{kSources, kTargets, kGroups};

/// The loop that the forward and data passes sum over, a chunk at a time.
inline constexpr std::array<int, 1> kChunkLoop{kSources};

/// The part of the L2 cache that one thread may count on.
double cache_bytes();

/// What a model says of one size of tile.
struct Estimate {
  int64_t tasks = 1;
  double task_cycles = 0;
  double bytes = 0;  ///< That a task keeps coming back to.

  /// The time to the end of the last task, with a surcharge for the bytes. Even a tile that fits L2
  /// shares it with the next, and nothing prefetches a thread's first.
  [[nodiscard]] double seconds() const;
};

struct Tiling {
  Grid grid;
  double seconds = 0;
  std::string option;  ///< What a recipe adds for it, such as ",tile=1x1x64x32x1x14x56".
};

/// Searches for the tile that takes least time. Its sizes are multiples of `granules`, or whole.
Tiling choose_tiling(const Nest& extents, const Nest& granules,
                     const std::function<Estimate(const Grid&)>& model);

/// That tiling, which needs no option. With `runners_up`, dozens of others follow it.
std::vector<Tiling> list_tilings(const Nest& extents, const Nest& granules,
                                 const std::function<Estimate(const Grid&)>& model,
                                 bool runners_up);

inline constexpr std::string_view kTileOption = ",tile=";

}  // namespace faltung::cpu
