#include "backends/cpu/tiles/tiling.hpp"

#include <set>

#include "backends/cpu/hardware.hpp"
#include "backends/cpu/threads.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

constexpr double kCyclesPerSecond = 2.6e9;
constexpr double kCyclesToStartThreads = 5e3;
constexpr double kSurchargePerCache = 0.1;

/// The sizes worth trying for one loop, falling. Each cuts it into nearly equal parts.
std::vector<int64_t> ladder(int64_t extent, int64_t granule) {
  std::vector<int64_t> sizes{extent};
  for (int64_t parts = 2; sizes.back() > granule; parts += std::max<int64_t>(parts / 4, 1)) {
    const int64_t size = round_up(ceil_div(extent, parts), granule);
    if (size < sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

/// Walks from the whole problem to a tile that no neighbour beats.
class Search {
 public:
  Search(const Nest& extents, const Nest& granules,
         const std::function<Estimate(const Grid&)>& model)
      : model_(model), best_{{extents, extents}, model({extents, extents}).seconds()} {
    for (int loop = 0; loop < kLoops; ++loop)
      ladders_[loop] = ladder(extents[loop], granules[loop]);
  }

  Tiling run() {
    while (step_down() || slide() || trade()) continue;
    return best_;
  }

 private:
  static constexpr int kLoops = std::tuple_size_v<Nest>;
  using Rungs = std::array<int64_t, kLoops>;

  bool improves(const Rungs& rungs) {
    Grid grid = best_.grid;
    for (int loop = 0; loop < kLoops; ++loop) {
      if (rungs[loop] < 0 || rungs[loop] >= std::ssize(ladders_[loop])) return false;
      grid.tile[loop] = ladders_[loop][rungs[loop]];
    }
    const double seconds = model_(grid).seconds();
    if (seconds >= best_.seconds) return false;
    best_ = {grid, seconds};
    rungs_ = rungs;
    return true;
  }

  static Rungs moved(Rungs rungs, int loop, int64_t by) {
    rungs[loop] += by;
    return rungs;
  }

  /// Shrinks the loop that gains most by it.
  bool step_down() {
    const Rungs from = rungs_;
    for (int loop = 0; loop < kLoops; ++loop) improves(moved(from, loop, 2));
    return rungs_ != from;
  }

  /// Tries every size of each loop in turn.
  bool slide() {
    const Rungs from = rungs_;
    for (int loop = 0; loop < kLoops; ++loop) {
      for (int64_t rung = 0; rung < std::ssize(ladders_[loop]); ++rung) {
        improves(moved(rungs_, loop, rung - rungs_[loop]));
      }
    }
    return rungs_ != from;
  }

  /// Grows one loop at the expense of another.
  bool trade() {
    const Rungs from = rungs_;
    for (int grown = 0; grown < kLoops; ++grown) {
      for (int shrunk = 0; shrunk < kLoops; ++shrunk) {
        if (grown == shrunk) continue;
        for (const int by : {1, 2, 3}) improves(moved(moved(rungs_, grown, -1), shrunk, by));
      }
    }
    return rungs_ != from;
  }

  const std::function<Estimate(const Grid&)>& model_;
  std::array<std::vector<int64_t>, kLoops> ladders_;
  Rungs rungs_{};
  Tiling best_;
};

}  // namespace

double cache_bytes() {
  // Half, since two threads may share a core; but no less than most of the smallest in common use.
  return made_once(
      [] { return std::max(static_cast<double>(level_two_bytes()) / 2, 320.0 * 1024); });
}

int64_t Grid::count(std::span<const int> loops) const {
  int64_t tiles = 1;
  for (const int loop : loops) tiles *= count(loop);
  return tiles;
}

Region Grid::select(Region region, std::span<const int> loops, int64_t number) const {
  for (const int loop : loops) {
    region.first[loop] = number % count(loop) * tile[loop];
    region.size[loop] = std::min(tile[loop], extents[loop] - region.first[loop]);
    number /= count(loop);
  }
  return region;
}

std::optional<Region> Grid::chunk_after(const Region& task, int64_t chunk,
                                        const std::optional<Region>& next_task) const {
  if (chunk + 1 < count(kSources)) return select(task, kChunkLoop, chunk + 1);
  if (next_task) return select(*next_task, kChunkLoop, 0);
  return std::nullopt;
}

int64_t Grid::number(const Region& region, std::span<const int> loops) const {
  int64_t number = 0;
  int64_t stride = 1;
  for (const int loop : loops) {
    number += region.first[loop] / tile[loop] * stride;
    stride *= count(loop);
  }
  return number;
}

double Estimate::seconds() const {
  // Threads drift apart, so even an equal share ends with some waiting on part of a task.
  const double rounds = static_cast<double>(ceil_div(tasks, planned_threads())) + 0.3;
  const double surcharge = kSurchargePerCache * bytes / cache_bytes();
  const double start = tasks > 1 ? kCyclesToStartThreads : 0;
  return (start + rounds * task_cycles * (1 + surcharge)) / kCyclesPerSecond;
}

Tiling choose_tiling(const Nest& extents, const Nest& granules,
                     const std::function<Estimate(const Grid&)>& model) {
  return Search(extents, granules, model).run();
}

std::vector<Tiling> list_tilings(const Nest& extents, const Nest& granules,
                                 const std::function<Estimate(const Grid&)>& model,
                                 bool runners_up) {
  constexpr int64_t kRunnersUp = 32;
  constexpr double kHopeless = 1.25;
  if (!runners_up) return {choose_tiling(extents, granules, model)};

  // They come from all the tiles that the search has looked at, evenly from best to worst.
  std::set<std::pair<double, Nest>> seen;
  std::vector tilings{choose_tiling(extents, granules, [&](const Grid& grid) {
    const Estimate estimate = model(grid);
    seen.emplace(estimate.seconds(), grid.tile);
    return estimate;
  })};
  const Tiling best = tilings.front();
  std::erase_if(seen, [&](const auto& each) {
    return each.first > kHopeless * best.seconds || each.second == best.grid.tile;
  });
  int64_t rank = 0;
  for (const auto& [seconds, tile] : seen) {
    if (rank++ * kRunnersUp % std::ssize(seen) >= kRunnersUp) continue;
    tilings.push_back({{extents, tile}, seconds, concat(kTileOption, join(tile, "x"))});
  }
  return tilings;
}

}  // namespace faltung::cpu
