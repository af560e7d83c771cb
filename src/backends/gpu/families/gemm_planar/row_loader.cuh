// Filling a RowTile. Each thread of the producer gives the TMA at most one order for it, which then
// serves every block of channels.
#pragma once

#include "backends/gpu/device/wgmma.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

/// A warp issues its lanes' orders one by one, so neighbouring orders go to different warps.
inline int order_index() {
  const unsigned thread = fresh_thread_index();
  return thread % 32 * 4 + thread / 32 % 4;
}

/// Each warp of the producer calls this once it has issued its orders for a stage. The barrier's
/// phase lasts until their bytes have arrived.
inline void commit_orders(Barrier* full, int bytes) {
  const int all = __reduce_add_sync(~0U, bytes);
  if (threadIdx.x % 32 == 0) arrive_expecting(full, all);
}

/// One row of all the tile's channels.
template <RowTile kTile>
class RowOrder {
 public:
  RowOrder(const TensorMap& map, const Origin& origin, int row, bool exists)
      : map_(map), origin_(origin), row_(exists ? row : -1) {}

  /// For the block of channels that lies so many on. Returns the bytes that it has asked for.
  int issue(char* tile, int channels, Barrier* full) const {
    if (row_ < 0) return 0;
    const int at[5] = {origin_.at[2], origin_.at[1], origin_.at[0], origin_.channel + channels,
                       origin_.sample};
    load_box(tile + row_ * kTile.pitches.row, map_, at, full);
    return kTile.pitches.row;
  }

 private:
  const TensorMap& map_;
  Origin origin_;
  int row_;
};

/// Where a window starts in its plane, in bytes. It may lie outside.
template <class T>
int offset_in_plane(const TensorRef& ref, const Origin& origin) {
  return (origin.at[1] * ref.extent[2] + origin.at[2]) * static_cast<int>(sizeof(T));
}

/// How far its plane starts past a whole chunk. In shared memory it must do the same.
template <class T>
int skew_of_plane(const TensorRef& ref, const Origin& origin) {
  const auto low = [](Long stride) { return static_cast<unsigned>(stride); };
  return (origin.sample * low(ref.strides.outer) + origin.channel * low(ref.strides.channel) +
          origin.at[0] * low(ref.strides.spatial[0])) *
         sizeof(T) % kChunkBytes;
}

/// A run of one channel of one plane, rounded out to whole chunks.
template <class T>
class RunOrder {
 public:
  /// The part of the plane of `origin` that lies from `begin` to `end`, in bytes. The tile starts
  /// with the chunk of `begin`. The channel counts from the origin's, and the tensor has so many
  /// from there on.
  RunOrder(const Pitches& pitches, const void* tensor, const TensorRef& ref, const Origin& origin,
           int begin, int end, int channel, int channels)
      : channel_stride_(ref.strides.channel) {
    const int first = max(begin, 0);
    const int last = min(end, ref.extent[1] * ref.extent[2] * static_cast<int>(sizeof(T)));
    const int to =
        channel * pitches.channel + skew_of_plane<T>(ref, origin) + first - (begin & -kChunkBytes);
    const int early = to % unsigned{kChunkBytes};
    const int slice[3] = {origin.at[0], 0, 0};
    from_ = static_cast<const char*>(tensor) + first - early +
            ref.strides.at(origin.sample, origin.channel + channel, slice) * sizeof(T);
    to_ = to - early;
    bytes_ = (early + last - first + kChunkBytes - 1) & -kChunkBytes;
    channels_ = first < last && within(origin.at[0], ref.extent[0]) ? channels - channel : 0;
  }

  int issue(char* tile, int channels, Barrier* full) const {
    if (channels >= channels_) return 0;
    load_bytes(tile + to_, from_ + channels * channel_stride_ * sizeof(T), bytes_, full);
    return bytes_;
  }

 private:
  const Long& channel_stride_;
  const char* from_;
  int to_;
  int bytes_;
  int channels_;  ///< From its own on. There are none if it has nothing to copy.
};

}  // namespace faltung::gpu::kernels
