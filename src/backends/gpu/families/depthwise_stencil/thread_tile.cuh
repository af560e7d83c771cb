// One thread's share of a depthwise pass: a tile of the target, held in registers, against a block
// of taps. Every loop here is unrolled, so each source element is loaded and converted once and
// then meets all its taps. Plain multiply-adds in the order of the formula; padding is a masked
// load, or a load of what it repeats.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/device/prologue.cuh"
#include "backends/gpu/families/depthwise_stencil/config.hpp"

namespace faltung::gpu::kernels {

struct Point {
  int at[3];
};

/// Whether a tile is the first, and whether the last, along each axis of the target.
struct Ends {
  bool first[3];
  bool last[3];
};

/// Whether the source is read with a border along an axis.
constexpr bool repeats(const StencilAxis& axis, int a) { return has_border(a) && !axis.folds; }

/// A thread's channels of a tensor, or of a box of it, in global or shared memory.
template <class T, class Index, int kPixel>
struct Image {
  T* first;
  Index channel;
  Index slice;
  Index row;
  int extent[3];
};

/// Rows of kCount packs, kSpacing pixels apart, from some origin in an image on. Packs that lie
/// outside the image read as zero and are not written.
template <int kPack, int kCount, int kSpacing, class T, class Index, int kPixel>
class Patch {
 public:
  /// Which packs are inside, a bit each: one instruction turns several bits into predicates.
  struct Mask {
    unsigned words[(kCount + 31) / 32];
  };

  struct Row {
    T* first;
    bool inside;
    Mask mask;

    bool holds(int pack) const { return (mask.words[pack / 32] >> pack % 32 & 1) != 0; }
    T* address(int pack) const { return first + Index{pack * kSpacing} * kPixel; }
    /// The first elements of a pixel that is known to lie within the row.
    template <int kElements>
    Pack<T, kElements> load_pixel(int column) const {
      Pack<T, kElements> values{};
      if (inside) values = Pack<T, kElements>::load(first + Index{column} * kPixel);
      return values;
    }
    Pack<T, kPack> load(int pack) const {
      Pack<T, kPack> values{};
      if (holds(pack)) values = Pack<T, kPack>::load(address(pack));
      return values;
    }
  };

  Patch(const Image<T, Index, kPixel>& image, const Point& origin)
      : image_(image), origin_(origin) {
    image_.first +=
        origin.at[0] * image.slice + origin.at[1] * image.row + Index{origin.at[2]} * kPixel;
    const int begin = packs_before(0);
    const int end = packs_before(image.extent[2]);
#pragma unroll
    for (int i = 0; i < (kCount + 31) / 32; ++i) {
      columns_.words[i] = low_bits(end - 32 * i) & ~low_bits(begin - 32 * i);
    }
  }

  /// Where to read for a position on an axis with a border. Both count from the origin.
  int repeated(int axis, int offset) const {
    const int at = bordered(axis, origin_.at[axis] + offset, image_.extent[axis]);
    return min(max(at, 0), image_.extent[axis] - 1) - origin_.at[axis];
  }

  /// All ones if a pack's columns are inside, or else zero.
  unsigned bits_of(int pack) const {
    return opaque(static_cast<int>(columns_.words[pack / 32] << (31 - pack % 32)) >> 31);
  }

  /// The row `d` slices and `h` rows on from the origin.
  Row row(int d, int h) const {
    const bool inside = is_inside(0, d) && is_inside(1, h);
    Row row{image_.first + d * image_.slice + h * image_.row, inside};
#pragma unroll
    for (int i = 0; i < (kCount + 31) / 32; ++i)
      row.mask.words[i] = opaque(inside ? columns_.words[i] : 0);
    return row;
  }

 private:
  static unsigned low_bits(int count) { return count >= 32 ? ~0U : (1U << max(count, 0)) - 1; }
  int packs_before(int column) const {
    return static_cast<unsigned>(max(column - origin_.at[2], 0) + kSpacing - 1) / kSpacing;
  }
  bool is_inside(int axis, int offset) const {
    return static_cast<unsigned>(origin_.at[axis] + offset) <
           static_cast<unsigned>(image_.extent[axis]);
  }

