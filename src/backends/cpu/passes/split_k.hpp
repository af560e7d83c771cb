// What the kernels of the weight pass share: how a long sum over pixels is split among threads.
//
// The gradient is cut into tiles, and the pixels into a number of splits that the shape fixes. Each
// (tile, split) is a task with a partial sum of its own, and the partial sums are added in order.
// So the result does not depend on which thread did what.
#pragma once

#include <algorithm>

#include "backends/cpu/threads.hpp"
#include "backends/cpu/tiles/source.hpp"
#include "backends/cpu/tiles/tiling.hpp"

namespace faltung::cpu {

/// Has the kernels fetch what the tiles of x and y will hold in the next region.
inline void announce_factors(const SourceTile& x, const SourceTile& y,
                             const std::optional<Region>& next, Lookahead& lookahead) {
  lookahead.restart();
  if (next) {
    x.announce(*next, lookahead);
    y.announce(swap_channels(*next), lookahead);
  }
  lookahead.set_pace();
}

class SplitSum {
 public:
  /// How many splits keep the threads busy.
  static int64_t splits_for(const Grid& grid);

  /// The cost of one visit to a region of pixels, and of storing a tile.
  struct Costs {
    double region_cycles = 0;
    double store_cycles = 0;
    double partial_bytes = 0;
    double other_bytes = 0;
  };
  static Estimate estimate(const Grid& grid, int64_t splits, const Costs& costs);

  SplitSum(const Grid& grid, int64_t splits, int64_t partial_elements);

  template <class T>
  [[nodiscard]] std::size_t workspace_size() const {
    return splits_ == 1 ? 0 : static_cast<std::size_t>(tiles_ * splits_ * partial_) * sizeof(T);
  }

  /// `make_worker()` gives each thread an object whose `add(region, next, sums)` adds a region's
  /// terms to a partial sum, or else keeps them until `finish(tile, sums)`. `store(tile, sums)`
  /// writes a finished tile, and may be called on any thread.
  template <class T, class MakeWorker, class Store>
  void run(std::byte* workspace, const Context& context, MakeWorker make_worker,
           Store store) const {
    T* partials = reinterpret_cast<T*>(workspace);
    share_tasks(tiles_ * splits_, context, [&](Tasks& tasks) {
      auto worker = make_worker();
      const Scratch<T> own(splits_ == 1 ? partial_ : 0);
      while (const auto task = tasks.next()) {
        T* sums = splits_ == 1
                      ? own.data()
                      : partials + partial_number(*task % tiles_, *task / tiles_) * partial_;
        sum_split(worker, tile(*task % tiles_), split(*task / tiles_), first_region(tasks.peek()),
                  sums);
        if (splits_ == 1) store(tile(*task), sums);
      }
    });
    if (splits_ == 1) return;

    const int64_t shares = ceil_div(partial_, kShare);
    const auto add_share = [&](int64_t number, int64_t share) {
      T* total = partials + partial_number(number, 0) * partial_ + share * kShare;
      for (int64_t later = 1; later < splits_; ++later) {
        add(total + later * partial_, std::min(kShare, partial_ - share * kShare), total);
      }
    };
    if (shares > 1) {
      share_tasks(tiles_ * shares, context, [&](Tasks& tasks) {
        while (const auto task = tasks.next()) add_share(*task / shares, *task % shares);
      });
    }
    share_tasks(tiles_, context, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        if (shares == 1) add_share(*task, 0);
        store(tile(*task), partials + partial_number(*task, 0) * partial_);
      }
    });
  }

 private:
  /// Elements of a partial sum that one task totals.
  static constexpr int64_t kShare = 4096;
  /// Regions that are summed on their own, so that the error does not grow with the image.
  static constexpr int64_t kRegionsPerBlock = 128;

  template <class T>
  static void add(const T* from, int64_t count, T* to) {
    for (int64_t i = 0; i < count; ++i) to[i] += from[i];
  }

  template <class Worker, class T>
  void sum_split(Worker& worker, const Region& tile, Range regions,
                 const std::optional<Region>& after, T* total) const {
    const Scratch<T> block(regions.size() > kRegionsPerBlock ? partial_ : 0);
    for (int64_t first = regions.begin; first < regions.end; first += kRegionsPerBlock) {
      T* sums = first == regions.begin ? total : block.data();
      std::fill_n(sums, partial_, T{});
      for (int64_t i = first; i < std::min(first + kRegionsPerBlock, regions.end); ++i) {
        worker.add(grid_.select(tile, kPixelLoops, i),
                   i + 1 < regions.end ? grid_.select(tile, kPixelLoops, i + 1) : after, sums);
      }
      if constexpr (requires { worker.finish(tile, sums); }) worker.finish(tile, sums);
      if (sums != total) add(sums, partial_, total);
    }
  }

  [[nodiscard]] Region tile(int64_t number) const {
    return grid_.select(grid_.whole(), kFilterLoops, number);
  }
  [[nodiscard]] Range split(int64_t number) const;
  [[nodiscard]] std::optional<Region> first_region(std::optional<int64_t> task) const {
    if (!task) return std::nullopt;
    return grid_.select(tile(*task % tiles_), kPixelLoops, split(*task / tiles_).begin);
  }
  [[nodiscard]] int64_t partial_number(int64_t tile, int64_t split) const {
    return tile * splits_ + split;
  }

  Grid grid_;
  int64_t tiles_;
  int64_t splits_;
  int64_t partial_;
};

}  // namespace faltung::cpu
