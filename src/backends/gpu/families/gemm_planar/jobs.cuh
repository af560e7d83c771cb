// Which jobs of a forward or data pass a block has, and where their tiles and their rows lie.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/gemm_planar/row_loader.cuh"

namespace faltung::gpu::kernels {

/// A tile's place among the panels.
struct PanelTile {
  int panel, row, column;
};

struct PlanarJob {
  int first_tile;
  PanelTile first, last;
  bool is_first;  ///< Of the block's.
};

/// A part of the window. It has a k-tile for each block of the source's channels.
struct PlanarPart {
  int start[3];      ///< Of the first tile's window in a plane.
  int first_k_tile;  ///< Among the packed weights.
};

/// What a thread meets at one part.
struct PlanarWindow {
  int start;        ///< In bytes into the source's tile.
  int row, column;  ///< In the source. With no slice there, all rows lie outside.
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
  /// The channel at which the block's group ends.
  int target_end() const { return (group_ + 1) * arguments.target_channels; }

  RowTile source() const {
    constexpr RowTile tile = kSource;
    return tile.with(arguments.pitches);
  }
  Epilogue<T> epilogue() const {
    return {pointers, arguments.problem.epilogue, kConfig.accumulate};
  }

  const char* packed_weights(int k_tile) const {
    constexpr Long kBytes = kConfig.weight_bytes();
    const int block = group_ * arguments.column_blocks.value + column_block_;
    return static_cast<const char*>(pointers.workspace) + kPackingBlocks +
           (block * arguments.parts * arguments.channel_blocks + k_tile) * kBytes;
  }

  bool has_several_jobs() const { return (split_ + arguments.splits) * kTiles < arguments.tiles; }

  template <class Visit>
  void for_each_job(const Visit& visit) const {
#pragma unroll 1
    for (int tile = split_ * kTiles; tile < arguments.tiles; tile += arguments.splits * kTiles)
      visit(PlanarJob{tile, place_of(tile), place_of(tile + kTiles - 1), tile == split_ * kTiles});
  }

  /// Leaves out the parts that meet only zeros. The first job has them all, since it also brings
  /// the weights that stay in shared memory.
  template <class Visit>
  void for_each_part(const PlanarJob& job, const Visit& visit) const {
#pragma unroll 1
    for (int index = 0; index < arguments.parts; ++index) {
      PlanarPart part{.first_k_tile = index * arguments.channel_blocks};
      int rest = index;
#pragma unroll
      for (int a = 2; a >= 0; --a) {
        const PartAxis& axis = arguments.axes[a];
        part.start[a] = axis.first + axis.parts.divmod(rest) * axis.step;
      }
      if (!kConfig.skips_parts || job.is_first || !meets_only_zeros(job, part)) visit(part);
    }
  }

  /// Tiles past the last take that one's place.
  PanelTile place_of(int tile) const {
    PanelTile place{.panel = min(tile, arguments.tiles - 1)};
    place.column = arguments.strip_tiles.divmod(place.panel);
    place.row = arguments.tile_rows.divmod(place.panel);
    return place;
  }

  /// The first cell of a tile.
  Origin target_origin(const PanelTile& place) const {
    Origin origin{.sample = place.panel, .channel = first_channel()};
    const int strip = arguments.strips.divmod(origin.sample);
    origin.at[2] = (strip * arguments.strip_tiles.value + place.column) * kConfig.width.cells;
    origin.at[1] = place.row * kConfig.height.cells;
    origin.at[0] = arguments.depth.divmod(origin.sample);
    return origin;
  }

  PlanarWindow window_of(const PlanarJob& job, const PlanarPart& part,
                         const PanelTile& place) const {
    if constexpr (kSource.route == RowRoute::rows) {
      return {(row_of(place) - row_of(job.first)) * kSource.pitches.row +
              place.column * kColumnStep * static_cast<int>(sizeof(T))};
    } else {
      const TensorRef& ref = arguments.source;
      const Origin origin = source_origin(place, part);
      return {offset_of(job, part, place) - (offset_of(job, part, job.first) & -kChunkBytes) +
                  skew_of_plane<T>(ref, origin),
              within(origin.at[0], ref.extent[0]) ? origin.at[1] : ref.extent[1], origin.at[2]};
    }
  }

  /// What this thread of the producer brings.
  auto order_for(const PlanarJob& job, const PlanarPart& part) const {
    const unsigned index = order_index();
    if constexpr (kSource.route == RowRoute::rows) {
      constexpr int kReach = kConfig.height.reach();
      int panel = row_of(job.first) + index;
      const bool exists = panel < row_of(job.last) + kReach;
      const int row = arguments.panel_rows.divmod(panel);
      Origin origin = source_origin({panel}, part);
      origin.at[1] += row * kConfig.row_gap;
      return RowOrder<kSource>(arguments.source_map, origin, index, exists);
    } else {
      const int panel = job.first.panel + index / kSource.channels;
      const int shift = (min(panel, job.last.panel) - job.first.panel) * arguments.panel_bytes;
      return RunOrder<T>(
          arguments.pitches, kConfig.reversed ? pointers.y : pointers.x, arguments.source,
          source_origin({panel}, part), offset_of(job, part, job.first) - shift,
          offset_of(job, part, job.last) + arguments.window_bytes - shift, index % kSource.channels,
          panel <= job.last.panel ? arguments.source_channels : 0);
    }
  }

 private:
  static constexpr RowTile kSource = kConfig.source;
  static constexpr int kTiles = kConfig.job_tiles();
  static constexpr int kRowStep = kConfig.height.advance();
  static constexpr int kColumnStep = kConfig.width.advance();

  /// Where a tile's window starts in the source.
  Origin source_origin(const PanelTile& place, const PlanarPart& part) const {
    Origin origin{.sample = place.panel, .channel = group_ * arguments.source_channels};
    const int strip = arguments.strips.divmod(origin.sample);
    origin.at[2] =
        (strip * arguments.strip_tiles.value + place.column) * kColumnStep + part.start[2];
    origin.at[1] = place.row * kRowStep * kConfig.row_gap + part.start[1];
    origin.at[0] = arguments.depth.divmod(origin.sample) * arguments.depth_step + part.start[0];
    // A slice that lies between two of a strided source's is zero too.
    if (kConfig.reversed && origin.at[0] > 0 && arguments.depth_period.divmod(origin.at[0]) != 0)
      origin.at[0] = -1;
    return origin;
  }

  /// By rows, the one of the tall image at which a tile's window starts.
  int row_of(const PanelTile& place) const {
    return place.panel * arguments.panel_rows.value + place.row * kRowStep;
  }
  /// By runs, the bytes from the start of the job's first plane to there.
  int offset_of(const PlanarJob& job, const PlanarPart& part, const PanelTile& place) const {
    return (place.panel - job.first.panel) * arguments.panel_bytes +
           offset_in_plane<T>(arguments.source, source_origin(place, part));
  }

  bool meets_only_zeros(const PlanarJob& job, const PlanarPart& part) const {
    constexpr int kReach = (kConfig.height.reach() - 1) * kConfig.row_gap;
    if (job.first.panel != job.last.panel) return false;
    const Origin first = source_origin(job.first, part);
    const int* const extent = arguments.source.extent;
    return !within(first.at[0], extent[0]) || first.at[1] >= extent[1] ||
           source_origin(job.last, part).at[1] + kReach < 0;
  }

  int split_;
  int column_block_;
  int group_;
};

}  // namespace faltung::gpu::kernels
