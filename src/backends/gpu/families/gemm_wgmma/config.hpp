// The shape of the wgmma kernels' work, which the host chooses and they are compiled for.
//
//   pass      rows   columns     terms       A (64 rows each)   B
//   forward   k      positions   taps by c   w                  x
//   data      c      positions   taps by k   w                  y
//   weight    k      taps by c   positions   y                  x
//
// A job is a box of the target's positions. A k-tile is a part of the window by one line of the
// source's channels. Its box comes into shared memory once, with a halo, and each tap of the part
// is then a start address in it.
//
// Neighbouring groups form a bundle, which is a layer of its own whose matrix of weights is
// block-diagonal. A block keeps to one bundle, and reads only its channels.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/wgmma.hpp"

namespace faltung::gpu::kernels {

struct Extents {
  int samples = 1;
  int axes[3] = {1, 1, 1};

  [[nodiscard]] constexpr int count() const { return samples * axes[0] * axes[1] * axes[2]; }
  [[nodiscard]] constexpr Coord coord(unsigned index) const {
    return Coord::of(index, axes[0], axes[1], axes[2]);
  }
  [[nodiscard]] constexpr unsigned index(const Coord& at) const {
    return ((at.sample * axes[0] + at.at[0]) * axes[1] + at.at[1]) * axes[2] + at.at[2];
  }
};

/// A box of a tensor in shared memory, with a line of channels for each position. Chunks are
/// swizzled by their address, so a product can start at any line:
///
///   line 0   [c0..c7]   [c8..c15]  [c16..c23] [c24..c31] ...
///   line 1   [c8..c15]  [c0..c7]   [c24..c31] [c16..c23] ...
struct LineTile {
  Extents box;
  int line_bytes = kLongestLine;
  int lines = 0;         ///< With those past the box that a product reads.
  bool amended = false;  ///< Whether warps give it its border or its prologue, once it has landed.

  [[nodiscard]] constexpr int box_bytes() const { return box.count() * line_bytes; }
  [[nodiscard]] constexpr int bytes() const {
    return (lines * line_bytes + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
  }
  [[nodiscard]] constexpr unsigned offset(unsigned line, unsigned chunk) const {
    const unsigned plain = line * line_bytes + chunk * kChunkBytes;
    return plain ^ (plain / kLongestLine * kChunkBytes & (line_bytes - kChunkBytes));
  }
};

/// A job's positions, and the box of the source that one part of their windows reaches.
struct Windows {
  Extents cells;
  Extents part;
  int dilation[3] = {1, 1, 1};
  LineTile source;

  /// A cell meets a tap of the part at the sum of these two lines.
  [[nodiscard]] constexpr int cell_line(int cell) const {
    return static_cast<int>(source.box.index(cells.coord(cell)));
  }
  [[nodiscard]] constexpr int tap_line(int tap) const {
    const Coord at = part.coord(tap);
    return static_cast<int>(source.box.index(
        {0, {at.at[0] * dilation[0], at.at[1] * dilation[1], at.at[2] * dilation[2]}}));
  }
};

/// The forward and data passes. Shared memory holds the sources, the weights and the results.
struct WgmmaConfig {
  bool reversed = false;  ///< Whether it is the data pass.
  PipelineConfig pipeline;
  Windows windows;
  int columns = 0;
  int group_pitch = kGroupLines;  ///< The lines from one group of columns to the next.
  int weight_stages = 0;          ///< One tap each. With none, all weights stay in shared memory.
  int resident_taps = 0;
  bool weights_transposed = false;  ///< Whether their lines run along the rows.
  bool accumulate = false;
  /// Whether weights meet zeros beyond the ends of y, in products that the formula lacks.
  bool gaps = false;
  bool grouped = false;
  bool leaks = false;  ///< Whether zeros among the weights meet the channels of other groups.
  int steps = 0;       ///< Along a line. A bundle's channels may not fill it.

  /// The consumers that have jobs of their own, rather than a share of each job's rows.
  [[nodiscard]] constexpr int teams() const { return pipeline.ping_pong ? pipeline.consumers : 1; }
  /// The producer's last warps amend the source's tiles. Each ring of the TMA has one of the
  /// others.
  [[nodiscard]] constexpr int amending_warps() const { return weight_stages == 0 ? 3 : 2; }
  [[nodiscard]] constexpr int matrix_bytes() const {
    return kWarpgroupRows * windows.source.line_bytes;
  }
  [[nodiscard]] constexpr int tap_bytes() const {
    return pipeline.rows() / kWarpgroupRows * matrix_bytes();
  }
  /// Each matrix of results leaves as one box.
  [[nodiscard]] constexpr LineTile results() const {
    return {.box = windows.cells, .lines = (columns + 15) / 16 * 16};
  }
  [[nodiscard]] constexpr int consumer_bytes() const {
    return pipeline.matrices * results().bytes();
  }

