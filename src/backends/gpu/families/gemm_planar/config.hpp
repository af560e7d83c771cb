// The shape of the planar kernels' work, which the host chooses and they are compiled for.
//
//   pass      rows        columns   terms       A (in registers)   B (in shared memory)
//   forward   positions   k         taps by c   x                  w, packed
//   data      positions   c         taps by k   y                  w, packed
//   weight    taps by c   k         positions   x                  y
//
// Rows of a channels-first source come into shared memory as they lie. The left operand goes
// through registers, so a tap, a stride or a phase only changes which words a thread picks. Nothing
// is transposed.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/wgmma.hpp"

namespace faltung::gpu::kernels {

/// How the TMA brings the source into shared memory.
enum class RowRoute : unsigned char {
  /// A box for each row, with zeros for the padding. Rows must be aligned to 16 bytes, and those
  /// zeros are slow, so this suits strips of long rows.
  rows,
  /// A run of whole rows for each channel, at any alignment. Rows then follow each other without
  /// padding, and consumers clear what they meet beyond the ends of one.
  runs,
};

/// Along an axis, the places of a window that can lie outside the source, and need clearing.
struct Edges {
  int before = 0;
  int from = 1 << 30;

  [[nodiscard]] constexpr bool reach(int first, int last) const {
    return first < before || last >= from;
  }
};

/// In bytes. A row's channels lie together by rows, and a channel's rows by runs.
struct Pitches {
  int channel = 0;
  int row = 0;
};

/// Rows of a tensor in shared memory.
struct RowTile {
  RowRoute route = RowRoute::rows;
  int channels = 0;
  int rows = 0;  ///< Zero by runs.
  Pitches pitches;
  int access_bytes = 4;  ///< Of a consumer's loads.
  Edges row_edges, column_edges;

  [[nodiscard]] constexpr int bytes() const {
    const int used = route == RowRoute::rows ? rows * pitches.row : channels * pitches.channel;
    return (used + kLongestLine - 1) / kLongestLine * kLongestLine;
  }
  /// By runs the pitches follow the size of a plane, and so come with the arguments. A kernel is
  /// compiled without them, and then serves other sizes too.
  [[nodiscard]] constexpr RowTile with(const Pitches& given) const {
    RowTile tile = *this;
    if (route == RowRoute::runs) tile.pitches = given;
    return tile;
  }
};

/// Along the height or the width: a thread's cells, which are adjacent positions of the target, and
/// the window of the source that they meet at one k-tile's taps.
struct ThreadAxis {
  int cells = 1;
  int taps = 1;
  int cell_step = 1;
  int tap_step = 0;
  int period = 1;  ///< The stride of a data pass, in which a tap meets only one phase.
  int start = 0;

  /// A place in the window, or a negative number if the cell has no product with the tap.
  [[nodiscard]] constexpr int met(int cell, int tap) const {
    const int scaled = start + cell * cell_step + tap * tap_step;
    return scaled % period == 0 ? scaled / period : -1;
  }
  [[nodiscard]] constexpr int reach() const {
    const int last_tap = tap_step > 0 ? (taps - 1) * tap_step : 0;
    return (start + (cells - 1) * cell_step + last_tap) / period + 1;
  }
  /// From one thread's window to the next.
  [[nodiscard]] constexpr int advance() const { return cells * cell_step / period; }
};

/// The forward and data passes. A thread has a tile of cells, and the four lanes that share it have
/// different channels. Two cells of one row and one phase are the thread's rows of a matrix.
///
/// The width is cut into strips, and a panel is one strip of one plane. Tiles are counted row by
/// row through all panels, and a job is the next tile for each of a block's threads. So only the
/// last job is short, however small the planes are. By rows, the source is one tall image:
///
///   panel 0   . . . . . .     . padding
///             . a a a a .     a the rows that job a reads
///             . b b b b .
///             . . . . . .
///   panel 1   . . . . . .
///             . b b b b .
struct PlanarConfig {
  bool reversed = false;  ///< Whether it is the data pass.
  PipelineConfig pipeline;
  ThreadAxis height, width;
  int row_gap = 1;  ///< In the source, from one row of a window to the next.
  int columns = 0;
  int steps = 1;  ///< For each tap of a k-tile.
  RowTile source;
  int taps_at_once = 1;   ///< Along the width. Their products are issued together.
  int result_vector = 1;  ///< The elements in one store.
  bool accumulate = false;
  bool ragged = false;  ///< Whether the last k-tile has channels that nothing fills.
  bool skips_parts = false;

  [[nodiscard]] constexpr int job_tiles() const {
    return pipeline.consumers * kWarpgroupThreads / 4;
  }
  /// The matrices of one row of a thread's tile, and the first of each one's two cells.
  [[nodiscard]] constexpr int pairs() const { return width.cells / 2; }
  [[nodiscard]] constexpr int first_of(int pair) const {
    return pair / width.period * 2 * width.period + pair % width.period;
  }
  /// If a row of a tile takes several stores, so many lanes trade sums first. Each store of the
  /// warp then fills whole sectors.
  [[nodiscard]] constexpr int trading_lanes() const {
    const int stores = width.cells / result_vector;
    return stores % 4 == 0 ? 4 : stores % 2 == 0 ? 2 : 1;
  }

