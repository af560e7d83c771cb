// What the host and the thin kernels (kernel.cuh) agree on.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

struct ThinAxis {
  int kernel = 1;
  int stride = 1;
  int dilation = 1;
  int box = 1;         ///< The positions of y in one job.
  bool is_cut = true;  ///< False if the data pass knows that one box covers the axis.

  /// The elements of x that the windows of so many adjacent positions cover.
  [[nodiscard]] constexpr int reach(int positions) const {
    return (positions - 1) * stride + (kernel - 1) * dilation + 1;
  }
};

struct ThinConfig {
  ThinAxis axes[3];
  int rank = 1;
  int inputs = 1;   ///< The channels of x.
  int filters = 1;  ///< The channels of y.
  int pixel = 1;    ///< The stride of y along a row.
  bool data_pass = false;
  bool accumulate = false;  ///< In the forward pass.
  /// Whether one access to y takes `pack` adjacent channels. Otherwise it takes a run.
  bool channels_last = false;
  int pack = 1;

  /// A thread's tile of y is `channels` by `runs` runs, each of `run` positions along a row.
  int channels = 1;
  int runs = 1;
  int run = 1;
  int rounds = 1;  ///< The tiles that a thread takes from one box. Only the data pass has several.
  int channel_lanes = 1;
  int position_lanes = 1;

  /// Channels this far apart have rows with the same alignment. A thread keeps to such channels,
  /// and shifts its runs to the left until its boxes start on a multiple of `grain` elements.
  int period = 1;
  int grain = 1;
  bool ragged = false;  ///< Whether a run may lie partly outside its row.
  int row_pitch = 4;    ///< Of the box of x.

  [[nodiscard]] constexpr int threads() const { return channel_lanes * position_lanes; }
  [[nodiscard]] constexpr int tile() const { return channels * runs * run; }
  /// The elements of y in one access.
  [[nodiscard]] constexpr int access() const { return channels_last ? pack : run; }
  /// The rows of taps in one filter.
  [[nodiscard]] constexpr int tap_rows() const { return inputs * axes[0].kernel * axes[1].kernel; }
  [[nodiscard]] constexpr int terms() const { return tap_rows() * axes[2].kernel; }

  /// A block's threads hold one chunk of the channels at a time. In the data pass it goes through
  /// all chunks, and in the others it keeps to one.
  [[nodiscard]] constexpr int chunk() const { return channels * channel_lanes; }
  /// The distance between the channels of a chunk.
  [[nodiscard]] constexpr int spacing() const { return data_pass ? 1 : period; }
  [[nodiscard]] constexpr int chunks() const {
    return (filters / spacing() + chunk() - 1) / chunk() * spacing();
  }

  /// The columns of x that a run's windows cover, and how many of them one access takes.
  [[nodiscard]] constexpr int window() const { return axes[2].reach(run); }
  [[nodiscard]] constexpr int window_access() const {
    const int step = (lead() > 0 ? 1 : run) * axes[2].stride;
    return step % 4 == 0 ? 4 : 2 - step % 2;
  }
  /// The positions before a box that the threads of the data pass reach with their shifts.
  [[nodiscard]] constexpr int lead() const { return data_pass && period > 1 ? grain - 1 : 0; }
  /// The box of x.
  [[nodiscard]] constexpr int extent(int a) const {
    return axes[a].reach(axes[a].box + (a == 2 ? lead() : 0));
  }
  [[nodiscard]] constexpr int plane_pitch() const { return extent(1) * row_pitch; }
  [[nodiscard]] constexpr int planes() const { return inputs * extent(0); }
  /// An odd number of fours keeps neighbouring copies in different banks.
  [[nodiscard]] constexpr int box_pitch() const { return (planes() * plane_pitch() / 4 | 1) * 4; }
  /// The elements of one plane of the box that each thread loads.
  [[nodiscard]] constexpr int pieces() const {
    return (extent(1) * extent(2) + threads() - 1) / threads();
  }
  /// The most boxes that hold one position of x along an axis.
  [[nodiscard]] constexpr int overlaps(int a) const {
    return axes[a].is_cut ? (extent(a) - 1) / (axes[a].box * axes[a].stride) + 1 : 1;
  }

  /// In shared memory, the weights lie by chunk, channel lane, row of taps, tap and channel.
  [[nodiscard]] constexpr int tap_row_pitch() const {
    return (axes[2].kernel * channels + 3) / 4 * 4;
  }
  [[nodiscard]] constexpr int lane_pitch() const {
    return (tap_rows() * tap_row_pitch() / 4 | 1) * 4;
  }
  [[nodiscard]] constexpr int staged_weights() const {
    return (data_pass ? chunks() : 1) * channel_lanes * lane_pitch();
  }
};

/// Sums that each thread passes through shared memory at a time, at the end of the weight pass.
inline constexpr int kThinExchangedSums = 28;

/// The positions of x that each thread takes in the data pass's second kernel.
inline constexpr int kThinAddedPositions = 4;

struct ThinArguments {
  DeviceProblem problem;
  FastDivmod boxes[3];    ///< Along each axis of y.
  FastDivmod extents[3];  ///< Of x.
  int jobs;               ///< The boxes of all samples.
  int splits;             ///< A block takes every so-manyth job.
};

}  // namespace faltung::gpu::kernels
