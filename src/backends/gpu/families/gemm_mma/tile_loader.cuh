// Filling an SmemTile from a tensor in either layout. Channels-first columns are transposed into
// chunks of channels in registers, on their way, so there is no transposing pass.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/families/gemm_mma/config.hpp"

namespace faltung::gpu::kernels {

/// One thread's share of filling a tile once. A whole warpgroup does this.
template <class T, SmemTile kTile, int kHeldWords, bool kBordered>
class TileLoader {
 public:
  /// Channels from `channels` on, counted from the origin, read as zero.
  TileLoader(const void* tensor, const TensorRef& ref, int batch, const Origin& origin,
             int channels)
      : first_(static_cast<const T*>(tensor) +
               ref.strides.at(origin.sample, origin.channel, origin.at)),
        ref_(ref),
        origin_(origin),
        samples_(batch - origin.sample),
        channels_(channels) {}

  /// `producer_acquire` is called before the tile is written, and as late as possible.
  template <class Await>
  void fill(char* tile, const Await& producer_acquire) const {
    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    if constexpr (kTile.cp_async) {
      producer_acquire();
#pragma unroll 4
      for (int round = 0; round < kRounds; ++round) {
        const Unit unit(round * kWarpgroupThreads + thread);
        if (!unit.exists) break;
        for_each_access(unit, [&](int, const T* address, bool inside) {
          copy_async(tile + unit.chunk_offset(0), address, inside ? kChunkBytes : 0);
        });
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < kRounds; first += kBatch) {
        Access held[kBatch][kAccesses] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          for_each_access(Unit((first + i) * kWarpgroupThreads + thread),
                          [&](int access, const T* address, bool inside) {
                            if (inside) held[i][access] = Access::load(address);
                          });
        }
        if (first == 0) producer_acquire();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Unit unit((first + i) * kWarpgroupThreads + thread);
          if constexpr (kBordered && !kChannelsLast) turn_into_border(held[i], unit);
          if (unit.exists) deposit(held[i], unit, tile);
        }
      }
    }
  }

 private:
  static constexpr int kSize = sizeof(T);
  static constexpr int kWidth = kTile.width;
  static constexpr int kFold = kTile.fold;
  static constexpr int kVector = kTile.vector;
  static constexpr int kColumns = kTile.unit_columns();
  static constexpr int kAccesses = kTile.unit_accesses();
  static constexpr int kRounds = kTile.rounds();
  static constexpr int kBatch = kTile.batch(kHeldWords);
  static constexpr bool kChannelsLast = kTile.channels_last;
  using Access = Pack<T, kVector>;

  struct Unit {
    bool exists;
    unsigned plane;
    Coord held;

    explicit Unit(unsigned index) {
      constexpr SmemTile p = kTile;
      constexpr unsigned kAlong = p.axes[2].held() * kFold / kColumns;
      exists = index < p.units();
      held = Coord::of(index / p.plane_lanes, p.axes[0].held(), p.axes[1].held(), kAlong);
      plane = index % p.plane_lanes;
      if (p.planes > p.plane_lanes) plane += held.sample / p.samples * p.plane_lanes;
      held.sample %= p.samples;
      held.at[2] *= kColumns / kFold;
    }

    Coord position(int i) const { return {held.sample, {held.at[0], held.at[1], held.at[2] + i}}; }
    unsigned chunk_offset(int i) const {
      constexpr SmemTile p = kTile;
      return p.offset(p.phase_of(position(i)), plane, p.place_of(position(i)));
    }
  };

  static int first_column(const Unit& unit) {
    constexpr SmemAxis width = kTile.axes[2];
    return width.position(unit.held.at[2]) * kFold;
  }
  /// Of a unit's i-th access, from there on.
  static constexpr int column_of(int i) {
    return kChannelsLast ? i * kVector / kWidth : i * kVector % kColumns;
  }

  /// Both positions count from the origin.
  template <int kRun = 1>
  int read_for(int a, int at) const {
    if (!kBordered || !has_border(a)) return at;
    return bordered<kRun>(a, origin_.at[a] + at, ref_.extent[a]) - origin_.at[a];
  }

  void turn_into_border(Access (&held)[kAccesses], const Unit& unit) const {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      held[i] =
          as_border(held[i], origin_.at[2] + first_column(unit) + column_of(i), ref_.extent[2]);
    }
  }

  /// Calls `visit(i, address, inside the tensor)` for each of a unit's accesses to global memory.
  template <class Visit>
  void for_each_access(const Unit& unit, const Visit& visit) const {
    constexpr SmemTile p = kTile;
    const int n = unit.held.sample;
    const int d = read_for(0, p.axes[0].position(unit.held.at[0]));
    const int h = read_for(1, p.axes[1].position(unit.held.at[1]));
    const int w = first_column(unit);
    const int c = unit.plane * kWidth;
    const bool row_inside = unit.exists && n < samples_ &&
                            within(origin_.at[0] + d, ref_.extent[0]) &&
                            within(origin_.at[1] + h, ref_.extent[1]);

    // Within a box, offsets in bytes fit 32 bits.
    const Strides& strides = ref_.strides;
    const int channel_stride = kChannelsLast ? 1 : static_cast<int>(strides.channel);
    const int column_stride =
        !kChannelsLast && kVector > 1 ? 1 : static_cast<int>(strides.spatial[2]);
    const int offset = n * static_cast<int>(strides.outer) +
                       d * static_cast<int>(strides.spatial[0]) +
                       h * static_cast<int>(strides.spatial[1]) + w * column_stride;
    const T* const start = p.far_channels
                               ? advance(advance(first_, offset, kSize), c, channel_stride * kSize)
                               : advance(first_, offset + c * channel_stride, kSize);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      const int channel = kChannelsLast ? i * kVector % kWidth : i * kVector / kColumns;
      const int column = read_for<kChannelsLast ? 1 : kVector>(2, w + column_of(i)) - w;
      const bool inside = row_inside && within(origin_.at[2] + w + column, ref_.extent[2]);
      const int present = kAccesses > 1 ? opaque(inside ? channels_ - c : 0) : 0;
      const T* const pixel = column_of(i) > 0 || (kBordered && has_border(2))
                                 ? advance(start, column, column_stride * kSize)
                                 : start;
      visit(i,
            kChannelsLast || channel == 0 ? pixel + channel
                                          : advance(pixel, channel, channel_stride * kSize),
            kAccesses > 1 ? channel < present : inside && c < channels_);
    }
  }

  /// Where among a unit's elements one lies.
  static constexpr int index_of(int channel, int column) {
    return kChannelsLast ? column * kWidth + channel : channel * kColumns + column;
  }

  /// Word `i` of the chunk of a unit's `position`-th position.
  static unsigned word(const Access (&held)[kAccesses], int position, int i) {
    const auto element = [&](int e) { return index_of(e % kWidth, position * kFold + e / kWidth); };
    if constexpr (sizeof(T) == 4) {
      return round_to_tf32(held[element(i) / kVector][element(i) % kVector]);
    } else {
      const int low = element(2 * i);
      const int high = element(2 * i + 1);
      // 0x5410 takes the low half of both words. Adding 0x22 or 0x2200 takes a high half instead.
      return __byte_perm(held[low / kVector].words[low % kVector / 2],
                         held[high / kVector].words[high % kVector / 2],
                         0x5410 + low % kVector % 2 * 0x22 + high % kVector % 2 * 0x2200);
    }
  }

  static void deposit(const Access (&held)[kAccesses], const Unit& unit, char* tile) {
    if constexpr (kTile.along_places) {
      deposit_along_places(held, unit, reinterpret_cast<unsigned*>(tile));
    } else {
#pragma unroll
      for (int position = 0; position < kColumns / kFold; ++position) {
        Pack<unsigned, 4> chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) chunk.words[i] = word(held, position, i);
        chunk.store(reinterpret_cast<unsigned*>(tile + unit.chunk_offset(position)));
      }
    }
  }

  static void deposit_along_places(const Access (&held)[kAccesses], const Unit& unit,
                                   unsigned* tile) {
    constexpr SmemTile p = kTile;
    constexpr int kPhases = p.axes[2].phases;
    constexpr int kRun = kColumns % kPhases == 0 ? kColumns / kPhases : 1;
#pragma unroll
    for (int first = 0; first < kColumns / kRun; ++first) {
      const unsigned place = p.place_of(unit.position(first));
      const unsigned column = (p.phase_of(unit.position(first)) * p.planes + unit.plane) * kWidth;
#pragma unroll
      for (int channel = 0; channel < kWidth; ++channel) {
        Pack<unsigned, kRun> run;
#pragma unroll
        for (int i = 0; i < kRun; ++i) run.words[i] = word(held, first + i * kPhases, channel);
        run.store(tile + (place / 4 * p.pitch + column + channel) * 4 + place % 4);
      }
    }
  }

  const T* first_;
  const TensorRef& ref_;
  Origin origin_;
  int samples_;
  int channels_;
};

}  // namespace faltung::gpu::kernels
