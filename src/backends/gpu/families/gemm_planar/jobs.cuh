// Which jobs of a forward or data pass a block has, and where their tiles and their rows lie.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

struct PlanarJob {
  int first_tile;
  int first_row;  ///< In the tall image.
  int rows;
  bool is_first;  ///< Of the block's.
};

/// One part of the window, by one block of the source's channels.
struct PlanarKTile {
  int index;  ///< Among the packed weights.
  int part[3];
  int channel;
};

/// A block keeps its columns. Blocks with neighbouring indices read the same rows at about the same
/// time.
template <class T, PlanarConfig kConfig>
class PlanarJobs {
 public:
  PlanarJobs(const Pointers& pointers, const PlanarArguments& arguments)
      : pointers(pointers), arguments(arguments), split_(blockIdx.x) {
    column_block_ = arguments.column_blocks.divmod(split_);
    group_ = arguments.groups.divmod(split_);
  }

  const Pointers& pointers;
  const PlanarArguments& arguments;

  int first_channel() const {
    return group_ * arguments.target_channels + column_block_ * kConfig.columns;
  }
  /// The channels at which the block's group ends.
  int target_end() const { return (group_ + 1) * arguments.target_channels; }
  int source_end() const { return (group_ + 1) * arguments.source_channels; }

  Epilogue<T> epilogue() const {
    return {pointers, arguments.problem.epilogue, kConfig.accumulate};
  }

  const char* packed_weights(int k_tile) const {
    constexpr Long kBytes = kConfig.weight_bytes();
    const PartAxis* const axes = arguments.axes;
    const int k_tiles = axes[0].parts * axes[1].parts * axes[2].parts * arguments.channel_blocks;
    const int block = group_ * arguments.column_blocks.value + column_block_;
    return static_cast<const char*>(pointers.workspace) + kPackingBlocks +
           (block * k_tiles + k_tile) * kBytes;
  }

  template <class Visit>
  void for_each_job(const Visit& visit) const {
    constexpr int kReach = kConfig.height.reach();
#pragma unroll 1
    for (int tile = split_ * kTiles; tile < arguments.tiles; tile += arguments.splits * kTiles) {
      const int first_row = row_of(tile);
      const int last_row = row_of(min(tile + kTiles, arguments.tiles) - 1);
      visit(PlanarJob{tile, first_row, last_row + kReach - first_row, tile == split_ * kTiles});
    }
  }

  /// Leaves out the parts that meet only zeros. The first job has them all, since it also brings
  /// the weights that stay in shared memory.
  template <class Visit>
  void for_each_k_tile(const PlanarJob& job, const Visit& visit) const {
    const PartAxis* const axes = arguments.axes;
    const int row_k_tiles = axes[2].parts * arguments.channel_blocks;
    PlanarKTile k{};
#pragma unroll 1
    for (k.part[0] = 0; k.part[0] < axes[0].parts; ++k.part[0]) {
#pragma unroll 1
      for (k.part[1] = 0; k.part[1] < axes[1].parts; ++k.part[1]) {
        if (axes[0].parts * axes[1].parts > 1 && !job.is_first && meets_only_zeros(job, k)) {
          k.index += row_k_tiles;
          continue;
        }
        k.part[2] = k.channel = 0;
#pragma unroll 1
        for (const int end = k.index + row_k_tiles; k.index < end; ++k.index) {
          visit(k);
          k.channel += kConfig.source.channels;
          if (k.channel >= arguments.source_channels) k.channel = 0, ++k.part[2];
        }
      }
    }
  }

  /// Where a row of the tall image starts in the source.
  Origin source_origin(int row, const PlanarKTile& k) const {
    constexpr int kStripStep = kConfig.strip_tiles * kConfig.width.advance();
    const auto start = [&](int a) {
      return arguments.axes[a].first + k.part[a] * arguments.axes[a].step;
    };
    Origin origin{.sample = row, .channel = group_ * arguments.source_channels + k.channel};
    origin.at[1] = arguments.panel_rows.divmod(origin.sample) * arguments.row_gap + start(1);
    origin.at[2] = arguments.strips.divmod(origin.sample) * kStripStep + start(2);
    origin.at[0] = arguments.depth.divmod(origin.sample) * arguments.depth_step + start(0);
    // A slice that lies between two of a strided source's is zero too.
    if (kConfig.reversed && origin.at[0] > 0 && arguments.depth_period.divmod(origin.at[0]) != 0)
      origin.at[0] = -1;
    return origin;
  }

  /// The first cell of a tile. Its sample may lie past the last.
  Origin target_origin(unsigned tile) const {
    Origin origin{.sample = static_cast<int>(tile / kConfig.strip_tiles),
                  .channel = first_channel()};
    origin.at[1] = arguments.tile_rows.divmod(origin.sample) * kConfig.height.cells;
    const int strip = arguments.strips.divmod(origin.sample);
    origin.at[2] = (strip * kConfig.strip_tiles + tile % kConfig.strip_tiles) * kConfig.width.cells;
    origin.at[0] = arguments.depth.divmod(origin.sample);
    return origin;
  }

  /// The bytes from a job's first row to a tile's window. Tiles past the last take that one's.
  int window_start(const PlanarJob& job, int tile) const {
    constexpr int kTileBytes = kConfig.width.advance() * sizeof(T);
    const unsigned existing = min(tile, arguments.tiles - 1);
    return (row_of(existing) - job.first_row) * kConfig.source.row_pitch +
           existing % kConfig.strip_tiles * kTileBytes;
  }

 private:
  static constexpr int kTiles = kConfig.job_tiles();

  /// The row of the tall image at which a tile's window starts.
  int row_of(unsigned tile) const {
    constexpr int kAdvance = kConfig.height.advance();
    auto panel = static_cast<int>(tile / kConfig.strip_tiles);
    const int tile_row = arguments.tile_rows.divmod(panel);
    return panel * arguments.panel_rows.value + tile_row * kAdvance;
  }

  bool meets_only_zeros(const PlanarJob& job, const PlanarKTile& k) const {
    const int last_row = job.first_row + job.rows - 1;
    if (arguments.panel_rows.divide(job.first_row) != arguments.panel_rows.divide(last_row))
      return false;
    const Origin first = source_origin(job.first_row, k);
    const int* const extent = arguments.source.extent;
    return !within(first.at[0], extent[0]) || first.at[1] >= extent[1] ||
           first.at[1] + (job.rows - 1) * arguments.row_gap < 0;
  }

  int split_;
  int column_block_;
  int group_;
};

}  // namespace faltung::gpu::kernels
