// Which tiles of a forward or data pass a block has, and where they and their k-tiles lie.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

/// One phase of one job.
struct TargetTile {
  Origin origin;  ///< In the target.
  int start[3];   ///< Where the window of its first cell starts in the source.
  int parts[3];
  int first_tap;
};

/// A block keeps its rows. Blocks with neighbouring indices read the same boxes at about the same
/// time: for other rows, or for other phases of the job.
template <class T, WgmmaConfig kConfig>
class BlockTiles {
 public:
  BlockTiles(const Pointers& pointers, const WgmmaArguments& arguments)
      : pointers(pointers), arguments(arguments), split_(blockIdx.x) {
    int row_block = arguments.row_blocks.divmod(split_);
    if constexpr (kConfig.grouped) {
      bundle_ = row_block;
      row_block = arguments.bundle.row_blocks.divmod(bundle_);
    }
    first_channel = target_start() + row_block * kConfig.pipeline.rows();
    slice_ = split_;
    first_tile_ = arguments.splits.divmod(slice_);
  }

  const Pointers& pointers;
  const WgmmaArguments& arguments;
  int first_channel;

  /// The channels at which the block's bundle starts and ends, in the target and in the source.
  int target_start() const { return bundle_ * arguments.bundle.target_channels; }
  int source_start() const { return bundle_ * arguments.bundle.source_channels; }
  int target_end() const {
    if constexpr (!kConfig.grouped) return arguments.target_channels;
    return min(target_start() + arguments.bundle.target_channels, arguments.target_channels);
  }
  int source_end() const {
    if constexpr (!kConfig.grouped) return arguments.source_channels;
    return min(source_start() + arguments.bundle.source_channels, arguments.source_channels);
  }

  /// A sample, if each has sums of its own. The block then has jobs in no other.
  int slice() const { return slice_; }
  /// Counts the consumers of all splits that have jobs of their own.
  int team_of(int consumer) const { return split_ * kConfig.teams() + consumer % kConfig.teams(); }
  int batch() const { return static_cast<int>(arguments.problem.batch); }
  T* target() const { return static_cast<T*>(kConfig.reversed ? pointers.x : pointers.y); }
  Epilogue<T> epilogue() const {
    return {pointers, arguments.problem.epilogue, kConfig.accumulate};
  }

  int k_tiles(const TargetTile& tile) const {
    return tile.parts[0] * tile.parts[1] * tile.parts[2] * arguments.channel_blocks.value;
  }

  /// Moves a tile's origin to the cell with this index. False if the target has no such cell.
  bool move_to_cell(Origin& origin, unsigned index) const {
    constexpr Extents cells = kConfig.windows.cells;
    const Coord cell = cells.coord(index);
    origin.sample += cell.sample;
    bool inside = index < cells.count() && origin.sample < batch();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      origin.at[a] += cell.at[a] * (kConfig.reversed ? arguments.axes[a].period.value : 1);
      inside &= origin.at[a] < arguments.target.extent[a];
    }
    return inside;
  }
  bool has_cell(Origin origin, unsigned index) const { return move_to_cell(origin, index); }

  template <class Visit>
  void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (int tile = first_tile_; tile < arguments.tiles; tile += arguments.splits.value)
      visit(tile_at(slice_ * arguments.tiles + tile));
  }

  /// Calls `visit(origin in the source, first tap, block of channels)`.
  template <class Visit>
  void for_each_k_tile(const TargetTile& tile, const Visit& visit) const {
    constexpr Windows w = kConfig.windows;
    int part[3] = {};
    int block = 0;
#pragma unroll 1
    for (int left = k_tiles(tile); left > 0; --left) {
      Origin origin{tile.origin.sample, block * static_cast<int>(w.source.line_bytes / sizeof(T))};
      origin.channel += source_start();
      int tap = tile.first_tap;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        origin.at[a] = tile.start[a] + part[a] * w.part.axes[a] * w.dilation[a];
        tap += part[a] * w.part.axes[a] * arguments.axes[a].tap_step;
      }
      visit(origin, tap, block);

      if (++block < arguments.channel_blocks.value) continue;
      block = 0;
      if (++part[2] < tile.parts[2]) continue;
      part[2] = 0;
      if (++part[1] < tile.parts[1]) continue;
      part[1] = 0;
      ++part[0];
    }
  }

  /// From a part's first tap to its i-th.
  int tap_offset(int i) const {
    constexpr Extents part = kConfig.windows.part;
    const Coord at = part.coord(i);
    int offset = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) offset += static_cast<int>(at.at[a]) * arguments.axes[a].tap_step;
    return offset;
  }

 private:
  TargetTile tile_at(int job) const {
    constexpr Extents cells = kConfig.windows.cells;
    int phase = kConfig.reversed ? arguments.phases.divmod(job) : 0;
    TargetTile tile{};
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const WindowAxis& axis = arguments.axes[a];
      const int cell = axis.boxes.divmod(job) * cells.axes[a];
      const int own = kConfig.reversed ? axis.period.divmod(phase) : 0;
      tile.origin.at[a] = kConfig.reversed ? cell * axis.period.value + own : cell;
      tile.start[a] = cell * axis.step + axis.phases[own].start;
      tile.parts[a] = axis.phases[own].parts;
      tile.first_tap += axis.phases[own].first_tap;
    }
    tile.origin.sample = job * cells.samples;
    tile.origin.channel = first_channel;
    return tile;
  }

  int split_;
  int bundle_ = 0;
  int slice_;
  int first_tile_;
};

}  // namespace faltung::gpu::kernels
