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
// Tensor cores multiply only the 8x8 blocks that the band crosses. Rows are counted in chunks of
// eight columns, which is what they read at a time. Source and target are as in problem/shape.hpp.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

inline constexpr int kChunkColumns = 8;
/// The rows of one matrix product.
inline constexpr int kMatrixRows = 16;

/// A box of a tensor in shared memory: planes whose rows start on chunks, zero where the tensor
/// ends.
struct SmemPlanes {
  int channels = 1;
  int samples = 1;
  int extent[3] = {1, 1, kChunkColumns};
  int pitch = kChunkColumns;  ///< Of a row, in elements.

  /// A thread moves units of several channels by several columns. Its accesses to global memory are
  /// along the channels if they are last, and else along the columns.
  bool channels_last = false;
  int unit_channels = 1;
  int unit_columns = 1;

  [[nodiscard]] constexpr int rows() const { return samples * extent[0] * extent[1]; }
  [[nodiscard]] constexpr int units() const {
    return channels / unit_channels * rows() * (extent[2] / unit_columns);
  }
  /// The registers that hold one unit.
  [[nodiscard]] constexpr int unit_words() const {
    const int pack = channels_last ? unit_channels : unit_columns;
    return unit_channels * unit_columns / (pack == 1 ? 1 : 2);
  }
  /// Where a channel begins. Units that neighbouring threads move are skewed into different banks.
  [[nodiscard]] constexpr int start(int channel) const {
    const int packs = channels / unit_channels;
    const int pack_size = unit_channels * rows() * pitch;
    const int wanted = packs < 8 ? 64 / packs / kChunkColumns * kChunkColumns : kChunkColumns;
    const int skew = channels_last ? ((wanted - pack_size) % 64 + 64) % 64 : 0;
    return channel * rows() * pitch + channel / unit_channels * skew;
  }
  [[nodiscard]] constexpr int size() const { return start(channels); }
};

struct ToeplitzAxis {
  int kernel = 1;
  int dilation = 1;
  int pad = 0;
  /// Whether the source box holds all that the target box's windows reach, padding included.
  /// If not, it holds the whole axis and nothing more.
  bool haloed = false;
};

struct ToeplitzConfig {
  ToeplitzAxis axes[3];
  bool reversed = false;
  bool accumulate = false;
  SmemPlanes source;
  SmemPlanes target;

  /// A row of a matrix is a segment of this many chunks. Long rows are folded into several.
  int chunks = 1;
  /// A channel's warps: each takes some of the matrices, or in the weight pass of the filter's
  /// rows.
  int tile_warps = 1;
  int tap_warps = 1;
  int matrices = 1;  ///< How many matrices a warp of the forward or data pass multiplies together.
  int pairs = 1;     ///< How many pairs of filter rows a warp of the weight pass keeps sums for.

  [[nodiscard]] constexpr int threads() const {
    return 32 * target.channels * tile_warps * tap_warps;
  }
  [[nodiscard]] constexpr int segments() const {
    return target.extent[2] / (chunks * kChunkColumns);
  }
  [[nodiscard]] constexpr int matrix_rows() const { return target.rows() * segments(); }
  [[nodiscard]] constexpr int filter_rows() const { return axes[0].kernel * axes[1].kernel; }
  /// Blocks of threads that share out the filter's rows.
  [[nodiscard]] constexpr int tap_groups() const {
    return (filter_rows() - 1) / (2 * pairs * tap_warps) + 1;
  }

  /// A target chunk meets the source chunks at these offsets from it: the band.
  [[nodiscard]] constexpr int first_offset() const {
    const int offset = -axes[2].pad >> 3;
    return axes[2].haloed || offset > -chunks ? offset : 1 - chunks;
  }
  [[nodiscard]] constexpr int offsets() const {
    const int last =
        (kChunkColumns - 1 + (axes[2].kernel - 1) * axes[2].dilation - axes[2].pad) >> 3;
    const int present = source.extent[2] / kChunkColumns - 1;
    return (axes[2].haloed || last < present ? last : present) - first_offset() + 1;
  }
  /// The source chunks that one segment reads.
  [[nodiscard]] constexpr int window() const {
    return axes[2].haloed ? chunks + offsets() - 1 : source.extent[2] / kChunkColumns;
  }
  /// Which of them a target chunk meets at its i-th offset. It may lie outside the window.
  [[nodiscard]] constexpr int met(int chunk, int i) const {
    return chunk + i + (axes[2].haloed ? 0 : first_offset());
  }
  /// In the band, the column of the source minus that of the target at which a tap lies.
  [[nodiscard]] constexpr int diagonal(int tap) const {
    return tap * axes[2].dilation - axes[2].pad - first_offset() * kChunkColumns;
  }
  /// Where the source box starts, along an axis, if the target box starts at `position`.
  [[nodiscard]] constexpr int origin(int axis, int position) const {
    if (!axes[axis].haloed) return 0;
    return position + (axis == 2 ? first_offset() * kChunkColumns : -axes[axis].pad);
  }

  /// Shared memory holds, in elements: a row of zeros, the boxes, and the tables of weights.
  [[nodiscard]] constexpr int source_start() const {
    return ((window() > chunks ? window() : chunks) + 1) * kChunkColumns;
  }
  [[nodiscard]] constexpr int target_start() const { return source_start() + source.size(); }
  [[nodiscard]] constexpr int tables_start() const { return target_start() + target.size(); }
  /// Words in one filter row's table.
  [[nodiscard]] constexpr int table_size() const { return (offsets() + 1) * kChunkColumns; }
  /// Sums that a warp of the weight pass lays out at a time, to add their diagonals.
  [[nodiscard]] constexpr int exchange_size() const {
    return offsets() * kMatrixRows * kChunkColumns;
  }
};

struct ToeplitzArguments {
  DeviceProblem problem;
  TensorRef source;
  TensorRef target;
  Strides w;
  int batch;
  int channels;
  FastDivmod channel_groups;
  FastDivmod boxes[3];  ///< Along each axis. A job is one box.
  int jobs;
  int jobs_per_split;
};

}  // namespace faltung::gpu::kernels
