// How the depthwise kernels walk the width, so that neighbouring positions share their loads.
//
// With stride s and dilation d, positions that are d/gcd(s, d) apart read the same elements through
// taps that are s/gcd(s, d) apart. Such positions form a chain, and such taps a run.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/tiles/source.hpp"

namespace faltung::cpu {

/// Why the depthwise kernels cannot take a problem, or null.
inline const char* depthwise_refusal(const Problem& problem) {
  constexpr int64_t kMostTaps = 4096;
  if (problem.in_channels != 1 || problem.out_channels != 1)
    return "takes one channel in each group";
  return taps(problem) > kMostTaps ? "the filter has over 4096 taps" : nullptr;
}

/// Whether the kernels can work on an activation with these strides where it lies.
inline bool has_whole_vectors(const Stencil& stencil, const Index& strides, int lanes) {
  return stencil.native() && strides[kGroup] == 1 && stencil.extents[kGroups] % lanes == 0;
}

/// Whether so few positions meet padding that bands of their own may cost less than a padded copy.
inline bool has_narrow_borders(const Sweep& width) {
  constexpr int64_t kMostTaps = 7;
  return width.reads_padding() && width.kernel <= kMostTaps &&
         width.positions() >= 2 * width.kernel;
}

/// Positions from one link of a chain to the next.
inline int64_t link_of(const Sweep& width) {
  return width.tap_spacing / std::gcd(width.source_step, width.tap_spacing);
}

/// Cuts a band's taps into the longest runs that lie one link apart in the source tile.
inline std::vector<std::vector<Tap>> runs_of(const Band& band, const Sweep& width,
                                             const SourceLayout& source, int64_t link) {
  std::vector<std::vector<Tap>> runs;
  for (const Tap& tap : band.taps) {
    const auto continued = std::ranges::find_if(runs, [&](const std::vector<Tap>& run) {
      const int64_t gap = tap.offset - run.back().offset;
      const int64_t distance =
          source.tap(kWidth, tap.offset) - source.tap(kWidth, run.back().offset);
      return gap % link == 0 && gap / link == width.source_step &&
             distance == link * source.step(kWidth);
    });
    (continued == runs.end() ? runs.emplace_back() : *continued).push_back(tap);
  }
  return runs;
}

/// The positions at which any of these taps meets the source.
inline Range reach_of(std::span<const Tap> taps, const Sweep& sweep) {
  return {sweep.inside(taps.back().offset).begin, sweep.inside(taps.front().offset).end};
}

}  // namespace faltung::cpu
