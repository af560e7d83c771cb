// Filling a LineTile through registers, for the channels-first boxes that the TMA cannot copy:
// those with a border, and those whose rows are not aligned. They are transposed on their way.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

/// One thread's share of filling a tile once. kWarps whole warps do this.
template <class T, LineTile kTile, int kWarps, int kHeldWords, bool kBordered>
class LineLoader {
 public:
  /// `thread` counts among those warps. The tensor has `channels` in all.
  LineLoader(const void* tensor, const TensorRef& ref, int batch, int channels,
             const Origin& origin, unsigned thread)
      : ref_(ref),
        origin_(origin),
        samples_(batch - origin.sample),
        first_vector_(thread / kChunkLanes),
        chunk_lane_(thread % kChunkLanes) {
    const int channel = origin.channel + chunk_lane_ * kElements;
    first_ = static_cast<const T*>(tensor) + origin.sample * ref.strides.outer +
             channel * ref.strides.channel;
    channels_ = channels - channel;
  }

  /// `acquire` is called before the tile is written, and as late as possible.
  template <class Acquire>
  void fill(char* tile, const Acquire& acquire) const {
#pragma unroll 1
    for (int first = 0; first < kRounds; first += kBatch) {
      Held held[kBatch] = {};
      load(first, held);
      if (first == 0) acquire();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) deposit(first + i, held[i], tile);
    }
    // Hazard: wgmma reads what these stores wrote.
    fence_proxy_async();
  }

 private:
  static constexpr int kSize = sizeof(T);
  static constexpr int kElements = kChunkBytes / kSize;
  static constexpr int kVector = kTile.vector;
  static constexpr int kChunkLanes = kTile.chunk_lanes();
  static constexpr int kOwnChunks = kTile.own_chunks();
  static constexpr int kRounds = kTile.rounds(kWarps);
  static constexpr int kBatch = kTile.batch(kWarps, kHeldWords, kSize);
  using Access = Pack<T, kVector>;
  /// For each channel of each of a thread's chunks.
  using Held = Access[kOwnChunks][kElements];

  /// The thread's vector in a round. Its last coordinate is the column in the box.
  struct Unit {
    bool exists;
    int sample;
    int at[3];
  };

  Unit unit_of(int round) const {
    constexpr Extents vectors = kTile.vectors();
    const unsigned index = round * (32 * kWarps / kChunkLanes) + first_vector_;
    const Coord at = vectors.coord(index);
    return {index < vectors.count(),
            vectors.samples > 1 ? static_cast<int>(at.sample) : 0,
            {static_cast<int>(at.at[0]), static_cast<int>(at.at[1]),
             static_cast<int>(at.at[2]) * kVector - kTile.lead}};
  }

  void load(int first, Held (&held)[kBatch]) const {
    constexpr LineTile t = kTile;
    const auto bytes = [](Long stride) { return static_cast<int>(stride) * kSize; };
    const Strides& strides = ref_.strides;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Unit unit = unit_of(first + i);
      bool inside = unit.exists && unit.sample < samples_;
      const T* pixel = t.box.samples > 1 ? first_ + unit.sample * strides.outer : first_;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        int at = origin_.at[a] + unit.at[a];
        if constexpr (kBordered) {
          at = a == 2 ? bordered<kVector>(a, at, ref_.extent[a]) : bordered(a, at, ref_.extent[a]);
        }
        inside &= within(at, ref_.extent[a]);
        pixel = advance(pixel, at, a == 2 ? kSize : bytes(strides.spatial[a]));
      }
      if (!inside) continue;
#pragma unroll
      for (int j = 0; j < kOwnChunks * kElements; ++j) {
        const int channel = j / kElements * kChunkLanes * kElements + j % kElements;
        if (t.ragged && channel >= channels_) continue;
        held[i][j / kElements][j % kElements] =
            Access::load(advance(pixel, channel, bytes(strides.channel)));
      }
    }
  }

  /// Word `i` of the chunk that holds column `v` of these accesses.
  static unsigned word(const Access (&accesses)[kElements], int v, int i) {
    if constexpr (kSize == 4) {
      return round_to_tf32(accesses[i][v]);
    } else {
      // These take the low halves of both words, or the high ones.
      return __byte_perm(accesses[2 * i].words[v / 2], accesses[2 * i + 1].words[v / 2],
                         v % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  void deposit(int round, Held& held, char* tile) const {
    constexpr LineTile t = kTile;
    const Unit unit = unit_of(round);
    if constexpr (kBordered) {
#pragma unroll
      for (int j = 0; j < kOwnChunks * kElements; ++j) {
        Access& access = held[j / kElements][j % kElements];
        access = as_border(access, origin_.at[2] + unit.at[2], ref_.extent[2]);
      }
    }
    const unsigned row =
        t.box.index({static_cast<unsigned>(unit.sample),
                     {static_cast<unsigned>(unit.at[0]), static_cast<unsigned>(unit.at[1]), 0}});
#pragma unroll
    for (int v = 0; v < kVector; ++v) {
      if (!unit.exists || !within(unit.at[2] + v, t.box.axes[2])) continue;
      const unsigned offset = t.offset(row + unit.at[2] + v, chunk_lane_);
#pragma unroll
      for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        Pack<unsigned, 4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) words.words[i] = word(held[chunk], v, i);
        words.store(
            reinterpret_cast<unsigned*>(tile + (offset ^ chunk * kChunkLanes * kChunkBytes)));
      }
    }
  }

  const TensorRef& ref_;
  Origin origin_;
  int samples_;  ///< From the origin on.
  unsigned first_vector_;
  unsigned chunk_lane_;
  const T* first_;  ///< The thread's first channel in the box's first sample.
  int channels_;    ///< From that on.
};

}  // namespace faltung::gpu::kernels
