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

#include "arguments.hpp"

namespace faltung::gpu::kernels {

/// Tensor cores read a row in chunks, two for each step of a sum.
inline constexpr int kChunkBytes = 16;
/// Four warps are a team. They multiply matrices of 64 rows, 16 for each.
inline constexpr int kTeamThreads = 128;
inline constexpr int kTeamRows = 64;
/// The most stages that shared memory holds at once.
inline constexpr int kMostSlots = 8;

/// A sample, and a position or a cell in it.
struct Spot {
  unsigned sample;
  unsigned at[3];

  /// The spot with this index in a box of these extents.
  static constexpr Spot of(unsigned index, unsigned depth, unsigned height, unsigned width) {
    return {index / width / height / depth,
            {index / width / height % depth, index / width % height, index % width}};
  }
};

/// Positions are sorted by phase, so that those a period apart are neighbours.
struct PanelAxis {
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

/// A box of a tensor in shared memory, zero where the tensor ends. It has a plane of chunks for
/// each phase and each `width` channels, so every tap of a window is a constant offset.
struct Panel {
  int samples = 1;
  PanelAxis axes[3];
  int planes = 1;  ///< In each phase.
  int width = 8;
  int fold = 1;   ///< Columns that share a chunk, if channels are few. They count as one position.
  int pitch = 1;  ///< Chunks from one plane to the next.
  /// If so, chunks are copied as they lie, without passing through registers. Such copies are quick
  /// only if they stay together, so the planes are interleaved and `pitch` is from place to place.
  bool verbatim = false;
  /// If so, a chunk is instead four places of one channel, and a plane has all the channels.
  bool along_places = false;

  /// A thread moves units of `width` channels by some columns, in accesses of `vector` elements.
  bool channels_last = false;
  int vector = 1;
  int plane_lanes = 1;  ///< Neighbouring threads that take the same columns of different planes.

