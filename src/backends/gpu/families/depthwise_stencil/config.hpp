// The shape of a depthwise kernel's work, which the host chooses and the kernel is compiled for.
//
// All three passes are one operation here: windows slide over a source, and each meets one element
// of a target. The forward and weight passes slide over x with y as the target. The data pass
// slides the reversed filter over y, which it reads as if stride - 1 zeros stood between elements.
// The backward pass is a data pass in which each element of y also meets x at the target's place.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// One axis of a stencil. Target position o reads, at tap r, source position
/// (o * down + r * dilation - pad) / up, if that is whole.
struct StencilAxis {
  int kernel = 1;
  int down = 1;
  int up = 1;
  int dilation = 1;
  int pad = 0;

  int outputs = 1;  ///< Outputs in a thread's tile. A multiple of `up`.
  /// The distance between those outputs: one, or the dilation so that they share their inputs.
  int step = 1;
  int taps = 1;  ///< Taps in one tap block, which is unrolled. All of them, or a multiple of `up`.

  /// If the axis has a border: the elements at either end of a window that may lie beyond the
  /// source.
  int before = 0;
  int after = 0;
  /// Whether the border is the target's. The first and the last tile then also take the products
  /// of the positions in it that repeat their outputs.
  bool folds = false;

  [[nodiscard]] constexpr int tap_blocks() const { return (kernel + taps - 1) / taps; }
  /// Where, between two source elements, a tile's first window starts.
  [[nodiscard]] constexpr int phase() const { return (-pad % up + up) % up; }
  /// The source position at which the window of the tile at `position` starts.
  [[nodiscard]] constexpr int origin(int position) const {
    return position / up * down - (pad + phase()) / up;
  }
  /// The source elements, from the origin on, that `count` adjacent outputs reach with all taps.
  [[nodiscard]] constexpr int reach(int count) const {
    return ((count - 1) * down + (kernel - 1) * dilation + phase()) / up + 1;
  }
  /// How far a window moves from one block of taps to the next.
  [[nodiscard]] constexpr int advance() const { return taps * dilation / up; }
  /// The elements, `step` apart, of the window that serves a tile and `count` taps.
  [[nodiscard]] constexpr int inputs(int count) const {
    return ((outputs - 1) * step * down + (count - 1) * dilation + phase()) / up / step + 1;
  }
  /// The element of that window that an output reads at a tap, or -1.
  [[nodiscard]] constexpr int input(int output, int tap) const {
    const int fine = output * step * down + tap * dilation + phase();
    return fine % up == 0 ? fine / up / step : -1;
  }
  /// The tap, below `count`, at which an output reads an element of the window, or -1.
  [[nodiscard]] constexpr int tap(int output, int element, int count) const {
    const int fine = element * step * up - output * step * down - phase();
    return fine >= 0 && fine % dilation == 0 && fine / dilation < count ? fine / dilation : -1;
  }
  /// The position of a tile's first output. With a step, that many tiles interleave.
  [[nodiscard]] constexpr int position(int tile) const {
    return tile / step * step * outputs + tile % step;
  }
  /// The `down` taps from this one on meet no element twice as the window slides, and start at or
  /// before the source does. Where they reach all of it, they can add it up.
  [[nodiscard]] constexpr int first_covering_tap() const {
    return pad / dilation < kernel - down ? pad / dilation : kernel - down;
  }
  [[nodiscard]] constexpr bool is_covering(int tap) const {
    return tap >= first_covering_tap() && tap < first_covering_tap() + down;
  }
};

struct Stencil {
  StencilAxis axes[3];
  bool reversed = false;  ///< The data pass.
  int multiplier = 1;     ///< Channels of y for each of x.
  /// A thread takes several adjacent channels, or reads and writes runs along a row; never both.
  int channels = 1;
  int source_run = 1;
  int target_run = 1;
  /// The bias gradient is the sum of the source, as in a transposed layer, and not of the target.
  bool sums_source = false;
  bool backward = false;  ///< A data pass that also sums the gradients of the weight pass.

