// The shape of the Toeplitz kernels' work, which the host chooses and the kernels are compiled for.
//
// Convolving rows with one row of a filter is a product with a banded Toeplitz matrix. For the taps
// a, b and c:
//
//                           a . . .
//     source rows           b a . .         target rows
//   s0 s1 s2 s3 s4 s5   x   c b a .   =   t0 t1 t2 t3
//      (16 of them)         . c b a
//                           . . c b
//                           . . . c
//
// Tensor cores multiply only the blocks that the band crosses. One product takes a block of the
// source from each of two rows, for a pair of the filter's rows, and gives a chunk of the target.
//
// A row of the product is a line: a few target rows that lie a pair apart, and so meet the same
// pairs of source rows. Each such pair is loaded once. With three rows in a line, and two pairs:
//
//                 source rows    0 1   2 3   4 5   6 7
//      target row 0 takes pair    0     1
//      target row 2                     0     1
//      target row 4                           0     1
//
// The odd rows are a line of their own. Where a line spans a small plane, the pairs that would meet
// only padding are not compiled in. Source and target are as in problem/shape.hpp.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

inline constexpr int kChunkColumns = 8;
/// The lines of one matrix product.
inline constexpr int kMatrixLines = 16;

/// The axes of a box, in the order of a tensor's sizes.
enum BoxAxis { kSampleAxis, kChannelAxis, kDepthAxis, kRowAxis, kColumnAxis, kBoxAxes };

/// A box of a tensor in shared memory, which is zero where the tensor ends.
struct SmemPlanes {
  int extent[kBoxAxes] = {1, 1, 1, 1, 1};
  int stride[kBoxAxes] = {0, 0, 0, 0, 1};  ///< In elements.
  int skew = 0;  ///< After each unit of channels, so that neighbouring threads use other banks.

  /// The axis whose elements are adjacent in global memory. A thread moves a unit of a few columns
  /// at a time. If another axis is the adjacent one, a unit has a few of that too, and is
  /// transposed.
  int adjacent = kColumnAxis;
  int unit_across = 1;
  int unit_columns = 1;
  /// How many threads lie along each axis. Together they step through the box.
  int threads[kBoxAxes] = {1, 1, 1, 1, 1};
  bool async = false;  ///< Whether it comes straight to shared memory, and not through registers.

  [[nodiscard]] constexpr bool is_transposed() const { return adjacent != kColumnAxis; }
  [[nodiscard]] constexpr int unit(int axis) const {
    return axis == kColumnAxis ? unit_columns : axis == adjacent ? unit_across : 1;
  }
  [[nodiscard]] constexpr int steps(int axis) const {
    return (extent[axis] - 1) / (unit(axis) * threads[axis]) + 1;
  }
  [[nodiscard]] constexpr int rounds() const {
    return steps(0) * steps(1) * steps(2) * steps(3) * steps(4);
  }
  /// The axis with this place in the order of global memory, counted from the innermost.
  [[nodiscard]] constexpr int axis_at(int place) const {
    constexpr int kOthers[] = {kColumnAxis, kRowAxis, kDepthAxis, kChannelAxis, kSampleAxis};
    if (place == 0) return adjacent;
    return kOthers[place - 1] > adjacent ? kOthers[place - 1] : kOthers[place];
  }
  /// The threads along all axes that lie further inside than this one.
  [[nodiscard]] constexpr int threads_within(int axis) const {
    int count = 1;
    for (int place = 0; place < kBoxAxes && axis_at(place) != axis; ++place)
      count *= threads[axis_at(place)];
    return count;
  }
  /// The loops of one step are outermost, and the others follow global memory.
  [[nodiscard]] constexpr int axis_of_loop(int level) const {
    for (int i = 0;; ++i) {
      const int axis = axis_at(kBoxAxes - 1 - i % kBoxAxes);
      if ((steps(axis) == 1) == (i < kBoxAxes) && level-- == 0) return axis;
    }
  }
  [[nodiscard]] constexpr int start(int channel) const {
    return channel * stride[kChannelAxis] + channel / unit(kChannelAxis) * skew;
  }
  [[nodiscard]] constexpr int place_along(int axis, int at) const {
    return axis == kChannelAxis ? start(at) : at * stride[axis];
  }
  [[nodiscard]] constexpr int size() const { return start(extent[kChannelAxis]); }
};