  Image<T, Index, kPixel> image_;
  Point origin_;
  Mask columns_;
};

template <int kPack, int kCount, int kSpacing, class T, class Index, int kPixel>
auto patch(const Image<T, Index, kPixel>& image, const Point& origin) {
  return Patch<kPack, kCount, kSpacing, T, Index, kPixel>(image, origin);
}

/// A thread's tile of the target.
template <class T, Stencil kStencil>
struct Tile {
  static constexpr int kChannels = kStencil.channels;
  static constexpr int kRun = kStencil.target_run;
  static constexpr int kPack = kChannels * kRun;

  using Packs = Pack<T, kPack>[kStencil.outputs() / kRun];

  Sum<T> values[kStencil.outputs() * kChannels];

  template <class Target>
  void load(const Target& target, const Point& position) {
    for_each_pack(target, position, [&](const auto& row, int index, Sum<T>* sums) {
      const auto pack = row.load(index);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = pack[i];
    });
  }

  /// Loads the tile's places in another image, as they lie.
  template <class Beside>
  void fetch(Packs& packs, const Beside& beside, const Point& position) {
    for_each_pack(beside, position, [&](const auto& row, int index, Sum<T>* sums) {
      packs[(sums - values) / kPack] = row.load(index);
    });
  }

  /// Replaces each value by `through(channel, what was fetched, value, exists)`.
  template <class Target, class Through>
  void combine(const Packs& packs, const Target& target, const Point& position,
               const Through& through) {
    for_each_pack(target, position, [&](const auto& row, int index, Sum<T>* sums) {
      const auto& pack = packs[(sums - values) / kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        sums[i] = through(i % kChannels, pack[i], sums[i], row.holds(index));
    });
  }

  /// It calls `stored(pack)` for each that it writes.
  template <class Target, class Stored>
  void store(const Target& target, const Point& position, const Epilogue<T>& epilogue,
             const Stored& stored) {
    if (epilogue.has_inputs()) {
      for_each_pack(target, position, [&](const auto& row, int index, Sum<T>* sums) {
        if (row.holds(index)) epilogue.template add_inputs<kPack>(sums, row.address(index));
      });
    }
    for_each_pack(target, position, [&](const auto& row, int index, Sum<T>* sums) {
      if (!row.holds(index)) return;
      const auto results = epilogue.template result<kPack>(sums);
      // Only an image in global memory has 64-bit strides.
      constexpr bool kMaySplit = sizeof(Target::row) == 8 && sizeof(T) > 2 && kPack > 1;
      T* const place = row.address(index);
      results.store(kMaySplit && index == 0 ? opaque_global(place) : place);
      stored(results);
    });
  }

 private:
  template <class Target, class Visit>
  void for_each_pack(const Target& target, const Point& position, const Visit& visit) {
    constexpr Stencil s = kStencil;
    constexpr int kHeight = s.axes[1].outputs;
    constexpr int kWidth = s.axes[2].outputs;
    const auto rows = patch<kPack, kWidth / kRun, kRun * s.axes[2].step>(target, position);
#pragma unroll
    for (int line = 0; line < s.axes[0].outputs * kHeight; ++line) {
      const auto row = rows.row(line / kHeight * s.axes[0].step, line % kHeight * s.axes[1].step);
#pragma unroll
      for (int w = 0; w < kWidth; w += kRun) {
        visit(row, w / kRun, &values[(line * kWidth + w) * kChannels]);
      }
    }
  }
};

/// The outputs along one axis of a tile, and if it folds the positions of the border around them.
struct Outputs {
  StencilAxis axis;
  int a;

