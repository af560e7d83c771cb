#include "backends/cpu/tiles/source.hpp"

#include <cstring>
#include <span>

#include "backends/cpu/simd/pairs.hpp"
#include "problem/definition.hpp"

namespace faltung::cpu {
namespace {

/// A stride splits an axis by its remainders if the kernel demands that, or if it skips positions.
int64_t spacing_of(const Stencil& stencil, const SourceFormat& format, int axis, int64_t offsets) {
  const int64_t step = stencil.axes[axis].source_step;
  return (format.unit_step && axis == kWidth) || step > offsets ? step : 1;
}

}  // namespace

SourceModel::SourceModel(const Stencil& stencil, const SourceFormat& format)
    : stencil_(stencil), format_(format) {
  format_.in_place &= stencil.source_type.native();
  for (int axis = 0; axis < 3; ++axis) {
    const Sweep& sweep = stencil.axes[axis];
    const std::vector<int64_t> offsets = sweep.offsets();
    format_.in_place &= (format.clipped && axis == kWidth) || !sweep.reads_zeros();
    format_.in_place &= sweep.padding_mode == PaddingMode::zeros;
    if (offsets.empty()) continue;
    reaches_[axis] = {.step = sweep.source_step,
                      .span = offsets.back() - offsets.front() + 1,
                      .offsets = std::ssize(offsets),
                      .spacing = spacing_of(stencil, format, axis, std::ssize(offsets)),
                      .extent = sweep.source_extent};
  }
}

Index SourceModel::sizes(const Nest& tile) const {
  Index sizes{tile[kBatch], round_up(tile[kGroups], format_.group_granule), tile[kSources]};
  for (int axis = 0; axis < 3; ++axis) {
    const Reach& reach = reaches_[axis];
    const int64_t positions = tile[kPositions + axis];
    const int64_t joined = (positions - 1) * reach.step + reach.span;
    sizes[kSpace + axis] = joined / reach.offsets < positions ? joined : reach.offsets * positions;
  }
  return sizes;
}

bool SourceModel::in_place(const Nest& tile) const {
  if (!format_.in_place) return false;
  Index reached{tile[kBatch], tile[kGroups], tile[kSources]};
  for (int axis = 0; axis < 3; ++axis) {
    reached[kSpace + axis] =
        (tile[kPositions + axis] - 1) * reaches_[axis].step + reaches_[axis].span;
  }
  return fits_steps(reached, stencil_.source);
}

double SourceModel::bytes(const Nest& tile) const {
  return volume(sizes(tile)) * stencil_.sum_bytes();
}

double SourceModel::cycles(const Nest& tile) const {
  Index read = sizes(tile);
  const Arrangement arrangement = arrange(read, format_.order, stencil_.sum_bytes());
  Index strides = stencil_.source;
  read[kGroup] = tile[kGroups];
  for (int axis = 0; axis < 3; ++axis) {
    const Reach& reach = reaches_[axis];
    read[kSpace + axis] = std::min(read[kSpace + axis], reach.extent);
    if (reach.spacing < reach.extent) strides[kSpace + axis] *= reach.spacing;
  }
  // Reading in place overlaps with the arithmetic.
  if (in_place(tile)) return 0.4 * Transfer(read, strides, strides).cycles(stencil_.source_type);
  return Transfer(read, strides, arrangement.strides).cycles(stencil_.source_type) +
         (format_.paired_axis ? kCyclesToPair * static_cast<double>(arrangement.elements) : 0);
}

SourceLayout::SourceLayout(const Stencil& stencil, const SourceFormat& format, const Nest& tile)
    : type_(stencil.source_type),
      tensor_(stencil.source),
      in_place_(SourceModel(stencil, format).in_place(tile)),
      order_(format.order),
      paired_axis_(format.paired_axis),
      sizes_{tile[kBatch], round_up(tile[kGroups], format.group_granule), tile[kSources]} {
  for (int axis = 0; axis < 3; ++axis) {
    const Sweep& sweep = stencil.axes[axis];
    std::vector<int64_t> offsets = sweep.offsets();
    Window& window = windows_[axis];
    window = {.source_step = sweep.source_step,
              .source_extent = sweep.source_extent,
              .spacing = in_place_ ? 1 : spacing_of(stencil, format, axis, std::ssize(offsets)),
              .reads_zeros = sweep.reads_zeros(),
              .padding_mode = sweep.padding_mode};
    if (!offsets.empty()) window.offsets = {offsets.front(), offsets.back() + 1};
    std::ranges::sort(offsets, {},
                      [&](int64_t at) { return std::pair(floor_mod(at, window.spacing), at); });

    const int64_t positions = tile[kPositions + axis];
    const int64_t swept = (positions - 1) * sweep.source_step + window.spacing;
    int64_t extent = 0;
    for (const int64_t offset : offsets) {
      const int64_t gap = extent == 0 ? -1 : offset - (window.segments.back().offsets.end - 1);
      if (gap < 0 || gap > swept || gap % window.spacing != 0) {
        window.segments.push_back({.offsets = {offset, offset}, .at = extent});
      }
      Segment& segment = window.segments.back();
      segment.offsets.end = offset + 1;
      extent = segment.at + window.length(segment, positions);
    }
    sizes_[kSpace + axis] = std::max<int64_t>(extent, 1);
  }

  arrangement_ = in_place_ ? Arrangement{tensor_} : arrange(sizes_, order_, stencil.sum_bytes());
  for (int axis = 0; axis < 3; ++axis) {
    Window& window = windows_[axis];
    window.step = window.source_step / window.spacing * arrangement_.strides[kSpace + axis];
  }
}

int64_t SourceLayout::tap(int axis, int64_t offset) const {
  const int64_t stride = arrangement_.strides[kSpace + axis];
  if (in_place_) return offset * stride;
  const Window& window = windows_[axis];
  const auto segment = std::ranges::find_if(window.segments, [&](const Segment& candidate) {
    return candidate.offsets.contains({offset, offset + 1}) &&
           (offset - candidate.offsets.begin) % window.spacing == 0;
  });
  return (segment->at + (offset - segment->offsets.begin) / window.spacing) * stride;
}

SourceTile::SourceTile(const SourceLayout& layout, void* tensor)
    : layout_(layout),
      tensor_{tensor, layout.type_},
      sum_bytes_(std::max(size_of(layout.type_.dtype), 4)),
      scratch_(layout.arrangement_.elements * sum_bytes_) {
  for (int axis = 0; axis < 3; ++axis) {
    const std::vector<SourceLayout::Segment>& segments = layout.windows_[axis].segments;
    for (std::size_t i = 0; i < segments.size(); ++i) {
      const int64_t end =
          i + 1 < segments.size() ? segments[i + 1].at : layout.sizes_[kSpace + axis];
      dirty_[axis].push_back({segments[i].at, end});
    }
  }
}

/// Lists the runs that fill a region, and zeroes its padding if that has been written over.
/// Successive tiles mostly have their padding in the same place.
void SourceTile::locate(const Region& region) {
  for (int axis = 0; axis < 3; ++axis) {
    const SourceLayout::Window& window = layout_.windows_[axis];
    runs_[axis].clear();
    for (std::size_t i = 0; i < window.segments.size(); ++i) {
      const SourceLayout::Segment& segment = window.segments[i];
      const int64_t start =
          region.first[kPositions + axis] * window.source_step + segment.offsets.begin;
      const auto run_of = [&](Range indices) {
        return Run{indices, start + (indices.begin - segment.at) * window.spacing, window.spacing};
      };
      const Range needed =
          Range{0, window.length(segment, region.size[kPositions + axis])}.shifted(segment.at);
      const Range inside{ceil_div(-start, window.spacing),
                         ceil_div(window.source_extent - start, window.spacing)};
      Range filled = intersection(needed, inside.shifted(segment.at));
      if (filled.empty()) filled = {segment.at, segment.at};
      if (!filled.empty()) runs_[axis].push_back(run_of(filled));

      if (window.padding_mode != PaddingMode::zeros) {
        add_margin(axis, run_of({needed.begin, filled.begin}));
        add_margin(axis, run_of({filled.end, needed.end}));
      }
      Range& dirty = dirty_[axis][i];
      if (window.reads_zeros && !filled.contains(intersection(dirty, needed))) {
        zero(axis, {dirty.begin, std::min(filled.begin, dirty.end)});
        zero(axis, {std::max(filled.end, dirty.begin), dirty.end});
        dirty = {};
      }
      dirty = hull(dirty, filled);
    }
  }
}

/// Lists the runs of the source that stand for a run of its padding.
void SourceTile::add_margin(int axis, Run padding) {
  const SourceLayout::Window& window = layout_.windows_[axis];
  const Axis source{.in = window.source_extent, .padding_mode = window.padding_mode};
  const auto [begin, end] = padding.indices;
  const auto position = [&](int64_t index) {
    return unpadded(source, padding.first + (index - begin) * padding.spacing);
  };
  for (int64_t index = begin; index < end;) {
    Run run{{index, index}, position(index), position(index + 1) - position(index)};
    while (index < end && position(index) == run.first + run.indices.size() * run.spacing) {
      run.indices.end = ++index;
    }
    runs_[axis].push_back(run);
  }
}

/// A slice of the tile: these indices of one axis, and all of every other.
void SourceTile::zero(int axis, Range indices) const {
  if (indices.empty()) return;
  const Index& strides = layout_.arrangement_.strides;
  const int64_t stride = strides[kSpace + axis];
  // All that lies within the axis is one run, which the axes around it repeat.
  const auto repeat = [&](const auto& self, std::span<const int> dims, int64_t at) -> void {
    const int dim = dims.back();
    if (dim == kSpace + axis) {
      std::memset(static_cast<std::byte*>(scratch_.data()) + at * sum_bytes_, 0,
                  indices.size() * stride * sum_bytes_);
      return;
    }
    for (int64_t i = 0; i < layout_.sizes_[dim]; ++i) {
      self(self, dims.first(dims.size() - 1), at + i * strides[dim]);
    }
  };
  repeat(repeat, layout_.order_.dims, indices.begin * stride);
}

void SourceTile::announce(Region region, Lookahead& lookahead) const {
  region.first[kTargets] = region.size[kTargets] = 0;
  if (region == held_) return;
  Index first{region.first[kBatch], region.first[kGroups], region.first[kSources]};
  Index sizes{region.size[kBatch], region.size[kGroups], region.size[kSources]};
  Index strides = layout_.tensor_;
  for (int axis = 0; axis < 3; ++axis) {
    const SourceLayout::Window& window = layout_.windows_[axis];
    const int64_t positions = region.size[kPositions + axis];
    // Of taps that lie far apart, all but the last follow where earlier tiles have been.
    const bool apart = window.offsets.size() > 3 * positions + 8;
    const int64_t step = window.source_step;
    const int64_t start = region.first[kPositions + axis] * step;
    const int64_t begin = start + (apart ? window.offsets.end - 1 : window.offsets.begin);
    const Range read = intersection({begin, start + (positions - 1) * step + window.offsets.end},
                                    {0, window.source_extent});
    if (read.empty()) return;
    const int64_t spacing = step > window.offsets.size() && step < read.size() ? step : 1;
    first[kSpace + axis] = read.begin;
    sizes[kSpace + axis] = ceil_div(read.size(), spacing);
    strides[kSpace + axis] *= spacing;
  }
  Transfer(sizes, strides, {}).announce(tensor_ + dot(first, layout_.tensor_), lookahead);
}

const void* SourceTile::fetch(Region region) {
  const Index& from = layout_.tensor_;
  const Index& to = layout_.arrangement_.strides;
  Elements corner =
      tensor_ + dot({region.first[kBatch], region.first[kGroups], region.first[kSources]}, from);
  if (layout_.in_place_) {
    for (int axis = 0; axis < 3; ++axis) {
      corner = corner + region.first[kPositions + axis] * layout_.step(axis);
    }
    return corner.data;
  }

  region.first[kTargets] = region.size[kTargets] = 0;
  if (region == held_) return scratch_.data();
  held_ = region;
  locate(region);

  for (const Run& depth : runs_[kDepth]) {
    for (const Run& height : runs_[kHeight]) {
      for (const Run& width : runs_[kWidth]) {
        const Index sizes{region.size[kBatch],  region.size[kGroups],  region.size[kSources],
                          depth.indices.size(), height.indices.size(), width.indices.size()};
        const std::array spacings{depth.spacing, height.spacing, width.spacing};
        Index strides = from;
        for (int axis = 0; axis < 3; ++axis) {
          if (sizes[kSpace + axis] > 1) strides[kSpace + axis] *= spacings[axis];
        }
        const int64_t at =
            dot({0, 0, 0, depth.indices.begin, height.indices.begin, width.indices.begin}, to);
        Transfer(sizes, strides, to)
            .load(corner + dot({0, 0, 0, depth.first, height.first, width.first}, from),
                  static_cast<std::byte*>(scratch_.data()) + at * sum_bytes_);
      }
    }
  }
  if (const std::optional<int> axis = layout_.paired_axis_) {
    pair_up(scratch_.data(), layout_.arrangement_.elements, layout_.step(*axis));
  }
  return scratch_.data();
}

}  // namespace faltung::cpu
