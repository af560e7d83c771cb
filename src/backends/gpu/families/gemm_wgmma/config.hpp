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
#include "backends/gpu/device/swizzled_tile.hpp"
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

/// How a box comes into shared memory.
enum class Route : unsigned char {
  tma,        ///< Channels-last, as it lies.
  rows,       ///< Channels-first. The TMA brings aligned rows, which warps then transpose.
  registers,  ///< Any other channels-first box: warps load and store it.
};

/// A box of a tensor in shared memory, with a line of channels for each position. Chunks are
/// swizzled by their address, so a product can start at any line:
///
///   line 0   [c0..c7]   [c8..c15]  [c16..c23] [c24..c31] ...
///   line 1   [c8..c15]  [c0..c7]   [c24..c31] [c16..c23] ...
struct LineTile {
  Extents box;
  int line_bytes = kLongestLine;
  int lines = 0;  ///< With those past the box that a product reads.

  Route route = Route::tma;
  bool amended = false;  ///< Whether warps give a box of the TMA's its border or its prologue.
  int vector = 1;        ///< Columns in one access to a channels-first row.
  int lead = 0;          ///< Columns from an aligned access to the box's first.
  bool ragged = false;   ///< Whether the tensor's channels can end within a line.

  [[nodiscard]] constexpr bool channels_last() const { return route == Route::tma; }
  /// Whether the products read it just as the TMA leaves it.
  [[nodiscard]] constexpr bool is_direct() const { return route == Route::tma && !amended; }
  [[nodiscard]] constexpr int box_bytes() const { return box.count() * line_bytes; }
  [[nodiscard]] constexpr int bytes() const {
    return (lines * line_bytes + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
  }
  [[nodiscard]] constexpr unsigned offset(unsigned line, unsigned chunk) const {
    const unsigned plain = line * line_bytes + chunk * kChunkBytes;
    return plain ^ (plain / kLongestLine * kChunkBytes & (line_bytes - kChunkBytes));
  }

  /// By rows, each channel of a row has so many chunks. An odd number spreads them over the banks.
  [[nodiscard]] constexpr int row_chunks() const { return vectors().axes[2] | 1; }
  [[nodiscard]] constexpr int row_bytes() const { return line_bytes * row_chunks() * vector; }
  [[nodiscard]] constexpr int rows() const { return box.count() / box.axes[2]; }
  [[nodiscard]] constexpr int rows_bytes() const {
    return route == Route::rows ? rows() * row_bytes() : 0;
  }

  /// Through registers, in one round each thread of a warp takes some chunks of `vector` lines.
  [[nodiscard]] constexpr int chunk_lanes() const {
    return line_bytes / kChunkBytes < vector ? line_bytes / kChunkBytes : vector;
  }
  [[nodiscard]] constexpr int own_chunks() const {
    return line_bytes / kChunkBytes / chunk_lanes();
  }
  [[nodiscard]] constexpr Extents vectors() const {
    return {box.samples, {box.axes[0], box.axes[1], (lead + box.axes[2] - 1) / vector + 1}};
  }
  [[nodiscard]] constexpr int rounds(int warps) const {
    return (vectors().count() * chunk_lanes() - 1) / (32 * warps) + 1;
  }
  /// A lone 16-bit element takes a whole register.
  [[nodiscard]] constexpr int round_words(int element_bytes) const {
    return own_chunks() * (vector > 1 ? 4 * vector : kChunkBytes / element_bytes);
  }
  /// The rounds whose loads are under way together, if a thread has so many registers for them.
  [[nodiscard]] constexpr int batch(int warps, int words, int element_bytes) const {
    const int most = words > round_words(element_bytes) ? words / round_words(element_bytes) : 1;
    return (rounds(warps) - 1) / ((rounds(warps) - 1) / most + 1) + 1;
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
  /// The reverse of that, or -1 for a line of the halo.
  [[nodiscard]] constexpr int cell_at(unsigned line) const {
    const Coord at = source.box.coord(line);
    bool is_cell = at.sample < static_cast<unsigned>(cells.samples);
    for (int a = 0; a < 3; ++a) is_cell &= at.at[a] < static_cast<unsigned>(cells.axes[a]);
    return is_cell ? static_cast<int>(cells.index(at)) : -1;
  }
  [[nodiscard]] constexpr int tap_line(int tap) const {
    const Coord at = part.coord(tap);
    return static_cast<int>(source.box.index(
        {0, {at.at[0] * dilation[0], at.at[1] * dilation[1], at.at[2] * dilation[2]}}));
  }
};

/// The forward and data passes. Shared memory holds the sources, the weights, the results, and the
/// rows that wait to be transposed.
struct WgmmaConfig {
  /// Channels-first, a warp passes 16 rows of so many results through shared memory at a time.
  static constexpr int kStrip = 64;

  bool reversed = false;  ///< Whether it is the data pass.
  PipelineConfig pipeline;
  Windows windows;
  /// Channels-first, the columns include the lines of the halo that lie between the box's rows.
  int columns = 0;
  int group_pitch = kGroupLines;  ///< The lines from one group of columns to the next.
  int weight_stages = 0;          ///< One tap each. With none, all weights stay in shared memory.
  int resident_taps = 0;
  int row_stages = 0;
  bool weights_transposed = false;  ///< Whether their lines run along the rows.
  int result_vector = 1;            ///< Channels-first, the elements in one store.
  int staged_bytes = 2;             ///< Of a result on its way.
  bool accumulate = false;
  /// Whether weights meet zeros beyond the ends of y, in products that the formula lacks.
  bool gaps = false;
  bool grouped = false;
  bool leaks = false;  ///< Whether zeros among the weights meet the channels of other groups.
  int steps = 0;       ///< Along a line. A bundle's channels may not fill it.

  /// The consumers that have jobs of their own, rather than a share of each job's rows.
  [[nodiscard]] constexpr int teams() const { return pipeline.ping_pong ? pipeline.consumers : 1; }
  /// The producer's last warps fill or amend the source's tiles. Each ring of the TMA has one of
  /// the others.
  [[nodiscard]] constexpr int filling_warps() const {
    const bool has_one_ring =
        windows.source.route == Route::registers || (windows.source.amended && weight_stages == 0);
    return has_one_ring ? 3 : 2;
  }
  [[nodiscard]] constexpr int matrix_bytes() const {
    return kWarpgroupRows * windows.source.line_bytes;
  }
  [[nodiscard]] constexpr int tap_bytes() const {
    return pipeline.rows() / kWarpgroupRows * matrix_bytes();
  }
  /// Channels-last, each matrix of results leaves as one box.
  [[nodiscard]] constexpr LineTile results() const {
    return {.box = windows.cells, .lines = (columns + 15) / 16 * 16};
  }
  /// Channels-first, whether a lane's two columns are both cells, at an even place, or both not.
  [[nodiscard]] constexpr bool stages_pairs() const {
    const int pitch = windows.source.rows() > 1 ? windows.source.box.axes[2] : 0;
    return (windows.cells.axes[2] | pitch) % 2 == 0;
  }
  /// The extra eight results put neighbouring rows into different banks.
  [[nodiscard]] constexpr int strip_pitch() const { return (kStrip + 8) * staged_bytes; }
  [[nodiscard]] constexpr int consumer_bytes() const {
    return windows.source.channels_last() ? pipeline.matrices * results().bytes()
                                          : kWarpgroupRows * strip_pitch();
  }

  [[nodiscard]] constexpr int weights_start() const {
    return pipeline.stages * windows.source.bytes();
  }
  [[nodiscard]] constexpr int results_start() const {
    return weights_start() + (weight_stages + resident_taps) * tap_bytes();
  }
  [[nodiscard]] constexpr int rows_start() const {
    return results_start() + pipeline.consumers * consumer_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + rows_start() + row_stages * windows.source.rows_bytes();
  }
};

/// The weight pass. A stage holds a box of y for each matrix of rows, and then a box of x for each
/// of the block's k-tiles. A panel is the columns of one tap of one k-tile.
struct WgmmaGradConfig {
  PipelineConfig pipeline;
  Windows windows;
  LineTile target;
  int k_tiles = 1;
  /// If so each consumer has a share of the panels, and otherwise of the rows.
  bool shares_panels = false;
  bool bias = false;
  int row_stages = 0;  ///< Each holds the rows of one box, of either tensor.
  bool grouped = false;

  [[nodiscard]] constexpr int filling_warps() const {
    return target.route == Route::registers ? 4 : 3;
  }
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
  /// The bias gradient is a product with a tile of ones, which lies between the stages and the
  /// rows.
  [[nodiscard]] constexpr int rows_start() const {
    return pipeline.stages * stage_bytes() + (bias ? kTileAlignment : 0);
  }
  [[nodiscard]] constexpr int row_stage_bytes() const {
    const int source = windows.source.rows_bytes();
    return source > target.rows_bytes() ? source : target.rows_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + rows_start() + row_stages * row_stage_bytes();
  }
};

/// The weight pass on flat planes (see flat_grad.cuh). A stage holds a tile of y, and then 16 lines
/// of x for each consumer warp.
struct FlatGradConfig {
  static constexpr int kWarpLines = 16;

  PipelineConfig pipeline;  ///< Each matrix is a tap.
  int columns = 0;
  int strips = 1;        ///< In a k-tile.
  int taps_at_once = 1;  ///< One or all, whose products are issued together.
  int dilation = 1;
  /// The bytes in one access to each tensor, and the accesses to a line of x.
  int x_bytes = kChunkBytes;
  int y_bytes = kChunkBytes;
  int x_accesses = 0;
  bool starts_odd = false;  ///< Whether a warp's first tap meets the high half of a word.

  [[nodiscard]] constexpr int warps() const { return 4 * pipeline.consumers; }
  [[nodiscard]] constexpr SwizzledTile y_tile() const { return {columns, strips * kStrip}; }
  /// An odd number of chunks spreads eight lines over the banks.
  [[nodiscard]] constexpr int x_pitch() const {
    return ((x_accesses * x_bytes + kChunkBytes - 1) / kChunkBytes | 1) * kChunkBytes;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    const int bytes = y_tile().bytes() + warps() * kWarpLines * x_pitch();
    return (bytes + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + pipeline.stages * stage_bytes();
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
  int phases;
  int jobs;  ///< In each slice, as are the splits.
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

struct FlatGradArguments {
  DeviceProblem problem;
  MatrixView y;
  int positions;  ///< Of y, in all samples.
  int x_plane;
  FastDivmod y_plane, height, width;
  /// A warp's role is a block of channels, and some taps of one row of the filter.
  FastDivmod channel_blocks, row_parts, filter_height;
  int roles;
  FastDivmod row_blocks, column_blocks;
  int k_tiles, splits;
};

/// The kernels that pack the weights and add up their gradient have a thread for each run of
/// channels of one tap of one row.
struct WeightRunsArguments {
  /// The channels in a run of the gradient.
  static constexpr int kRun = 4;

  DeviceProblem problem;
  /// Neighbouring threads have the inner runs, then the taps, and then the outer runs. That way they
  /// share lines of memory both in the matrix and in the tensor.
  FastDivmod inner_runs, taps, outer_runs;
  FastDivmod height, width;
  bool reversed;    ///< Whether a row is a channel of x, and a run lies along the filters.
  int threads;      ///< Those for the bias aside.
  int splits, lanes;
  Long split_size;
  /// For packing the matrices of bundles.
  FastDivmod group_rows, bundled_groups;
};

}  // namespace faltung::gpu::kernels
