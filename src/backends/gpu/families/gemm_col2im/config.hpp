// The shape of the col2im kernel's work, which the host chooses and the kernel is compiled for.
//
// Source position q gives, at tap r, to target position q * stride + r - pad. That is the data pass
// as it stands, and a forward pass at stride one with its filter reversed. A cell is the `stride`
// target positions from q * stride - pad on, so it takes from q and from `halo` positions before q.
//
// The kernel knows three axes. A block walks along the first, a slice of the source in each step,
// and has a box of the other two. Where a layer has fewer, its samples stand in for one.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/pipeline.hpp"

namespace faltung::gpu::kernels {

struct Col2imAxis {
  int kernel = 1;
  int stride = 1;
  int box = 1;      ///< Positions of the source.
  int advance = 1;  ///< From one box to the next. Neighbours share at least a halo.

  [[nodiscard]] constexpr int halo() const { return (kernel - 1) / stride; }
  /// The taps, rounded up to whole cells.
  [[nodiscard]] constexpr int taps() const { return (halo() + 1) * stride; }
  /// The target positions that a box gives to.
  [[nodiscard]] constexpr int reach() const { return (box + halo()) * stride; }
};

/// A product has the box's positions as its rows. Its columns are the taps of the last two axes by
/// the target's channels. In shared memory each column is a plane, with zeros around the box:
///
///     0 0 0 0 0 0 0 0      as many rows as the halo, above and below
///     0 0 x x x x x x      the margin before a row also follows the one above
///     0 0 x x x x x x
///     0 0 0 0 0 0 0 0 0 0
struct Col2imConfig {
  Col2imAxis axes[3];
  bool reversed = false;  ///< Whether the source is y.
  int channels = 1;       ///< Of the target.
  int slabs = 1;          ///< A slab is four chunks of the source's channels, one for each lane.
  int matrices = 1;       ///< Of 16 rows, in each warp.
  /// The positions in one load of a channels-first source. Zero if it is channels-last.
  int vector = 0;
  bool target_channels_last = false;
  bool bias = false;
  bool accumulate = false;

  /// The adjacent positions that one lane has.
  [[nodiscard]] constexpr int run() const { return 2 * matrices; }
  [[nodiscard]] constexpr int threads() const {
    return (axes[1].box * axes[2].box + 8 * run() - 1) / (8 * run()) * 32;
  }
  [[nodiscard]] constexpr int columns() const { return axes[1].taps() * axes[2].taps() * channels; }
  [[nodiscard]] constexpr int octets() const { return (columns() + 7) / 8; }
  /// The slices of the target whose sums are open during a step.
  [[nodiscard]] constexpr int ring() const {
    return axes[0].kernel > axes[0].stride ? axes[0].kernel : axes[0].stride;
  }
  /// The elements of a slice of the target that the box gives to, and each thread's share.
  [[nodiscard]] constexpr int elements() const {
    return axes[1].reach() * axes[2].reach() * channels;
  }
  [[nodiscard]] constexpr int rounds() const { return (elements() - 1) / threads() + 1; }

  /// These count sums. A plane's pitch spreads a warp's stores over all banks.
  [[nodiscard]] constexpr int margin() const { return (axes[2].halo() + 3) / 4 * 4; }
  [[nodiscard]] constexpr int row_pitch() const { return margin() + axes[2].box; }
  [[nodiscard]] constexpr int place(int row, int column) const {
    return (axes[1].halo() + row) * row_pitch() + margin() + column;
  }
  [[nodiscard]] constexpr int plane_pitch() const {
    return (place(axes[1].box + axes[1].halo(), 0) + 11) / 16 * 16 + 4;
  }
  [[nodiscard]] constexpr int slice_pitch() const { return columns() * plane_pitch(); }
  [[nodiscard]] constexpr int step_pitch() const { return axes[0].stride * slice_pitch(); }

  /// Shared memory holds the weights, a chunk for each lane, and then the planes of two steps.
  [[nodiscard]] constexpr int weight_chunks() const {
    return slabs * axes[0].kernel * octets() * 32;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return weight_chunks() * kChunkBytes + 2 * step_pitch() * 4;
  }
};

/// All along the kernel's axes.
struct Col2imArguments {
  EpilogueArguments epilogue;
  TensorRef source;
  TensorRef target;
  Strides w;  ///< `outer` is for the source's channels.
  Long w_first;
  int pad[3];
  int source_channels;
  FastDivmod cells;     ///< Along the first axis, from the first that holds any of the target.
  FastDivmod boxes[2];  ///< Along the other two.
  int steps;            ///< One for each cell of each box of each sample.
  int steps_per_block;
};

}  // namespace faltung::gpu::kernels
