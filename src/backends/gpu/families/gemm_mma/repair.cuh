// Mending the rows of a job that have a NaN among their sums.
//
// Cells and bundles put zeros among the weights, and the data pass reads zeros beyond the ends of
// y. Zero times a non-finite value is NaN, which so reaches results whose window does not hold that
// value. A result whose window does hold a NaN is right as it is, and in an overflowed step that is
// nearly all of them. So each lane first searches one window for a NaN, which serves all channels
// of the target. The warp then shares out the results of the remaining windows, and sums them
// directly.
#pragma once

#include "backends/gpu/device/nan_search.cuh"
#include "backends/gpu/families/gemm_mma/block_work.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig>
class Repair {
 public:
  /// `first_row` is the warp's first in the job.
  Repair(const BlockWork<T, kConfig>& work, int job, unsigned first_row)
      : work_(work),
        p_(work.arguments.problem),
        origin_(work.target_origin(job)),
        first_row_(first_row),
        end_channel_(origin_.channel + work.target_channels()),
        first_group_(origin_.channel / work.arguments.target_channels),
        groups_((end_channel_ - 1) / work.arguments.target_channels + 1 - first_group_) {}

  /// A whole warp calls this, after it has stored its sums. Bit i of `rows` marks the row `8 * i +
  /// lane / 4`. If the pass accumulates, nothing has been added to those rows yet.
  void run(unsigned rows) const {
    const unsigned lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll 1
    for (unsigned first = 0; first < kWindows; first += 32) {
      const unsigned row = (first + lane) % kRows;
      const bool marked = (__shfl_sync(~0U, rows, row % 8 * 4) >> row / 8 & 1) != 0;
      const Window window = window_at(first + lane);
      const unsigned wanted = marked && window.exists ? all_groups() : 0;
      bool empty = wanted != 0;
      const unsigned poisoned = wanted != 0 ? search(window, empty) : 0;
      if (empty) write_bias(window);
      const unsigned left = empty ? 0 : kConfig.accumulate ? wanted : wanted & ~poisoned;
      if (!any_in_warp(left != 0)) continue;
#pragma unroll 1
      for (int group = 0; group < groups_; ++group) {
        redo(first, __ballot_sync(~0U, left >> group & 1),
             __ballot_sync(~0U, poisoned >> group & 1), group);
      }
    }
  }

 private:
  static constexpr bool kForward = !kConfig.reversed;
  /// The loads that a lane has under way at a time.
  static constexpr int kInFlight = 8;
  static constexpr unsigned kRows = 16 * kConfig.pipeline.matrices;
  /// One for each row and each position in its cell.
  static constexpr unsigned kWindows = kRows * kConfig.columns.positions();

  struct Window {
    bool exists;
    int sample;
    Long at[3];
  };

  /// A bundle has at most 32 groups.
  unsigned all_groups() const { return ~0U >> (32 - groups_); }

  Window window_at(unsigned index) const {
    constexpr GemmConfig g = kConfig;
    const unsigned row = first_row_ + index % kRows;
    const Coord cell = g.cell(row);
    const Coord position =
        Coord::of(index / kRows, g.columns.cell[0], g.columns.cell[1], g.columns.cell[2]);
    Window window{.sample = origin_.sample + static_cast<int>(cell.sample)};
    window.exists = index < kWindows && row < g.cells() && window.sample < work_.batch();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const int at = origin_.at[a] + static_cast<int>(cell.at[a] * g.period[a] + position.at[a]);
      window.exists &= within(at, work_.arguments.target.extent[a]);
      window.at[a] = at;
    }
    return window;
  }

  unsigned search(const Window& window, bool& empty) const {
    return groups_with_nan<T, kForward, kInFlight>(work_.pointers, p_, window.sample, window.at,
                                                   first_group_, groups_,
                                                   work_.arguments.source_channels, empty);
  }

  void put(const Window& window, int channel, float sum) const {
    work_.epilogue().store(
        work_.target() + (kForward ? p_.y : p_.x).at(window.sample, channel, window.at), sum);
  }

  /// The results of a window that meets nothing, as those between the taps of a long stride.
  void write_bias(const Window& window) const {
#pragma unroll 1
    for (int channel = origin_.channel; channel < end_channel_; ++channel) {
      put(window, channel, work_.epilogue().bias(channel));
    }
  }

  /// Writes one group's results for the windows, from `first` on, that have a bit in `windows`.
  void redo(unsigned first, unsigned windows, unsigned poisoned, int group) const {
    const int width = work_.arguments.target_channels;
    const int begin = max((first_group_ + group) * width, origin_.channel);
    const int channels = min((first_group_ + group + 1) * width, end_channel_) - begin;
    const int count = __popc(windows);
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < count * channels; i += 32) {
      // Neighbouring lanes write neighbouring elements.
      constexpr bool kChannelsLast = kConfig.columns.channels_last;
      const unsigned owner = __fns(windows, 0, (kChannelsLast ? i / channels : i % count) + 1);
      const int channel = begin + (kChannelsLast ? i % channels : i / count);
      const Window window = window_at(first + owner);
      const float sum = (poisoned >> owner & 1) != 0
                            ? __uint_as_float(0x7fffffff)
                            : window_sum<T, kForward, kInFlight>(work_.pointers, p_, window.sample,
                                                                 channel, window.at);
      put(window, channel, sum);
    }
  }

  const BlockWork<T, kConfig>& work_;
  const DeviceProblem& p_;
  Origin origin_;
  unsigned first_row_;
  int end_channel_;
  int first_group_;
  int groups_;
};

}  // namespace faltung::gpu::kernels