  [[nodiscard]] constexpr int weights_start() const {
    return pipeline.stages * windows.source.bytes();
  }
  [[nodiscard]] constexpr int results_start() const {
    return weights_start() + (weight_stages + resident_taps) * tap_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + results_start() + pipeline.consumers * consumer_bytes();
  }
};

/// The weight pass. A stage holds a box of y for each matrix of rows, and then a box of x for each
/// of the block's k-tiles. A panel is the columns of one tap of one k-tile.
struct WgmmaGradConfig {
  static constexpr int kAmendingWarps = 3;

  PipelineConfig pipeline;
  Windows windows;
  LineTile target;
  int k_tiles = 1;
  /// If so each consumer has a share of the panels, and otherwise of the rows.
  bool shares_panels = false;
  bool bias = false;
  bool grouped = false;

  [[nodiscard]] constexpr int row_matrices() const {
    return pipeline.matrices * (shares_panels ? 1 : pipeline.consumers);
  }
  /// Of one consumer. They lie evenly apart.
  [[nodiscard]] constexpr int panels() const {
    return k_tiles * windows.part.count() / (shares_panels ? pipeline.consumers : 1);
  }
  [[nodiscard]] constexpr int columns() const { return panels() * windows.source.line_bytes / 2; }
  [[nodiscard]] constexpr int steps() const {
    return (target.box.count() - 1) / (2 * kGroupLines) + 1;
  }

  /// In bytes into a stage.
  [[nodiscard]] constexpr int source_start(int k_tile) const {
    return row_matrices() * target.bytes() + k_tile * windows.source.bytes();
  }
  [[nodiscard]] constexpr int panel_start(int panel) const {
    const int taps = windows.part.count();
    return source_start(panel / taps) + windows.tap_line(panel % taps) * windows.source.line_bytes;
  }
  /// Where a group of cells starts in a panel. One past the box stands for the one before.
  [[nodiscard]] constexpr int group_start(int group) const {
    const int cell = group * kGroupLines;
    return windows.cell_line(cell < windows.cells.count() ? cell : cell - kGroupLines) *
           windows.source.line_bytes;
  }
  [[nodiscard]] constexpr int stage_bytes() const { return source_start(k_tiles); }
  /// The bias gradient is a product with a tile of ones, which follows the stages.
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + pipeline.stages * stage_bytes() + (bias ? kTileAlignment : 0);
  }
};

/// The taps that meet one phase of the target along an axis. Only a strided data pass has several
/// phases: its cell q is the position `q * period + phase`.
struct PhaseTaps {
  int parts;
  int first_tap;  ///< Times the taps of the later axes, as is `tap_step`.
  int start;      ///< The source position at which it meets cell zero.
};

struct WindowAxis {
  static constexpr int kLongestPeriod = 8;

  PhaseTaps phases[kLongestPeriod];
  FastDivmod period;
  FastDivmod boxes;
  int tap_step;  ///< To the tap that meets the next position of the source.
  int step;      ///< In the source, from one cell to the next.
};

/// A matrix of weights: the caller's if it is dense and channels-last, or else a packed copy.
struct WeightMatrix {
  bool is_packed;
  int pitch;  ///< The elements that one tap has along memory.
};

/// What each bundle has. The last may be cut short by the tensors' ends.
struct Bundle {
  FastDivmod row_blocks;
  int source_channels, target_channels;
};

struct WgmmaArguments {
  /// A launch has mappings for as many of these as it uses. The last is the target's again, with
  /// boxes that are only as wide as a bundle's last matrix.
  TensorMap weight_map, source_map, target_map, input_map, edge_map;
  DeviceProblem problem;
  TensorRef source, target;
  WindowAxis axes[3];
  WeightMatrix weights;
  int source_channels, target_channels;
  FastDivmod channel_blocks;  ///< The lines that a bundle's channels of the source fill.
  FastDivmod row_blocks;      ///< Of all bundles.
  FastDivmod phases;
  int tiles;  ///< The phases of all jobs in each slice, for which the splits count too.
  FastDivmod splits;
  Bundle bundle;
};

struct WgmmaGradArguments {
  TensorMap source_map, target_map;
  DeviceProblem problem;
  TensorRef source, target;
  FastDivmod boxes[3];
  FastDivmod parts[3];
  FastDivmod channel_blocks;
  FastDivmod column_blocks, row_blocks;
  int k_tiles, jobs, splits;
  /// A split's partial sums: those of the weights by filter, tap and channel, and then the bias's.
  Long split_size;
  Bundle bundle;
};

}  // namespace faltung::gpu::kernels