  [[nodiscard]] constexpr int outputs() const {
    return axes[0].outputs * axes[1].outputs * axes[2].outputs;
  }
  [[nodiscard]] constexpr int taps() const {
    return axes[0].kernel * axes[1].kernel * axes[2].kernel;
  }
  [[nodiscard]] constexpr int block_taps() const {
    return axes[0].taps * axes[1].taps * axes[2].taps;
  }
  [[nodiscard]] constexpr int tap_blocks() const {
    return axes[0].tap_blocks() * axes[1].tap_blocks() * axes[2].tap_blocks();
  }
  /// Source channels that are summed into each target channel.
  [[nodiscard]] constexpr int gathered() const { return reversed ? multiplier : 1; }
  /// The first of them.
  [[nodiscard]] constexpr int source_channel(int target_channel) const {
    return reversed ? target_channel * multiplier : target_channel / multiplier;
  }
  /// Unused elements before a row's window, which make its runs aligned.
  [[nodiscard]] constexpr int lead() const {
    return (axes[2].origin(0) % source_run + source_run) % source_run;
  }
  /// The runs that cover a row's window.
  [[nodiscard]] constexpr int runs(int count) const {
    return (lead() + axes[2].inputs(count) + source_run - 1) / source_run;
  }

  /// In shared memory, a thread's weights lie block by block, and are read four at a time.
  [[nodiscard]] constexpr int block_pitch() const { return (block_taps() * channels + 3) / 4 * 4; }
  /// An odd number of such fours keeps neighbouring threads' weights in different banks.
  [[nodiscard]] constexpr int weights_pitch() const {
    return (gathered() * tap_blocks() * block_pitch() / 4 | 1) * 4;
  }
  /// A thread's sums in the weight pass: for each channel, a block of taps and then the bias.
  [[nodiscard]] constexpr int sums() const { return (block_taps() + 1) * channels; }
};

/// Sums that each thread passes through shared memory at a time, at the end of the weight pass. A
/// 5x5 filter and its bias take one round.
inline constexpr int kExchangedSums = 26;

/// How the threads of a block, or the blocks of the grid, share out the work.
struct WorkGrid {
  FastDivmod channels;    ///< Each takes Stencil::channels adjacent ones.
  FastDivmod tap_blocks;  ///< Only the weight pass shares out tap blocks.
  FastDivmod tiles;       ///< For the grid: the splits.
};

struct StencilArguments {
  DeviceProblem problem;
  TensorRef source;
  TensorRef target;
  Strides w;
  int channels;  ///< Of the target.
  WorkGrid threads;
  WorkGrid grid;
  FastDivmod slice_splits;  ///< A slice is a sample if each has an affine or moments of its own.
  int jobs;                 ///< In each channel of a slice: tiles, or boxes of tiles.
};

struct PixelsArguments {
  StencilArguments stencil;
  FastDivmod tiles[3];  ///< Along each axis of the target.
  int walk;             ///< In walk_kernel.cuh: the slices that count as one tile along the depth.
};

/// How the planes kernel stages boxes of several channels in shared memory.
struct Staging {
  /// The last axis along which a box is less than the whole, or -1. Along it and the axes after
  /// it, a box is one run of memory.
  int cut = -1;
  bool target = true;  ///< Whether the target is staged too, rather than written from registers.
};

struct PlanesArguments {
  struct Buffer {
    int start[2];  ///< In elements, for even and odd jobs.
    int plane;     ///< Pitches. Each equals the stride in global memory, modulo 16 bytes.
    int slice;
    int row;
    FastDivmod slices;  ///< The most runs along each axis that is before the cut.
    FastDivmod rows;
    FastDivmod lanes;  ///< Threads that share one run.
  };

  StencilArguments stencil;
  int box[3];           ///< Extents of the target.
  FastDivmod boxes[3];  ///< Along each axis.
  FastDivmod tiles[3];  ///< In a box.
  Buffer source;
  Buffer target;
};

}  // namespace faltung::gpu::kernels
