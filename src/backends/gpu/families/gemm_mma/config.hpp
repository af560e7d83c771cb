// The shape of the implicit-GEMM kernels' work, which the host chooses and they are compiled for.
//
// A pass reads windows of a source tensor and writes a target tensor. The target is cut into cells
// of adjacent positions, so that every cell sees the same weights:
//
//   target[cell, (position in the cell, channel)] =
//       source[cell, (position in the window, channel)] * weights
//
// A plain forward pass has cells of one position. A strided data pass has one position for each
// phase, and so inserts no zeros. Larger cells widen the product where the target has few channels,
// and adjacent narrow groups are bundled into one block-diagonal product. The weight pass
// multiplies the same two matrices the other way, summing over the cells.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/pipeline.hpp"

namespace faltung::gpu::kernels {

/// Positions are sorted by phase, so that those a period apart are neighbours.
struct SmemAxis {
  int extent = 1;  ///< In periods.
  int period = 1;
  int phases = 1;  ///< How many of each period's first positions are held.

  [[nodiscard]] constexpr int held() const { return extent * phases; }
  [[nodiscard]] constexpr unsigned position(unsigned index) const {
    return phases == period ? index : index / phases * period + index % phases;
  }
  [[nodiscard]] constexpr unsigned index(unsigned position) const {
    return position / period * phases + position % period;
  }
};

/// A box of a tensor in shared memory, zero where the tensor ends. A place is one position of the
/// box, and a chunk holds `width` channels of one place:
///
///                       place 0   place 1   place 2
///   phase 0, plane 0   [c0..c7]  [c0..c7]  [c0..c7]  ...  padded to `pitch` chunks
///   phase 0, plane 1   [c8..c15] [c8..c15] [c8..c15] ...
///   phase 1, plane 0   [c0..c7]  [c0..c7]  [c0..c7]  ...  the next position within each stride
///
/// So the windows of neighbouring cells lie one chunk apart, and each tap is a constant offset.
struct SmemTile {
  int samples = 1;
  SmemAxis axes[3];
  int planes = 1;  ///< In each phase.
  int width = 8;
  int fold = 1;   ///< Columns that share a chunk, if channels are few. They count as one position.
  int pitch = 1;  ///< Chunks from one plane to the next.
  /// If so, chunks are copied as they lie, without passing through registers. Such copies are quick
  /// only if they stay together, so the planes are interleaved and `pitch` is from place to place.
  bool cp_async = false;
  /// If so, a chunk is instead four places of one channel, and a plane has all the channels.
  bool along_places = false;

  /// A thread moves units of `width` channels by some columns, in accesses of `vector` elements.
  bool channels_last = false;
  int vector = 1;
  int plane_lanes = 1;  ///< Neighbouring threads that take the same columns of different planes.
  bool far_channels = false;  ///< Whether they lie too far apart for one offset of 32 bits.

  [[nodiscard]] constexpr int places() const {
    return samples * axes[0].extent * axes[1].extent * axes[2].extent;
  }
  [[nodiscard]] constexpr int phases() const {
    return axes[0].phases * axes[1].phases * axes[2].phases;
  }
  [[nodiscard]] constexpr int bytes() const {
    if (along_places) return (places() + 7) / 8 * 2 * pitch * kChunkBytes;
    return phases() * (cp_async ? places() : planes) * pitch * kChunkBytes;
  }
  /// A chunk's offset in bytes.
  [[nodiscard]] constexpr unsigned offset(unsigned phase, unsigned plane, unsigned place) const {
    const unsigned chunk = cp_async ? (phase * places() + place) * pitch + plane
                                    : (phase * planes + plane) * pitch + place;
    return chunk * kChunkBytes;
  }
  [[nodiscard]] constexpr unsigned place(const Coord& coord) const {
    return ((coord.sample * axes[0].extent + coord.at[0]) * axes[1].extent + coord.at[1]) *
               axes[2].extent +
           coord.at[2];
  }
  /// These take indices of held positions.
  [[nodiscard]] constexpr unsigned place_of(const Coord& held) const {
    return place(
        {held.sample,
         {held.at[0] / axes[0].phases, held.at[1] / axes[1].phases, held.at[2] / axes[2].phases}});
  }
  [[nodiscard]] constexpr unsigned phase_of(const Coord& held) const {
    const unsigned rows =
        held.at[0] % axes[0].phases * axes[1].phases + held.at[1] % axes[1].phases;
    return rows * axes[2].phases + held.at[2] % axes[2].phases;
  }

