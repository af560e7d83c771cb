// Filling a RowTile. A whole warpgroup does this, and what lies outside the tensor becomes zero.
#pragma once

#include "backends/gpu/device/wgmma.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

/// Through registers, a thread has kHeldWords of those for its loads.
template <class T, RowTile kTile, int kHeldWords>
class RowLoader {
 public:
  /// The channels from `end` on count as outside, though the TMA reads on to the tensor's last.
  RowLoader(const void* tensor, const TensorRef& ref, const TensorMap& map, int end)
      : tensor_(static_cast<const T*>(tensor)), ref_(ref), map_(map), end_(end) {}

  /// Fills the first `rows`, each from `origin_of(row)` on. The barrier's phase lasts until they
  /// have all arrived.
  template <class OriginOf>
  void fill(char* tile, int rows, const OriginOf& origin_of, Barrier* full) const {
    if constexpr (kTile.route == RowRoute::tma) {
      order_boxes(tile, rows, origin_of, full);
    } else {
      const int thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
      if constexpr (kTile.route == RowRoute::copies) {
        start_copies(tile, rows, origin_of, thread);
        cp_async_arrive(full);
      } else {
        move_elements(tile, rows, origin_of, thread);
      }
      arrive(full);
    }
  }

 private:
  static constexpr int kChannels = kTile.channels_at_once();
  static constexpr int kMoves = kTile.moves();

  /// One access of kChannels channels.
  struct Move {
    const T* from;
    int channels;  ///< That lie inside.
    int to;        ///< Negative if there is nothing to fill.
  };

  template <class OriginOf>
  void order_boxes(char* tile, int rows, const OriginOf& origin_of, Barrier* full) const {
    constexpr int kWarps = kWarpgroupThreads / 32;
    const int warp = same_in_warp(threadIdx.x / 32 % kWarps);
    if (threadIdx.x % 32 != 0) return;
    arrive_expecting(full, (rows - warp + kWarps - 1) / kWarps * kTile.row_pitch);
#pragma unroll 1
    for (int row = warp; row < rows; row += kWarps) {
      const Origin origin = origin_of(row);
      const int at[5] = {origin.at[2], origin.at[1], origin.at[0], origin.channel, origin.sample};
      load_box(tile + row * kTile.row_pitch, map_, at, full);
    }
  }

  template <class OriginOf>
  Move move_at(unsigned index, int rows, const OriginOf& origin_of) const {
    constexpr unsigned kAccesses = kTile.width / kTile.vector;
    const int column = index % kAccesses * kTile.vector;
    const int row = index / kAccesses % kTile.rows;
    const int channel = index / kAccesses / kTile.rows * kChannels;
    Origin origin = origin_of(row);
    origin.at[2] += column;
    origin.channel += channel;
    const bool exists = index < kMoves && row < rows;
    bool inside = exists;
#pragma unroll
    for (int a = 0; a < 3; ++a) inside &= within(origin.at[a], ref_.extent[a]);
    const int to = channel * kTile.channel_pitch + row * kTile.row_pitch + column * sizeof(T);
    return {tensor_ + ref_.strides.at(origin.sample, origin.channel, origin.at),
            inside ? end_ - origin.channel : 0, exists ? to : -1};
  }

  const T* channel_of(const Move& move, int channel) const {
    return advance(move.from, channel, static_cast<int>(ref_.strides.channel * sizeof(T)));
  }

  template <class OriginOf>
  void start_copies(char* tile, int rows, const OriginOf& origin_of, int thread) const {
#pragma unroll 1
    for (int index = thread; index < kMoves; index += kWarpgroupThreads) {
      const Move move = move_at(index, rows, origin_of);
      if (move.to < 0) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        copy_or_clear<kTile.vector * sizeof(T)>(tile + move.to + c * kTile.channel_pitch,
                                                channel_of(move, c), c < move.channels);
      }
    }
  }

  /// For 16-bit rows that are not even aligned to a word.
  template <class OriginOf>
  void move_elements(char* tile, int rows, const OriginOf& origin_of, int thread) const {
    constexpr int kRounds = (kMoves - 1) / kWarpgroupThreads + 1;
    constexpr int kBatches = (kRounds - 1) / (kHeldWords / kChannels) + 1;
    constexpr int kBatch = (kRounds - 1) / kBatches + 1;
#pragma unroll 1
    for (int first = 0; first < kRounds; first += kBatch) {
      // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
      unsigned held[kBatch][kChannels] = {};
      int places[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Move move = move_at((first + i) * kWarpgroupThreads + thread, rows, origin_of);
        places[i] = move.to;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (c < move.channels) held[i][c] = channel_of(move, c)->bits;
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch * kChannels; ++i) {
        if (places[i / kChannels] < 0) continue;
        char* const to = tile + places[i / kChannels] + i % kChannels * kTile.channel_pitch;
        reinterpret_cast<T*>(to)->bits = held[i / kChannels][i % kChannels];
      }
    }
  }

  const T* tensor_;
  const TensorRef& ref_;
  const TensorMap& map_;
  int end_;
};

}  // namespace faltung::gpu::kernels
