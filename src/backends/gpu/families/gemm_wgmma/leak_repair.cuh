// Mending the results that a non-finite value of another group has reached.
//
// The zeros of a bundle's matrix meet the other groups' channels, and zero times a non-finite value
// is NaN. Such a value leaves no finite sum in its column, so any one row tells which cells are
// suspect, and each thread looks at two. A result whose own window holds a NaN is right as it is,
// and in an overflowed step that is nearly all of them. The rest are written again by the formula.
#pragma once

#include "backends/gpu/device/nan_search.cuh"
#include "backends/gpu/families/gemm_wgmma/store.cuh"

namespace faltung::gpu::kernels {

template <class T, WgmmaConfig kConfig>
class LeakRepair {
 public:
  /// Thread t keeps the sums of the columns 2t and 2t + 1 in its first row.
  LeakRepair(const BlockTiles<T, kConfig>& block, int consumer, const WgmmaSums<kConfig>& sums)
      : block_(block), consumer_(consumer) {
    if constexpr (kConfig.leaks) {
      const unsigned own = thread() / 4;
      float pair[2] = {};
#pragma unroll
      for (int i = 0; i < kConfig.columns / 4; ++i)
        pair[i % 2] = i / 2 == own ? sums[0][i / 2 * 4 + i % 2] : pair[i % 2];
      suspects_ = opaque((is_finite(pair[0]) ? 0 : 1) | (is_finite(pair[1]) ? 0 : 2));
    }
  }

  /// The whole warpgroup calls this once it has stored the tile. `origin` has the consumer's first
  /// channel, and `await_writes` is called before any result is written again.
  template <class Await>
  void run(const Origin& origin, const Await& await_writes) const {
    if (!any_in_warpgroup(consumer_, suspects_ != 0)) return;
    const DeviceProblem& p = block_.arguments.problem;
    const auto width = static_cast<int>(kForward ? p.out_channels : p.in_channels);
    const int end = min(origin.channel + kRows, block_.target_end());
    const int first_group = origin.channel / width;
    const int groups = origin.channel < end ? (end - 1) / width + 1 - first_group : 0;
#pragma unroll 1
    for (unsigned e = 0; e < 2; ++e) {
      const unsigned undecided =
          groups > 0 && (suspects_ >> e & 1) != 0
              ? groups_without_nan(origin, 2 * thread() + e, first_group, groups)
              : 0;
      if (!any_in_warpgroup(consumer_, undecided != 0)) continue;
      // Hazard: the first results must not arrive after these.
      await_writes();
      await_warpgroup(consumer_);

      // The warp takes one cell at a time, and its lanes share the channels.
#pragma unroll 1
      for (unsigned owners = lanes_with(undecided != 0); owners != 0; owners &= owners - 1) {
        const int owner = __ffs(static_cast<int>(owners)) - 1;
        const unsigned wanted = __shfl_sync(~0U, undecided, owner);
        Origin cell = origin;
        block_.move_to_cell(cell, 2 * (thread() / 32 * 32 + owner) + e);
#pragma unroll 1
        for (cell.channel += thread() % 32; cell.channel < end; cell.channel += 32) {
          if ((wanted >> (cell.channel / width - first_group) & 1) != 0) write_directly(cell);
        }
      }
    }
  }

 private:
  static constexpr bool kForward = !kConfig.reversed;
  static constexpr int kRows = kConfig.pipeline.matrices * kWarpgroupRows;
  /// The loads that a lane has under way at a time.
  static constexpr int kInFlight = 8;

  static unsigned thread() { return fresh_thread_index() % unsigned{kWarpgroupThreads}; }

  unsigned groups_without_nan(Origin cell, unsigned column, int first_group, int groups) const {
    if (!block_.move_to_cell(cell, column)) return 0;
    const DeviceProblem& p = block_.arguments.problem;
    const Long at[3] = {cell.at[0], cell.at[1], cell.at[2]};
    bool empty = true;
    return ~0U >> (32 - groups) & ~groups_with_nan<T, kForward, kInFlight>(
                                      block_.pointers, p, cell.sample, at, first_group, groups,
                                      static_cast<int>(kForward ? p.in_channels : p.out_channels),
                                      empty);
  }

  void write_directly(const Origin& cell) const {
    const DeviceProblem& p = block_.arguments.problem;
    const Long at[3] = {cell.at[0], cell.at[1], cell.at[2]};
    block_.epilogue().store(
        block_.target() + (kForward ? p.y : p.x).at(cell.sample, cell.channel, at),
        window_sum<T, kForward, kInFlight>(block_.pointers, p, cell.sample, cell.channel, at));
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  unsigned suspects_ = 0;  ///< A bit for each of the thread's two columns.
};

}  // namespace faltung::gpu::kernels
