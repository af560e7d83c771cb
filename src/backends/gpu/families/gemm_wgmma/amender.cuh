// Amending a box that the TMA has brought. Its lines that lie in a border are fetched
// from the positions that they repeat, and then the prologue goes over it in place.
//
// The TMA signals a ring of barriers of its own, and the amending warps commit the stage.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/device/prologue.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"

namespace faltung::gpu::kernels {

/// Only its `full` barriers are used.
template <int kStages>
using Landing = PipelineState<kStages, 2>;

/// One thread's share of amending a box once. kWarps whole warps do this. Each takes whole periods
/// of the swizzle. The prologue needs two rounds for each, and a thread keeps its chunk of a line.
template <class T, LineTile kTile, int kWarps, bool kReversed>
class Amender {
 public:
  /// `thread` counts among those warps.
  Amender(const Pointers& pointers, const DeviceProblem& p, const TensorRef& ref,
          const Origin& origin, unsigned thread)
      : pointers_(pointers), p_(p), ref_(ref), origin_(origin), thread_(thread) {}

  /// `await_box` is called before the tile is touched, and as late as possible.
  template <class Await>
  void amend(char* tile, const Await& await_box) const {
    const Prologue<T, kElements> prologue(pointers_, p_, origin_.sample,
                                          origin_.channel + thread_ % kChunks * kElements);
    await_box();
    if constexpr (kHasBorders) fetch_border(tile);
    if constexpr (kHasPrologue) apply(prologue, tile);
    // Hazard: wgmma reads what these stores wrote, and the TMA overwrites it.
    fence_proxy_async();
  }

 private:
  static constexpr int kElements = kChunkBytes / sizeof(T);
  static constexpr int kChunks = kTile.line_bytes / kChunkBytes;
  static constexpr int kRoundLines = 32 / kChunks;
  static constexpr int kPeriodLines = 2 * kRoundLines;
  static constexpr int kPeriods = (kTile.box_bytes() - 1) / (kWarps * kTileAlignment) + 1;

  /// Where a line has its value from.
  struct Source {
    bool exists;
    bool is_repeated;
    int sample;
    int at[3];
  };

  int position(int a, int index) const {
    return origin_.at[a] + index * (kReversed ? 1 : static_cast<int>(p_.axes[a].stride));
  }

  /// Of one of the warp's periods.
  unsigned line_of(unsigned period, unsigned index) const {
    return (period * kWarps + thread_ / 32) * kPeriodLines + index;
  }

  unsigned own_line(int period, int round) const {
    return line_of(period, round * kRoundLines + thread_ % 32 / kChunks);
  }

  Source source_of(unsigned line) const {
    constexpr Extents box = kTile.box;
    const Coord cell = box.coord(line);
    Source source{.sample = origin_.sample + (box.samples > 1 ? static_cast<int>(cell.sample) : 0)};
    source.exists = line < box.count() && source.sample < static_cast<int>(p_.batch);
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const int at = position(a, cell.at[a]);
      source.at[a] = bordered(a, at, ref_.extent[a]);
      source.exists &= within(source.at[a], ref_.extent[a]);
      source.is_repeated |= source.at[a] != at;
    }
    return source;
  }

  T* place_of(char* tile, int period, int round) const {
    constexpr LineTile t = kTile;
    return reinterpret_cast<T*>(tile + t.offset(own_line(0, round), thread_ % kChunks) +
                                period * kWarps * kTileAlignment);
  }

  void fetch_border(char* tile) const {
    constexpr LineTile t = kTile;
    bool meets_border = false;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      meets_border |=
          has_border(a) && (origin_.at[a] < 0 || position(a, t.box.axes[a] - 1) >= ref_.extent[a]);
    }
    if (!meets_border) return;
    const T* const tensor = static_cast<const T*>(kReversed ? pointers_.y : pointers_.x);
    const auto channels =
        static_cast<int>(p_.groups * (kReversed ? p_.out_channels : p_.in_channels));
    // Few lines lie in a border, so here each lane looks at a line of its own.
#pragma unroll 1
    for (unsigned own = thread_ % 32; own < kPeriods * kPeriodLines; own += 32) {
      const unsigned line = line_of(own / kPeriodLines, own % kPeriodLines);
      const Source source = source_of(line);
      if (!source.exists || !source.is_repeated) continue;
      const T* const from = tensor + ref_.strides.at(source.sample, 0, source.at) + origin_.channel;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (origin_.channel + chunk * kElements < channels)
          copy_async(tile + t.offset(line, chunk), from + chunk * kElements, kChunkBytes);
      }
    }
    await_copies();
    await_warp();
  }

  void apply(const Prologue<T, kElements>& prologue, char* tile) const {
    constexpr int kBatch = 2;
#pragma unroll 1
    for (int period = 0; period + kBatch <= kPeriods; period += kBatch) {
      apply_from<2 * kBatch>(period, prologue, tile);
    }
    if constexpr (kPeriods % kBatch != 0) apply_from<2>(kPeriods - 1, prologue, tile);
  }

  /// Padding stays zero.
  template <int kRounds>
  void apply_from(int period, const Prologue<T, kElements>& prologue, char* tile) const {
    // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
    Pack<T, kElements> chunks[kRounds] = {};
    bool exists[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      exists[i] = source_of(own_line(period + i / 2, i % 2)).exists;
      if (exists[i]) chunks[i] = Pack<T, kElements>::load(place_of(tile, period + i / 2, i % 2));
    }
#pragma unroll
    for (Pack<T, kElements>& chunk : chunks) {
      float values[kElements];
#pragma unroll
      for (int e = 0; e < kElements; ++e) values[e] = prologue(e, chunk[e]);
      chunk = Pack<T, kElements>::of(values);
#pragma unroll
      for (unsigned& word : chunk.words) word = opaque(word);  // Or it sinks into a branch.
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (exists[i]) chunks[i].store(place_of(tile, period + i / 2, i % 2));
    }
  }

  const Pointers& pointers_;
  const DeviceProblem& p_;
  const TensorRef& ref_;
  Origin origin_;
  unsigned thread_;
};

}  // namespace faltung::gpu::kernels
