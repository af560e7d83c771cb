// Which channels, taps and tiles a thread of a depthwise kernel takes.
#pragma once

#include "backends/gpu/families/depthwise_stencil/thread_tile.cuh"

namespace faltung::gpu::kernels {

/// A thread's or a block's place in its WorkGrid.
struct Place {
  int channel;
  int tap_block;
  int tile;
};

/// A thread's part of the work. Neighbouring threads take what is adjacent in memory: channels if
/// kChannelsFastest, else tiles.
template <Stencil kStencil, bool kChannelsFastest>
struct ThreadWork {
  const StencilArguments& arguments;
  Place thread;
  Place block;
  int first_channel;  ///< The block's first channel.
  int channel;        ///< The thread's first channel.
  int slice;
  int slice_split;
  bool active;  ///< Blocks are rounded up to whole warps, and channels to whole blocks.

  explicit ThreadWork(const StencilArguments& arguments) : arguments(arguments) {
    const WorkGrid& layout = arguments.threads;
    int rest = threadIdx.x;
    if constexpr (kChannelsFastest) {
      thread.channel = layout.channels.divmod(rest);
      thread.tile = layout.tiles.divmod(rest);
      thread.tap_block = layout.tap_blocks.divmod(rest);
    } else {
      thread.tile = layout.tiles.divmod(rest);
      thread.tap_block = layout.tap_blocks.divmod(rest);
      thread.channel = layout.channels.divmod(rest);
    }
    block.tile = blockIdx.x;
    block.tap_block = arguments.grid.tap_blocks.divmod(block.tile);
    block.channel = arguments.grid.channels.divmod(block.tile);
    slice = block.tile;
    slice_split = arguments.slice_splits.divmod(slice);
    first_channel = block.channel * layout.channels.value * kStencil.channels;
    channel = first_channel + thread.channel * kStencil.channels;
    active = rest == 0 && channel < arguments.channels;
  }

  int thread_at(const Place& place) const {
    const WorkGrid& layout = arguments.threads;
    if constexpr (kChannelsFastest) {
      return (place.tap_block * layout.tiles.value + place.tile) * layout.channels.value +
             place.channel;
    } else {
      return (place.channel * layout.tap_blocks.value + place.tap_block) * layout.tiles.value +
             place.tile;
    }
  }
  /// The target channels of the block.
  int channels() const {
    return min(arguments.threads.channels.value * kStencil.channels,
               arguments.channels - first_channel);
  }
  /// The splits take turns at a slice's jobs, `at_once` each. So the grid sweeps through memory,
  /// and a halo is still in the cache when its neighbour needs it.
  int first_job(int at_once) const { return slice * arguments.jobs + slice_split * at_once; }
  int job_step(int at_once) const { return arguments.slice_splits.value * at_once; }
  int end_job() const { return (slice + 1) * arguments.jobs; }
  /// The thread's first channel of x.
  int x_channel() const {
    constexpr Stencil s = kStencil;
    return s.reversed ? channel : s.source_channel(channel);
  }
  /// Of the tile at this position in the whole target.
  Ends ends_at(const Point& position) const {
    constexpr Stencil s = kStencil;
    Ends ends;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      ends.first[a] = position.at[a] == 0;
      ends.last[a] = position.at[a] + s.axes[a].outputs == arguments.target.extent[a];
    }
    return ends;
  }
};

/// The tensor that has a pass's tiles.
template <class T, Stencil kStencil>
T* target_of(const Pointers& pointers) {
  return static_cast<T*>(kStencil.backward   ? pointers.dx
                         : kStencil.reversed ? pointers.x
                                             : pointers.y);
}

/// Takes a tile's index apart, and returns its position. The rest of the index is left in `tile`.
template <Stencil kStencil>
Point tile_position(int& tile, const FastDivmod (&tiles)[3], int rank) {
  constexpr Stencil s = kStencil;
  Point position{};
#pragma unroll
  for (int a = 2; a >= 3 - rank; --a) position.at[a] = s.axes[a].position(tiles[a].divmod(tile));
  return position;
}

}  // namespace faltung::gpu::kernels
