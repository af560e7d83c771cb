// How the depthwise kernels walk a tile, so that neighbouring positions share their loads.
//
// With stride s and dilation d, positions that are d/gcd(s, d) apart read the same elements through
// taps that are s/gcd(s, d) apart. Such positions form a chain, and such taps a run.
//
// Where lanes hold adjacent channels, chains go along the width. In a planar tile lanes hold
// adjacent positions of a row, and chains go down the height.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/simd/processor.hpp"
#include "backends/cpu/tiles/source.hpp"

namespace faltung::cpu {

/// Whether a problem has groups that can share vectors, as in diagonals.hpp.
inline bool has_narrow_groups(const Problem& problem) {
  return problem.groups > 1 && problem.in_channels == problem.out_channels &&
         problem.dtype != DType::f64 &&
         current_processor().lanes(problem.dtype) % problem.in_channels == 0;
}

/// Why the depthwise kernels cannot take a problem, or null.
inline const char* depthwise_refusal(const Problem& problem) {
  constexpr int64_t kLargestFilter = 4096;
  if ((problem.in_channels != 1 || problem.out_channels != 1) && !has_narrow_groups(problem))
    return "takes one channel in each group, or square groups that divide a vector";
  const bool is_too_large = taps(problem) > kLargestFilter / problem.in_channels;
  return is_too_large ? "a filter has over 4096 weights" : nullptr;
}

/// The channels in a group, on either side.
inline int group_width(const Stencil& stencil) {
  return static_cast<int>(stencil.extents[kSources]);
}

inline int groups_in_vector(const Stencil& stencil, int lanes) {
  return lanes / group_width(stencil);
}

/// Whether lanes can hold the channels of an activation with these strides where it lies.
inline bool fills_vectors(const Stencil& stencil, const Index& strides, int lanes) {
  return stencil.native() && strides[kGroup] == group_width(stencil) &&
         stencil.extents[kGroups] >= groups_in_vector(stencil, lanes);
}

/// What a tile's sizes are multiples of, where lanes hold channels. In place, a last vector that
/// they do not fill steps back, and must find the channels that it repeats in the same tile.
inline Nest channel_granules(const Stencil& stencil, int lanes, bool in_place) {
  const int64_t groups = stencil.extents[kGroups];
  const int64_t least = groups_in_vector(stencil, lanes);
  const int64_t width = group_width(stencil);
  return {1, in_place && groups % least != 0 ? groups : least, width, width, 1, 1, 1};
}

/// Whether so few positions meet padding that stepping around it may cost less than a padded copy.
inline bool has_narrow_borders(const Sweep& width) {
  constexpr int64_t kWidestFilter = 7;
  return width.reads_zeros() && width.kernel <= kWidestFilter &&
         width.positions() >= 2 * width.kernel;
}

/// Whether planar tiles are worth offering. They hold whole rows, of at least one vector.
inline bool suits_planar(const Stencil& stencil, int lanes) {
  constexpr int64_t kWidestRow = 4096;
  constexpr int64_t kMinRows = 4;
  const int64_t width = stencil.extents[kPositions + kWidth];
  return group_width(stencil) == 1 && width >= lanes && width <= kWidestRow &&
         stencil.extents[kPositions + kHeight] >= kMinRows &&
         (order_like(stencil.source) == kPlanar || stencil.extents[kGroups] < lanes);
}

/// The two axes of a slice, by their part in the walk.
struct Walk {
  explicit Walk(bool planar)
      : along(planar ? kHeight : kWidth), across(planar ? kWidth : kHeight) {}

  /// A tap of the filter, from one in depth, one across the chains and one along them.
  [[nodiscard]] std::array<Tap, 3> taps(Tap depth, Tap beside, Tap ahead) const {
    if (along == kWidth) return {depth, beside, ahead};
    return {depth, ahead, beside};
  }

  int along;
  int across;
};

/// Positions from one link of a chain to the next.
inline int64_t link_of(const Sweep& sweep) {
  return sweep.tap_spacing / std::gcd(sweep.source_step, sweep.tap_spacing);
}

/// Cuts the taps of a band into runs that lie one link apart in the source tile. They are of nearly
/// equal length, and as long as they may be.
inline std::vector<std::vector<Tap>> runs_of(const Band& band, const Stencil& stencil, int axis,
                                             const SourceLayout& source, int64_t link,
                                             int64_t longest) {
  std::vector<std::vector<Tap>> whole;
  for (const Tap& tap : band.taps) {
    const auto continued = std::ranges::find_if(whole, [&](const std::vector<Tap>& run) {
      const int64_t gap = tap.offset - run.back().offset;
      const int64_t distance = source.tap(axis, tap.offset) - source.tap(axis, run.back().offset);
      return gap % link == 0 && gap / link == stencil.axes[axis].source_step &&
             distance == link * source.step(axis);
    });
    (continued == whole.end() ? whole.emplace_back() : *continued).push_back(tap);
  }

  std::vector<std::vector<Tap>> runs;
  for (std::span<const Tap> left : whole) {
    while (!left.empty()) {
      const int64_t length = ceil_div(std::ssize(left), ceil_div(std::ssize(left), longest));
      runs.emplace_back(left.begin(), left.begin() + length);
      left = left.subspan(length);
    }
  }
  std::ranges::sort(runs, {}, [](const std::vector<Tap>& run) { return run.front().offset; });
  return runs;
}

/// A bit for each vector outside `inside`, in a stream of `length` that starts at position `first`.
inline std::uint32_t padding_of(Range inside, int64_t first, int64_t link, int64_t length) {
  std::uint32_t bits = 0;
  for (int64_t i = 0, at = first; i < length; ++i, at += link) {
    if (at < inside.begin || at >= inside.end) bits |= 1U << i;
  }
  return bits;
}

/// The positions at which any of these taps meets the source.
inline Range reach_of(std::span<const Tap> taps, const Sweep& sweep) {
  return {sweep.inside(taps.back().offset).begin, sweep.inside(taps.front().offset).end};
}

}  // namespace faltung::cpu