  constexpr int begin() const { return axis.folds ? -border_of(a).before : 0; }
  constexpr int count() const {
    return axis.outputs + (axis.folds ? border_of(a).after : 0) - begin();
  }
  /// The output that takes the products of the i-th of them.
  constexpr int owner(int i) const {
    return unpadded(border_of(a).kind, begin() + i, axis.outputs);
  }
  /// Whether an element of the window can hold anything for it.
  constexpr bool reaches(int i, int element) const {
    if (begin() + i < 0) return element >= axis.before;
    return element >= 0 &&
           (begin() + i < axis.outputs || element < axis.inputs(axis.kernel) - axis.after);
  }
  bool exists(int i, const Ends& ends) const {
    return begin() + i < 0 ? ends.first[a] : begin() + i < axis.outputs || ends.last[a];
  }
};

/// `bits` is all ones or zero.
template <class S>
S masked(S value, unsigned bits) {
  using Bits = Select<sizeof(S) == 8, Long, int>;
  return __builtin_bit_cast(S, __builtin_bit_cast(Bits, value) & static_cast<int>(bits));
}

/// Loads one row of a window of kWidth taps. What no tap reads, the compiler drops.
template <class T, Stencil kStencil, int kWidth, class Rows, class Row>
void load_row(Sum<T>* window, const Rows& rows, const Row& row,
              const Prologue<T, kStencil.channels>& prologue) {
  constexpr Stencil s = kStencil;
  constexpr StencilAxis w = s.axes[2];
  constexpr int kPack = s.channels * s.source_run;
  // Padding stays zero. Hazard: a select would hold on to each load's predicate until the value is
  // there, and there are too few of those to have a window's loads under way together.
  const unsigned row_bits = opaque(row.inside ? ~0U : 0);
  const auto finished = [&](int channel, Sum<T> element, unsigned column_bits) -> Sum<T> {
    if constexpr (!kHasPrologue) return element;
    const Sum<T> value = prologue(channel, element);
    return kFusion.affine ? masked(value, row_bits & column_bits) : value;
  };
#pragma unroll
  for (int run = 0; run < s.runs(kWidth); ++run) {
    const auto pack = row.load(run);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      window[run * kPack + i] = finished(i % s.channels, pack[i], rows.bits_of(run));
  }
  if constexpr (repeats(w, 2)) {
#pragma unroll
    for (int column = 0; column < w.inputs(kWidth); ++column) {
      if (column >= w.before && column < w.inputs(w.kernel) - w.after) continue;
      const auto pixel =
          row.template load_pixel<s.channels>(rows.repeated(2, s.lead() + column * w.step));
#pragma unroll
      for (int i = 0; i < s.channels; ++i)
        window[(s.lead() + column) * s.channels + i] = finished(i, pixel[i], ~0U);
    }
  }
}

/// Calls `meet(output, tap, element)` for every product of a tile with the first kDepth by kHeight
/// by kWidth taps of a block. `output` indexes Tile::values, and `tap` a block's weights likewise.
template <class T, Stencil kStencil, int kDepth, int kHeight, int kWidth, class Source, class Meet>
void sweep(const Source& source, Point origin, const Prologue<T, kStencil.channels>& prologue,
           const Ends& ends, const Meet& meet) {
  constexpr Stencil s = kStencil;
  constexpr StencilAxis d = s.axes[0];
  constexpr StencilAxis h = s.axes[1];
  constexpr StencilAxis w = s.axes[2];
  constexpr Outputs slices{d, 0};
  constexpr Outputs tile_rows{h, 1};
  constexpr Outputs columns{w, 2};
  constexpr int kTileRows = tile_rows.count();
  constexpr int kTileLines = slices.count() * kTileRows;
  constexpr int kColumns = columns.count();
  constexpr int kPack = s.channels * s.source_run;
  constexpr int kRuns = s.runs(kWidth);
  constexpr int kLead = s.lead();
  constexpr int kRows = h.inputs(kHeight);
  constexpr int kLines = d.inputs(kDepth) * kRows;
  origin.at[2] -= kLead;
  const auto rows = patch<kPack, kRuns, s.source_run * w.step>(source, origin);

#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const int at_d = line / kRows * d.step;
    const int at_h = line % kRows * h.step;
    Sum<T> window[kRuns * kPack];
    load_row<T, kStencil, kWidth>(window, rows,
                                  rows.row(repeats(d, 0) ? rows.repeated(0, at_d) : at_d,
                                           repeats(h, 1) ? rows.repeated(1, at_h) : at_h),
                                  prologue);

    // Give it to each row of the tile that reads it.
#pragma unroll
    for (int tile_line = 0; tile_line < kTileLines; ++tile_line) {
      const int slice = tile_line / kTileRows;
      const int row = tile_line % kTileRows;
      const int tap_d = d.tap(slices.begin() + slice, line / kRows, kDepth);
      const int tap_h = h.tap(tile_rows.begin() + row, line % kRows, kHeight);
      if (tap_d < 0 || tap_h < 0 || !slices.reaches(slice, line / kRows) ||
          !tile_rows.reaches(row, line % kRows) || !slices.exists(slice, ends) ||
          !tile_rows.exists(row, ends)) {
        continue;
      }
      const int first_output = (slices.owner(slice) * h.outputs + tile_rows.owner(row)) * w.outputs;
#pragma unroll
      for (int product = 0; product < kWidth * kColumns; ++product) {
        const int column = product % kColumns;
        const int tap_w = product / kColumns;
        const int input = w.input(columns.begin() + column, tap_w);
        if (!columns.reaches(column, input) || !columns.exists(column, ends)) continue;
#pragma unroll
        for (int channel = 0; channel < s.channels; ++channel) {
          meet((first_output + columns.owner(column)) * s.channels + channel,
               ((tap_d * h.taps + tap_h) * w.taps + tap_w) * s.channels + channel,
               window[(kLead + input) * s.channels + channel]);
        }
      }
    }
  }
}

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

/// Calls `visit(Count<taps>, block, origin)` for each block of taps along one axis whose window
/// meets the source. The last block may be short: padding it with zeros would spread a NaN.
template <StencilAxis kAxis, class Visit>
void for_each_block(int origin, int extent, const Visit& visit) {
  constexpr StencilAxis axis = kAxis;
  constexpr int kWhole = axis.kernel / axis.taps;
  constexpr int kRest = axis.kernel % axis.taps;
  constexpr int kAdvance = axis.advance();
  if constexpr (axis.tap_blocks() == 1) {
    visit(Count<axis.kernel>{}, 0, origin);
  } else {
    constexpr int kReach = (axis.inputs(axis.taps) - 1) * axis.step;
    constexpr bool kAll = axis.before > 0;  // There is a border.
    const int begin = kAll ? 0 : (max(-origin - kReach, 0) + kAdvance - 1) / kAdvance;
    const int end =
        kAll ? kWhole : min((max(extent - origin, 0) + kAdvance - 1) / kAdvance, kWhole);
#pragma unroll 1
    for (int tap_block = begin; tap_block < end; ++tap_block) {
      visit(Count<axis.taps>{}, tap_block, origin + tap_block * kAdvance);
    }
    if constexpr (kRest > 0) {
      if (kAll || origin + kWhole * kAdvance < extent)
        visit(Count<kRest>{}, kWhole, origin + kWhole * kAdvance);
    }
  }
}

/// The weights of a block of taps, read from shared memory four at a time.
template <class T, Stencil kStencil>
class TapBlock {
 public:
  explicit TapBlock(const Sum<T>* weights) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) fours_[i] = Four::load(weights + i * kPerLoad);
  }
  Sum<T> operator[](int tap) const { return fours_[tap / kPerLoad][tap % kPerLoad]; }

 private:
  static constexpr int kPerLoad = 16 / sizeof(Sum<T>);
  static constexpr int kLoads = kStencil.block_pitch() / kPerLoad;
  using Four = Pack<Sum<T>, kPerLoad>;

  Four fours_[kLoads];
};