  /// One step of one tap is a line for each column.
  [[nodiscard]] constexpr int tap_bytes() const { return columns * kStepBytes; }
  [[nodiscard]] constexpr int weight_bytes() const {
    return steps * height.taps * width.taps * tap_bytes();
  }
  /// Shared memory holds the weights, the biases and the sources.
  [[nodiscard]] constexpr int biases_start() const {
    const int resident = pipeline.resident_k_tiles;
    return (resident > 0 ? resident : pipeline.stages) * weight_bytes();
  }
  [[nodiscard]] constexpr int sources_start() const {
    return biases_start() + (4 * columns + kLongestLine - 1) / kLongestLine * kLongestLine;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return kWgmmaSpareBytes + sources_start() + pipeline.stages * source.bytes();
  }
};

/// The weight pass. A k-tile is a box of y, and the rows of x that it meets. Each warp has a role:
/// 16 channels of x, one row of the filter, and a part of that row with a matrix for each tap.
struct PlanarGradConfig {
  static constexpr int kWarpChannels = 16;

  PipelineConfig pipeline;
  int columns = 0;
  int height = 1, width = 0;  ///< Of the box.
  /// Whether the box has whole rows, which the TMA takes as one. Otherwise each row is whole lines.
  bool flat = false;
  int line_bytes = kLongestLine;
  int lines = 0;  ///< For each column.
  int steps = 0;
  RowTile source;
  int row_gap = 1;  ///< In x, from one row of the source to the next.
  /// In the source's rows and columns: from one position of y, or one tap, to the next.
  int row_stride = 1, row_dilation = 1;
  int stride = 1, dilation = 1;
  int lead = 0;  ///< The columns before the first that is met.
  /// The rows of the filter, and the parts of each, that one block has.
  int filter_rows = 1, parts = 1;
  int taps_at_once = 1;
  bool bias = false;

  [[nodiscard]] constexpr int roles() const {
    return source.channels / kWarpChannels * filter_rows * parts;
  }
  [[nodiscard]] constexpr int target_bytes() const { return lines * columns * line_bytes; }
  [[nodiscard]] constexpr int stage_bytes(const Pitches& pitches) const {
    const int used = target_bytes() + source.with(pitches).bytes();
    return (used + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
  }
  /// The bias gradient is a product of y, as its rows, with a tile of ones. Each consumer has so
  /// many matrices of those.
  [[nodiscard]] constexpr int bias_matrices() const {
    return (columns - 1) / (kWarpgroupRows * pipeline.consumers) + 1;
  }
  /// The stages follow those ones.
  [[nodiscard]] constexpr int stages_start() const { return bias ? kTileAlignment : 0; }
  /// The last matrix of y may reach past the last stage.
  [[nodiscard]] constexpr int shared_bytes() const {
    const int past =
        (kWarpgroupRows - 1 - (columns - 1) % kWarpgroupRows) * line_bytes - source.bytes();
    return kWgmmaSpareBytes + stages_start() + pipeline.stages * stage_bytes(source.pitches) +
           (bias && past > 0 ? past : 0);
  }
};

/// The packed weights follow a byte for each block that packs them, which says whether it has seen
/// one that is not finite.
inline constexpr int kPackingBlocks = 256;

/// Along one axis, the k-tiles of a window and where they lie in the source.
struct PartAxis {
  FastDivmod parts;
  int first;  ///< Where the first window of the first part starts.
  int step;   ///< To the next part.
};

struct PlanarArguments {
  TensorMap source_map;
  DeviceProblem problem;
  TensorRef source, target;
  PartAxis axes[3];
  int depth_step;  ///< These two are as in a ThreadAxis.
  FastDivmod depth_period;
  FastDivmod strip_tiles, tile_rows, strips, depth;
  int tiles;
  FastDivmod panel_rows;
  /// By runs: from one panel to the next in shared memory, and from a window's start to its end.
  int panel_bytes, window_bytes;
  Pitches pitches;
  int parts;
  int source_channels, target_channels;  ///< Of a group.
  int channel_blocks;
  FastDivmod column_blocks, groups;
  int splits;
};

struct PlanarPackArguments {
  DeviceProblem problem;
  bool reversed;
  FastDivmod height, width, taps;      ///< Of the filter.
  FastDivmod part_height, part_width;  ///< Its taps.
  FastDivmod columns, column_blocks, groups, steps;
  int parts[3];
  int channel_blocks;
  int chunks;
};

struct PlanarAlignArguments {
  TensorRef y;
  FastDivmod width, slice_chunks, depth, channels;  ///< Of the copy.
  int chunks;
  Long offset;  ///< In the workspace.
};

struct PlanarGradArguments {
  TensorMap target_map, source_map;
  DeviceProblem problem;
  TensorRef source;
  int window_bytes;  ///< By runs, from the start of what a box meets to its end.
  Pitches pitches;
  FastDivmod boxes[3];
  FastDivmod parts[3];  ///< Of the filter, among blocks.
  FastDivmod channel_blocks, column_blocks, groups;
  int k_tiles, splits;
  /// A split's partial sums: those of the weights by filter, tap and channel, and then the bias's.
  Long split_size;
};

}  // namespace faltung::gpu::kernels