struct ToeplitzAxis {
  int kernel = 1;
  int dilation = 1;
  int pad = 0;
  /// Whether the source box holds all that the target box's windows reach, padding included.
  /// If not, it holds the whole axis.
  bool haloed = false;
  int lead = 0;  ///< How far before the target box the source box starts.

  /// Where a tap of the target box's first window lies in the source box.
  [[nodiscard]] constexpr int at(int tap) const { return tap * dilation - pad + lead; }
};

struct ToeplitzConfig {
  ToeplitzAxis axes[3];
  bool weight_pass = false;
  bool accumulate = false;
  int element_bytes = 2;
  SmemPlanes source;
  SmemPlanes target;
  /// With two, the next box is under way while this one is multiplied.
  int stages = 1;
  /// Whether the TMA moves the boxes. Their channels are then interleaved: see pixel_boxes.cuh.
  bool tma = false;

  /// The size of a line. A long sequence is folded into several segments of this many chunks.
  int rows = 1;
  int chunks = 1;
  /// A channel's warps: each takes some of the matrices, or in the weight pass of the filter.
  int tile_warps = 1;
  int tap_warps = 1;
  /// A warp's part of the filter: so many taps in depth, by so many pairs of rows.
  int slices = 1;
  int pairs = 1;

  [[nodiscard]] constexpr int channels() const { return target.extent[kChannelAxis]; }
  /// From one chunk of a row to the next, in chunks.
  [[nodiscard]] constexpr int spread() const { return tma ? channels() : 1; }
  /// By how many places the channels of a row are rotated. Eight neighbouring lines all differ.
  [[nodiscard]] constexpr int turn(int sample, int depth, int row) const {
    const int samples = target.extent[kSampleAxis];
    return sample * (samples < 8 ? 8 / samples : 1) + depth * target.extent[kRowAxis] + row;
  }
  [[nodiscard]] constexpr int threads() const { return 32 * channels() * tile_warps * tap_warps; }
  [[nodiscard]] constexpr int segments() const {
    return target.extent[kColumnAxis] / (chunks * kChunkColumns);
  }
  [[nodiscard]] constexpr int lines() const {
    return target.extent[kSampleAxis] * target.extent[kDepthAxis] * target.extent[kRowAxis] / rows *
           segments();
  }
  /// TF32 sums over half as many lines at a time.
  [[nodiscard]] constexpr int matrix_lines() const {
    return weight_pass && element_bytes == 4 ? kMatrixLines / 2 : kMatrixLines;
  }
  [[nodiscard]] constexpr int matrices() const { return (lines() - 1) / matrix_lines() + 1; }

  /// A filter with one row is cut in two, and its halves are the pair.
  [[nodiscard]] constexpr bool is_halved() const { return axes[1].kernel == 1; }
  [[nodiscard]] constexpr int filter_pairs() const { return (axes[1].kernel + 1) / 2; }
  [[nodiscard]] constexpr int pair_blocks() const { return (filter_pairs() - 1) / pairs + 1; }
  /// Blocks of threads that share out the filter.
  [[nodiscard]] constexpr int tap_groups() const {
    return (((axes[0].kernel - 1) / slices + 1) * pair_blocks() - 1) / tap_warps + 1;
  }
  /// From one of a line's rows to the next.
  [[nodiscard]] constexpr int row_step() const { return 2 * axes[1].dilation; }
  /// Where a plane's line with this index has its first row.
  [[nodiscard]] constexpr int first_row(int line) const {
    return line / row_step() * row_step() * rows + line % row_step();
  }
  /// Whether any line meets the source box in its source row with this index.
  [[nodiscard]] constexpr bool may_meet(int row) const {
    const int last = first_row(target.extent[kRowAxis] / rows - 1);
    return is_halved() ? row < 2
                       : row < axes[1].kernel + 2 * (rows - 1) && axes[1].at(row) + last >= 0 &&
                             axes[1].at(row) < source.extent[kRowAxis];
  }

