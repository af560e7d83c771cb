// The part of a source that one tile reads: copied to scratch with its halo, converted and padded,
// or left in the tensor where that needs none of it.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/threads.hpp"
#include "backends/cpu/tiles/arrangement.hpp"
#include "backends/cpu/tiles/transfer.hpp"

namespace faltung::cpu {

/// What a kernel needs of a source tile.
struct SourceFormat {
  Order order = kPlanar;
  bool unit_step = false;     ///< Adjacent positions along the width must be adjacent in the tile.
  int64_t group_granule = 1;  ///< Room is left for a multiple of this many groups.
  bool in_place = false;      ///< The kernel could read the tensor as it is.
  bool clipped = false;       ///< It reads none of the padding along the width.
  std::optional<int> paired_axis;  ///< Each element is paired with the next position along it.
};

/// A quick account of source tiles of any size, for cost models.
class SourceModel {
 public:
  SourceModel(const Stencil& stencil, const SourceFormat& format);

  [[nodiscard]] bool in_place(const Nest& tile) const;
  [[nodiscard]] double bytes(const Nest& tile) const;
  [[nodiscard]] double cycles(const Nest& tile) const;

 private:
  struct Reach {
    int64_t step = 1;
    int64_t span = 1;
    int64_t offsets = 1;
    int64_t spacing = 1;
    int64_t extent = 1;
  };

  [[nodiscard]] Index sizes(const Nest& tile) const;

  const Stencil& stencil_;
  SourceFormat format_;
  std::array<Reach, 3> reaches_;
};

/// Where a tile's positions and taps lie.
class SourceLayout {
 public:
  SourceLayout(const Stencil& stencil, const SourceFormat& format, const Nest& tile);

  [[nodiscard]] int64_t stride(Dim dim) const { return arrangement_.strides[dim]; }
  /// From one position to the next.
  [[nodiscard]] int64_t step(int axis) const { return windows_[axis].step; }
  /// Where the tile's first position finds the tap with this offset.
  [[nodiscard]] int64_t tap(int axis, int64_t offset) const;
  [[nodiscard]] int64_t tap(const std::array<Tap, 3>& taps) const {
    return tap(kDepth, taps[kDepth].offset) + tap(kHeight, taps[kHeight].offset) +
           tap(kWidth, taps[kWidth].offset);
  }
  [[nodiscard]] int64_t position(int64_t n, int64_t d, int64_t h, int64_t w) const {
    return n * stride(kOuter) + d * step(kDepth) + h * step(kHeight) + w * step(kWidth);
  }

 private:
  friend class SourceTile;

  /// Evenly spaced positions of the source, which lie side by side in the tile. Taps that are far
  /// apart, or on different remainders of a stride, get segments of their own.
  struct Segment {
    Range offsets;
    int64_t at = 0;
  };

  struct Window {
    int64_t source_step = 1;
    int64_t source_extent = 1;
    int64_t spacing = 1;  ///< Between a segment's positions in the source.
    int64_t step = 1;
    bool reads_zeros = false;
    PaddingMode padding_mode = PaddingMode::zeros;
    std::vector<Segment> segments;
    Range offsets;  ///< Of all segments.

    [[nodiscard]] int64_t length(const Segment& segment, int64_t positions) const {
      return ceil_div(segment.offsets.size(), spacing) + (positions - 1) * (source_step / spacing);
    }
  };

  ElementType type_;
  Index tensor_;
  bool in_place_;
  Order order_;
  std::optional<int> paired_axis_;
  Index sizes_;
  std::array<Window, 3> windows_;
  Arrangement arrangement_;
};

/// One thread's source tile.
class SourceTile {
 public:
  SourceTile(const SourceLayout& layout, void* tensor);

  template <class T>
  const T* load(const Region& region) {
    return static_cast<const T*>(fetch(region));
  }
  /// Lists what a later `load` will read.
  void announce(Region region, Lookahead& lookahead) const;

 private:
  /// Adjacent indices of one axis of the tile, which take evenly spaced positions of the source.
  struct Run {
    Range indices;
    int64_t first = 0;
    int64_t spacing = 1;
  };

  const void* fetch(Region region);
  void locate(const Region& region);
  void add_margin(int axis, Run padding);
  void zero(int axis, Range indices) const;

  const SourceLayout& layout_;
  Elements tensor_;
  int sum_bytes_;
  ScratchBytes scratch_;
  std::array<std::vector<Run>, 3> runs_;  ///< Of the region that is held.
  /// For each segment, the indices that may hold something other than zero.
  std::array<std::vector<Range>, 3> dirty_;
  std::optional<Region> held_;
};

}  // namespace faltung::cpu