  [[nodiscard]] constexpr int unit_columns() const {
    return channels_last || fold > vector ? fold : vector;
  }
  [[nodiscard]] constexpr int unit_accesses() const { return width * unit_columns() / vector; }
  [[nodiscard]] constexpr int unit_words() const {
    const int per_word = width * fold == 8 && vector > 1 ? 2 : 1;
    return width * unit_columns() / per_word;
  }
  [[nodiscard]] constexpr int units() const {
    return planes * places() * phases() * fold / unit_columns();
  }
  [[nodiscard]] constexpr int rounds() const { return (units() - 1) / kWarpgroupThreads + 1; }
  /// The rounds whose units a thread holds at a time, if it has so many registers for them.
  [[nodiscard]] constexpr int batch(int words) const {
    const int most = words > unit_words() ? words / unit_words() : 1;
    return (rounds() - 1) / ((rounds() - 1) / most + 1) + 1;
  }
};

/// The columns of one block's product: a whole cell by some channels, in the target's order.
struct Columns {
  int cell[3] = {1, 1, 1};
  int channels = 8;
  int count = 8;  ///< The columns that are multiplied, with zeros to round them up.
  bool channels_last = true;
  int run = 2;  ///< Neighbours whose sums one lane gets, and stores at once.

  [[nodiscard]] constexpr int positions() const { return cell[0] * cell[1] * cell[2]; }
  [[nodiscard]] constexpr int used() const { return positions() * channels; }
  [[nodiscard]] constexpr unsigned channel(unsigned column) const {
    if (positions() == 1) return column;
    return channels_last ? column % channels : column / positions();
  }
  [[nodiscard]] constexpr Coord position(unsigned column) const {
    return Coord::of(channels_last ? column / channels : column, cell[0], cell[1], cell[2]);
  }
  /// The column of the i-th sum in a row that a lane has. Four lanes share a row.
  [[nodiscard]] constexpr unsigned of_sum(unsigned lane, unsigned i) const {
    return i / run * 4 * run + lane % 4 * run + i % run;
  }
  /// Whether that column's channel and position are those of `of_sum(lane, 0)` plus those of
  /// `of_sum(0, i)`, with no carry.
  [[nodiscard]] constexpr bool separable() const {
    int span = 4 * run;
    const int radices[4] = {channels_last && positions() > 1 ? channels : 1, cell[2], cell[1],
                            cell[0]};
    for (const int radix : radices) {
      if (radix % span == 0) return true;
      if (span % radix != 0) return false;
      span /= radix;
    }
    return !channels_last || positions() == 1;
  }
  /// The same as of_sum for a column as tensor cores count them.
  [[nodiscard]] constexpr unsigned of_operand(unsigned column) const {
    return of_sum(column / 2, column / 8 * 2 + column % 2);
  }
};

/// A job is a box of cells. A k-tile is a part of the window by some planes of source channels.
struct GemmConfig {
  bool reversed = false;  ///< Whether the source is y.
  int samples = 1;
  int box[3] = {1, 1, 1};
  int part[3] = {1, 1, 1};
  int dilation[3] = {1, 1, 1};
  /// From one cell to the next in the target. What lies between cells has no taps, and is cleared.
  int period[3] = {1, 1, 1};
  int lead = 0;  ///< Positions by which the source tile starts early, to be aligned.
  SmemTile source;
  SmemTile target;  ///< Only the weight pass has one.
  Columns columns;
  PipelineConfig pipeline;
  bool paired = false;  ///< Whether lanes trade sums, to store two adjacent cells at once.
  bool accumulate = false;
  /// Whether it has products that the formula lacks: of zeros among the weights with elements
  /// outside a window or group, or of weights with zeros beyond the ends of y.
  bool gaps = false;

  [[nodiscard]] constexpr int cells() const { return samples * box[0] * box[1] * box[2]; }
  [[nodiscard]] constexpr Coord cell(unsigned index) const {
    return Coord::of(index, box[0], box[1], box[2]);
  }
  /// The chunks that one cell reads of one k-tile.
  [[nodiscard]] constexpr int chunks() const { return part[0] * part[1] * part[2] * source.planes; }
  [[nodiscard]] constexpr int steps() const { return (chunks() + 1) / 2; }
  [[nodiscard]] constexpr int weight_bytes() const {
    return 2 * steps() * columns.count * kChunkBytes;
  }

