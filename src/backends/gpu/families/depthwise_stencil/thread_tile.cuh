// One thread's share of a depthwise pass: a tile of the target, held in registers, against a block
// of taps. Every loop here is unrolled, so each source element is loaded and converted once and
// then meets all its taps. Plain multiply-adds in the order of the formula; padding is a masked
// load.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/depthwise_stencil/config.hpp"

namespace faltung::gpu::kernels {

struct Point {
  int at[3];
};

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
    Mask mask;

    bool holds(int pack) const { return (mask.words[pack / 32] >> pack % 32 & 1) != 0; }
    T* address(int pack) const { return first + Index{pack * kSpacing} * kPixel; }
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

  /// The row `d` slices and `h` rows on from the origin.
  Row row(int d, int h) const {
    const bool inside = is_inside(0, d) && is_inside(1, h);
    Row row{image_.first + d * image_.slice + h * image_.row};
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

  Sum<T> values[kStencil.outputs() * kChannels];

  template <class Target>
  void load(const Target& target, const Point& position) {
    for_each_pack(target, position, [&](const auto& row, int index, Sum<T>* sums) {
      const auto pack = row.load(index);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] = pack[i];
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
      results.store(row.address(index));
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

/// Calls `meet(output, tap, element)` for every product of a tile with the first kDepth by kHeight
/// by kWidth taps of a block. `output` indexes Tile::values, and `tap` a block's weights likewise.
template <class T, Stencil kStencil, int kDepth, int kHeight, int kWidth, class Source, class Meet>
void sweep(const Source& source, Point origin, const Meet& meet) {
  constexpr Stencil s = kStencil;
  constexpr StencilAxis d = s.axes[0];
  constexpr StencilAxis h = s.axes[1];
  constexpr StencilAxis w = s.axes[2];
  constexpr int kPack = s.channels * s.source_run;
  constexpr int kRuns = s.runs(kWidth);
  constexpr int kLead = s.lead();
  constexpr int kRows = h.inputs(kHeight);
  constexpr int kLines = d.inputs(kDepth) * kRows;
  origin.at[2] -= kLead;
  const auto rows = patch<kPack, kRuns, s.source_run * w.step>(source, origin);

#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    // Load one row of the window. What no tap reads, the compiler drops.
    const auto row = rows.row(line / kRows * d.step, line % kRows * h.step);
    Sum<T> window[kRuns * kPack];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto pack = row.load(run);
#pragma unroll
      for (int i = 0; i < kPack; ++i) window[run * kPack + i] = pack[i];
    }

    // Give it to each row of the tile that reads it.
#pragma unroll
    for (int tile_row = 0; tile_row < d.outputs * h.outputs; ++tile_row) {
      const int tap_d = d.tap(tile_row / h.outputs, line / kRows, kDepth);
      const int tap_h = h.tap(tile_row % h.outputs, line % kRows, kHeight);
      if (tap_d < 0 || tap_h < 0) continue;
#pragma unroll
      for (int product = 0; product < kWidth * w.outputs * s.channels; ++product) {
        const int channel = product % s.channels;
        const int column = product / s.channels % w.outputs;
        const int tap_w = product / s.channels / w.outputs;
        if (w.input(column, tap_w) < 0) continue;
        meet((tile_row * w.outputs + column) * s.channels + channel,
             ((tap_d * h.taps + tap_h) * w.taps + tap_w) * s.channels + channel,
             window[(kLead + w.input(column, tap_w)) * s.channels + channel]);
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
    const int begin = (max(-origin - kReach, 0) + kAdvance - 1) / kAdvance;
    const int end = min((max(extent - origin, 0) + kAdvance - 1) / kAdvance, kWhole);
#pragma unroll 1
    for (int tap_block = begin; tap_block < end; ++tap_block) {
      visit(Count<axis.taps>{}, tap_block, origin + tap_block * kAdvance);
    }
    if constexpr (kRest > 0) {
      if (origin + kWhole * kAdvance < extent)
        visit(Count<kRest>{}, kWhole, origin + kWhole * kAdvance);
    }
  }
}

/// Adds to a tile its products with one source channel's weights, which lie in shared memory.
template <class T, Stencil kStencil, class Source>
void correlate(Tile<T, kStencil>& tile, const Source& source, const Point& origin,
               const Sum<T>* weights) {
  using Four = Pack<Sum<T>, 16 / sizeof(Sum<T>)>;
  constexpr int kPerLoad = sizeof(Four) / sizeof(Sum<T>);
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
                Four taps[kPitch / kPerLoad];
#pragma unroll
                for (int i = 0; i < kPitch / kPerLoad; ++i) {
                  taps[i] = Four::load(weights + tap_block * kPitch + i * kPerLoad);
                }
                sweep<T, kStencil, D::value, H::value, W::value>(
                    source, {d, h, w}, [&](int output, int tap, Sum<T> element) {
                      tile.values[output] += taps[tap / kPerLoad][tap % kPerLoad] * element;
                    });
              });
        });
  });
}

}  // namespace faltung::gpu::kernels