/// Adds to a tile its products with one source channel's weights, which lie in shared memory. It
/// calls `also` for each of them, as `sweep` does.
template <class T, Stencil kStencil, class Source, class Meet>
void correlate(Tile<T, kStencil>& tile, const Source& source, const Point& origin,
               const Prologue<T, kStencil.channels>& prologue, const Ends& ends,
               const Sum<T>* weights, const Meet& also) {
  constexpr Stencil s = kStencil;
  constexpr int kPitch = s.block_pitch();
  constexpr int kBlocksH = s.axes[1].tap_blocks();
  constexpr int kBlocksW = s.axes[2].tap_blocks();
  for_each_block<s.axes[0]>(origin.at[0], source.extent[0], [&]<class D>(D, int block_d, int d) {
    for_each_block<kStencil.axes[1]>(
        origin.at[1], source.extent[1], [&]<class H>(H, int block_h, int h) {
          for_each_block<kStencil.axes[2]>(
              origin.at[2], source.extent[2], [&]<class W>(W, int block_w, int w) {
                const int tap_block = (block_d * kBlocksH + block_h) * kBlocksW + block_w;
                const TapBlock<T, kStencil> taps(weights + tap_block * kPitch);
                sweep<T, kStencil, D::value, H::value, W::value>(
                    source, {d, h, w}, prologue, ends, [&](int output, int tap, Sum<T> element) {
                      tile.values[output] += taps[tap] * element;
                      also(output, tap, element);
                    });
              });
        });
  });
}

}  // namespace faltung::gpu::kernels