  /// The columns in a block of the source. Only the weight pass has them across its products.
  [[nodiscard]] constexpr int block() const {
    return weight_pass ? kChunkColumns : 16 / element_bytes;
  }
  [[nodiscard]] constexpr int blocks_in_chunk() const { return kChunkColumns / block(); }
  /// A target chunk meets the source blocks at these offsets from it: the band.
  [[nodiscard]] constexpr int first_offset() const {
    const int least = (1 - chunks) * blocks_in_chunk();
    return axes[2].at(0) < least * block() ? least : block_of(axes[2].at(0));
  }
  [[nodiscard]] constexpr int offsets() const {
    const int last = block_of(kChunkColumns - 1 + axes[2].at(axes[2].kernel - 1));
    const int present = source.extent[kColumnAxis] / block() - 1;
    const int count = (axes[2].haloed || last < present ? last : present) - first_offset() + 1;
    return is_halved() ? (count + 1) / 2 : count;
  }
  [[nodiscard]] constexpr int half_columns() const { return offsets() * block(); }
  /// The block that a target chunk meets at its i-th offset. It may lie outside the window.
  [[nodiscard]] constexpr int met(int chunk, int i) const {
    return chunk * blocks_in_chunk() + first_offset() + i;
  }
  /// The source blocks that a line reads of each row.
  [[nodiscard]] constexpr int window() const {
    return axes[2].haloed ? met(chunks - 1, offsets()) : source.extent[kColumnAxis] / block();
  }
  /// In the band, the column of the source minus that of the target at which a tap lies.
  [[nodiscard]] constexpr int diagonal(int tap) const {
    return axes[2].at(tap) - first_offset() * block();
  }

  /// Shared memory holds, in elements: a row of zeros, two barriers, the boxes, and the tables of
  /// weights. The TMA's boxes start on multiples of 256 bytes.
  [[nodiscard]] constexpr int zeros() const {
    const int columns = window() * block();
    return ((columns > chunks * kChunkColumns ? columns : chunks * kChunkColumns) + kChunkColumns) *
           spread();
  }
  [[nodiscard]] constexpr int source_start() const {
    return tma ? (zeros() / 128 + 1) * 128 : zeros();
  }
  [[nodiscard]] constexpr int buffers(const SmemPlanes& planes) const {
    return planes.async ? stages : 1;
  }
  [[nodiscard]] constexpr int target_start() const {
    return source_start() + buffers(source) * source.size();
  }
  [[nodiscard]] constexpr int tables_start() const {
    return target_start() + buffers(target) * target.size();
  }
  /// The entries in the table of one pair of the filter's rows.
  [[nodiscard]] constexpr int table_size() const { return half_columns() + kChunkColumns; }
  /// Sums that a warp of the weight pass lays out at a time, to add their diagonals.
  [[nodiscard]] constexpr int exchange_size() const { return 2 * half_columns() * kChunkColumns; }

  [[nodiscard]] constexpr int block_of(int column) const {
    return (column < 0 ? column - block() + 1 : column) / block();
  }
};

struct ToeplitzArguments {
  DeviceProblem problem;
  TensorRef source;
  TensorRef target;
  Strides w;  ///< The data pass has the filter backwards, from the element at `w_first`.
  Long w_first;
  int batch;
  int channels;
  FastDivmod channel_groups;
  FastDivmod boxes[3];  ///< Along each axis. A job is one box.
  int jobs;
  FastDivmod splits;  ///< They take turns at the jobs.
};

struct ToeplitzTmaArguments {
  TensorMap source;
  TensorMap target;
  ToeplitzArguments rest;
};

}  // namespace faltung::gpu::kernels