  [[nodiscard]] constexpr int places() const {
    return samples * axes[0].extent * axes[1].extent * axes[2].extent;
  }
  [[nodiscard]] constexpr int phases() const {
    return axes[0].phases * axes[1].phases * axes[2].phases;
  }
  [[nodiscard]] constexpr int bytes() const {
    if (along_places) return (places() + 7) / 8 * 2 * pitch * kChunkBytes;
    return phases() * (verbatim ? places() : planes) * pitch * kChunkBytes;
  }
  /// In bytes.
  [[nodiscard]] constexpr unsigned offset(unsigned phase, unsigned plane, unsigned place) const {
    const unsigned chunk = verbatim ? (phase * places() + place) * pitch + plane
                                    : (phase * planes + plane) * pitch + place;
    return chunk * kChunkBytes;
  }
  [[nodiscard]] constexpr unsigned place(const Spot& spot) const {
    return ((spot.sample * axes[0].extent + spot.at[0]) * axes[1].extent + spot.at[1]) *
               axes[2].extent +
           spot.at[2];
  }
  /// These take indices of held positions.
  [[nodiscard]] constexpr unsigned place_of(const Spot& held) const {
    return place(
        {held.sample,
         {held.at[0] / axes[0].phases, held.at[1] / axes[1].phases, held.at[2] / axes[2].phases}});
  }
  [[nodiscard]] constexpr unsigned phase_of(const Spot& held) const {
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
  [[nodiscard]] constexpr int rounds() const { return (units() - 1) / kTeamThreads + 1; }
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
  int count = 8;  ///< Rounded up.
  bool channels_last = true;
  int run = 2;  ///< Neighbours whose sums one lane gets, and stores at once.

  [[nodiscard]] constexpr int positions() const { return cell[0] * cell[1] * cell[2]; }
  [[nodiscard]] constexpr int used() const { return positions() * channels; }
  [[nodiscard]] constexpr unsigned channel(unsigned column) const {
    if (positions() == 1) return column;
    return channels_last ? column % channels : column / positions();
  }
  [[nodiscard]] constexpr Spot position(unsigned column) const {
    return Spot::of(channels_last ? column / channels : column, cell[0], cell[1], cell[2]);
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

/// How a block's threads and shared memory are used.
struct Crew {
  bool warpgroups = false;  ///< Whether it multiplies with wgmma, rather than mma.sync.
  int consumers = 1;        ///< Teams that multiply.
  /// Whether they take turns at whole jobs, rather than sharing each. Then one can store while
  /// another multiplies.
  bool alternating = false;
  int producers = 1;  ///< Teams that take turns at filling the slots.
  int matrices = 1;   ///< For each consumer.
  int steps_at_once = 1;
  int held_words = 32;  ///< Registers in which a producer's loads wait.
  /// If not zero, producers hand registers over to consumers until each has this many.
  int consumer_registers = 0;
  int producer_registers = 0;
  int slots = 2;
  int resident_stages = 0;  ///< If not zero, all stages' weights stay in shared memory.

  [[nodiscard]] constexpr int threads() const { return (consumers + producers) * kTeamThreads; }
  [[nodiscard]] constexpr int consumers_per_job() const { return alternating ? 1 : consumers; }
  [[nodiscard]] constexpr int rows() const { return consumers_per_job() * matrices * kTeamRows; }
};

/// A job is a box of cells. A stage is a part of the window by some planes of source channels.
struct Gemm {
  bool reversed = false;  ///< Whether the source is y.
  int samples = 1;
  int box[3] = {1, 1, 1};
  int part[3] = {1, 1, 1};
  int dilation[3] = {1, 1, 1};
  /// From one cell to the next in the target. What lies between cells has no taps, and is cleared.
  int period[3] = {1, 1, 1};
  int lead = 0;  ///< Positions by which the source panel starts early, to be aligned.
  Panel source;
  Panel target;  ///< Only the weight pass has one.
  Columns columns;
  Crew crew;
  bool paired = false;  ///< Whether lanes trade sums, to store two adjacent cells at once.
  bool accumulate = false;
  /// Whether it has products that the formula lacks: of zeros among the weights with elements
  /// outside a window or group, or of weights with zeros beyond the ends of y.
  bool gaps = false;

  [[nodiscard]] constexpr int cells() const { return samples * box[0] * box[1] * box[2]; }
  [[nodiscard]] constexpr Spot cell(unsigned index) const {
    return Spot::of(index, box[0], box[1], box[2]);
  }
  /// Of one cell in one stage.
  [[nodiscard]] constexpr int chunks() const { return part[0] * part[1] * part[2] * source.planes; }
  [[nodiscard]] constexpr int steps() const { return (chunks() + 1) / 2; }
  [[nodiscard]] constexpr int weight_bytes() const {
    return 2 * steps() * columns.count * kChunkBytes;
  }

  /// A chunk of a cell's window lies at the sum of these two, in bytes into the source panel. Those
  /// past the end stand for the first.
  [[nodiscard]] constexpr unsigned cell_offset(unsigned index) const {
    return index < static_cast<unsigned>(cells()) ? source.offset(0, 0, source.place(cell(index)))
                                                  : 0;
  }
  [[nodiscard]] constexpr unsigned chunk_offset(unsigned index) const {
    const unsigned chunk = index < static_cast<unsigned>(chunks()) ? index : 0;
    const Spot tap = Spot::of(chunk / source.planes, part[0], part[1], part[2]);
    const Spot held{0,
                    {source.axes[0].index(tap.at[0] * dilation[0]),
                     source.axes[1].index(tap.at[1] * dilation[1]),
                     source.axes[2].index(tap.at[2] * dilation[2] + lead)}};
    return source.offset(source.phase_of(held), chunk % source.planes, source.place_of(held));
  }

  /// Shared memory holds the barriers, a table, the weights or target panels, and source panels.
  /// The
  /// table has a word for each column's bias, or in the weight pass for each cell's offset.
  static constexpr int kTableStart = 256;
  [[nodiscard]] constexpr int operands_start() const {
    return kTableStart + ((columns.count > cells() ? columns.count : cells()) + 31) / 32 * 128;
  }
  [[nodiscard]] constexpr int operand_bytes(bool weight_pass) const {
    return weight_pass ? target.bytes() : weight_bytes();
  }
  [[nodiscard]] constexpr int sources_start(bool weight_pass) const {
    const int operands = crew.resident_stages > 0 ? crew.resident_stages : crew.slots;
    return operands_start() + operands * operand_bytes(weight_pass);
  }
  [[nodiscard]] constexpr int shared_bytes(bool weight_pass) const {
    return sources_start(weight_pass) + crew.slots * source.bytes();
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
  Geometry geometry;
  Side source;
  Side target;
  CellAxis axes[3];
  int bundle;           ///< Groups in each.
  int source_channels;  ///< Of one group.
  int target_channels;
  Divisor column_blocks;  ///< Of one bundle.
  Divisor bundles;
  Divisor plane_blocks;
  Divisor parts[3];
  Divisor stages;  ///< The product of the last four.
  Divisor boxes[3];
  int jobs;
  int splits;  ///< Blocks that take turns at the jobs.
};

inline constexpr int kLongestRun = 8;

/// For the kernels that rearrange weights, which are compiled once for all shapes.
struct GemmWeightsArguments {
  GemmArguments work;
  Gemm gemm;
  /// Packing: how fast the threads run through taps, planes and columns; 0 is the fastest.
  int pace[3];
  /// Summing: a thread has `run` target channels, and shares them with `lanes` - 1 others. Its
  /// index
  /// runs through the source channels first, unless `taps_first`.
  int run;
  int lanes;
  bool taps_first;
};

}  // namespace faltung::gpu::kernels
