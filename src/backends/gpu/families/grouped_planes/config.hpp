// What the host and the kernels for narrow channels-first groups (kernel.cuh) agree on.
//
// A block keeps one group. A job is a band of rows of a few samples, or a part of a lone row. Each
// of its channels is one run of memory, and lies in shared memory just so, with no margins:
//
//   sample 0, channel 0   [row -1][row 0][row 1] ...   `pitch` bytes
//   sample 0, channel 1   [row -1][row 0][row 1] ...
//
// A tile is a few rows by a pair of columns of the target. A warp takes several tiles at a time.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// The four lanes of a quad take neighbouring channels, and a product has room for two such sets.
inline constexpr int kQuad = 4;
inline constexpr int kOctet = 8;

/// One axis of a tile. Its source positions count from the tile's place in the source.
struct TileAxis {
  bool reversed = false;  ///< Whether it is the data pass.
  int kernel = 1;
  int stride = 1;
  int dilation = 1;
  int pad = 0;
  int extent = 1;  ///< A whole number of periods.

  /// Positions so far apart meet the same taps.
  [[nodiscard]] constexpr int period() const { return reversed ? stride : 1; }
  /// In the source, from one tile to the next.
  [[nodiscard]] constexpr int step() const { return reversed ? extent / stride : extent * stride; }
  [[nodiscard]] constexpr bool meets(int at, int tap) const {
    return (at + pad - tap * dilation) % period() == 0;
  }
  [[nodiscard]] constexpr int source(int at, int tap) const {
    return reversed ? (at + pad - tap * dilation) / stride : at * stride + tap * dilation - pad;
  }
  /// No tap meets a position of the source outside these two.
  [[nodiscard]] constexpr int first() const { return source(0, reversed ? kernel - 1 : 0); }
  [[nodiscard]] constexpr int last() const { return source(extent - 1, reversed ? 0 : kernel - 1); }
};

/// How one of the two tensors moves.
struct RunAccess {
  int channels = kQuad;  ///< Of a group.
  int vector = 2;        ///< The elements in one access to global memory,
  int pack = 1;          ///< and in one to a tile.

  [[nodiscard]] constexpr int octets() const { return (channels + kOctet - 1) / kOctet; }
};

struct GroupedConfig {
  TileAxis rows, columns;
  RunAccess source, target;
  /// A warp's octets of the target's channels. In the weight pass it has all, and one of x.
  int octets = 1;
  int roles = 1;    ///< Warps that take the same tiles, with different channels.
  int sharers = 1;  ///< Warps that take the same channels of different tiles.
  int stages = 2;
  bool bias = false;  ///< Whether the weight pass sums y too.

  [[nodiscard]] constexpr int threads() const { return 32 * roles * sharers; }
  [[nodiscard]] constexpr int taps() const { return rows.kernel * columns.kernel; }
  [[nodiscard]] constexpr int group_weights() const {
    return source.channels * target.channels * taps();
  }
  /// In the weight pass, each product serves two taps. The bias counts as one.
  [[nodiscard]] constexpr int tap_pairs() const { return (taps() + (bias ? 1 : 0) + 1) / 2; }
};

/// The runs of one tensor. Positions count through a whole plane.
struct PlaneRuns {
  Long sample_stride;
  int sample_bytes;  ///< The same, if a job has several samples.
  int channel_bytes;
  int plane;
  int width;
  int step;   ///< From one band to the next.
  int first;  ///< From there to the first position that the band needs.
  FastDivmod vectors;
  int pitch;
};

struct GroupedArguments {
  DeviceProblem problem;
  PlaneRuns source, target;
  FastDivmod groups, bands;
  int samples;  ///< In a job, whose tiles are these by `strips` by `across`.
  FastDivmod strips, across;
  int band_tiles;  ///< Along the width from one band to the next, which is zero for whole rows.
  int jobs, splits;
  int stage_bytes;
  int target_start;  ///< In bytes: into shared memory, or in the weight pass into a stage.
};

}  // namespace faltung::gpu::kernels