  /// A chunk of a cell's window lies at the sum of these two, in bytes into the source tile. Those
  /// past the end stand for the first.
  [[nodiscard]] constexpr unsigned cell_offset(unsigned index) const {
    return index < static_cast<unsigned>(cells()) ? source.offset(0, 0, source.place(cell(index)))
                                                  : 0;
  }
  [[nodiscard]] constexpr unsigned chunk_offset(unsigned index) const {
    const unsigned chunk = index < static_cast<unsigned>(chunks()) ? index : 0;
    const Coord tap = Coord::of(chunk / source.planes, part[0], part[1], part[2]);
    const Coord held{0,
                     {source.axes[0].index(tap.at[0] * dilation[0]),
                      source.axes[1].index(tap.at[1] * dilation[1]),
                      source.axes[2].index(tap.at[2] * dilation[2] + lead)}};
    return source.offset(source.phase_of(held), chunk % source.planes, source.place_of(held));
  }

  /// Shared memory holds the barriers, a table, the weights or target tiles, and source tiles. The
  /// table has a word for each column's bias, or in the weight pass for each cell's offset.
  static constexpr int kTableStart = 256;
  [[nodiscard]] constexpr int operands_start() const {
    return kTableStart + ((columns.count > cells() ? columns.count : cells()) + 31) / 32 * 128;
  }
  [[nodiscard]] constexpr int operand_bytes(bool weight_pass) const {
    return weight_pass ? target.bytes() : weight_bytes();
  }
  [[nodiscard]] constexpr int sources_start(bool weight_pass) const {
    const int operands =
        pipeline.resident_k_tiles > 0 ? pipeline.resident_k_tiles : pipeline.stages;
    return operands_start() + operands * operand_bytes(weight_pass);
  }
  [[nodiscard]] constexpr int shared_bytes(bool weight_pass) const {
    return sources_start(weight_pass) + pipeline.stages * source.bytes();
  }
};

/// Cell q has the target's positions q * period - shift + p, and its window has the source's
/// q * step - pad + j * dilation.
struct CellAxis {
  int cell = 1;
  int period = 1;
  int shift = 0;
  int step = 1;
  int pad = 0;
  int dilation = 1;
};

struct GemmArguments {
  DeviceProblem problem;
  TensorRef source;
  TensorRef target;
  CellAxis axes[3];
  int bundle;           ///< The groups in one bundle.
  int source_channels;  ///< Of one group.
  int target_channels;
  FastDivmod column_blocks;  ///< Of one bundle.
  FastDivmod bundles;
  FastDivmod plane_blocks;
  FastDivmod parts[3];
  FastDivmod k_tiles;  ///< The product of the last four.
  FastDivmod boxes[3];
  int jobs;
  int splits;  ///< Blocks that take turns at the jobs.
};

/// The part of a GemmConfig that says how the packed weights lie.
struct GemmPacking {
  bool reversed;
  int part[3];
  int planes, width, fold;
  Columns columns;
  int pace[3];  ///< How fast the threads run through taps, planes and columns; 0 is the fastest.

  [[nodiscard]] constexpr int chunks() const { return part[0] * part[1] * part[2] * planes; }
  [[nodiscard]] constexpr int steps() const { return (chunks() + 1) / 2; }
  /// Of a k-tile, with one more if its last step needs that.
  [[nodiscard]] constexpr int taps() const { return (2 * steps() - 1) / planes + 1; }
};

struct GemmPackArguments {
  GemmArguments work;
  FastDivmod target_channels;
  FastDivmod dilations[3];
};

inline constexpr int kLongestRun = 4;

/// A thread of the reduction has `run` target channels, and shares them with `lanes` - 1 others.
/// Its index runs through the source channels first, unless `taps_first`.
struct GemmUnpackArguments {
  struct Axis {
    FastDivmod kernel, stride, cell, part;
    FastDivmod window_step;  ///< In the source, from one position of a window to the next.
  };

  GemmArguments work;
  bool reversed;
  bool taps_first;
  int run, lanes;
  int positions;      ///< In a cell.
  int rows, columns;  ///< Of one block's partial sums.
  Long split_size;
  FastDivmod taps, source_channels, runs, bundle;
  FastDivmod planes, plane_width, fold, column_channels;
  Axis axes[3];
};

}  // namespace faltung::gpu::kernels
