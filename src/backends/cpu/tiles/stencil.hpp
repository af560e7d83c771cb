// The forward and data passes are one computation, which gathers from a source into a target:
//
//   target[n, g, k, j*target_step + phase] = sum over c and the taps of that phase of
//       weights[k, g, c, tap.index] * source[n, g, c, j*source_step + tap.offset]
//
// The forward pass has one phase. The data pass has one for each remainder of the stride, each with
// a share of the taps, so it multiplies no inserted zeros. The weight pass uses the forward
// stencil.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "problem/shape.hpp"

namespace faltung::cpu {

/// The seven loops that are cut into tiles. A position is a `j` of the formula.
enum Loop : std::uint8_t { kBatch, kGroups, kTargets, kSources, kPositions };
using Nest = std::array<int64_t, kPositions + 3>;

/// The six axes of an operand. In the weights, kOuter is k and kChannel is c.
enum Dim : std::uint8_t { kOuter, kGroup, kChannel, kSpace };
using Index = std::array<int64_t, kSpace + 3>;

/// A tile of the loops.
struct Region {
  Nest first{};
  Nest size{};

  bool operator==(const Region&) const = default;
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(Range other) const {
    return other.empty() || (begin <= other.begin && other.end <= end);
  }
  [[nodiscard]] Range shifted(int64_t by) const { return {begin + by, end + by}; }
  bool operator==(const Range&) const = default;
};

inline Range intersection(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

inline Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

/// The part of a range of positions that a region holds, counted from the region's first.
inline Range within(const Region& region, int axis, Range positions) {
  return intersection(positions.shifted(-region.first[kPositions + axis]),
                      {0, region.size[kPositions + axis]});
}

struct Tap {
  int64_t index = 0;
  int64_t offset = 0;
};

/// Positions of one axis that have the same taps.
struct Band {
  /// Several where they read the same source positions: each then takes the next filter index.
  Range phases;
  Range positions;
  std::vector<Tap> taps;  ///< By rising offset. Those that meet only padding are left out.
};

/// One axis of a stencil.
struct Sweep {
  int64_t source_extent = 1;
  int64_t target_extent = 1;
  int64_t source_step = 1;
  int64_t target_step = 1;
  int64_t kernel = 1;
  int64_t tap_spacing = 1;  ///< Between the offsets of a band's taps.
  /// What lies beyond the source's ends. Unless that is zeros, every tap counts as meeting the
  /// source.
  PaddingMode padding_mode = PaddingMode::zeros;
  std::vector<Band> bands;  ///< Every element of the target is in exactly one.

  [[nodiscard]] int64_t positions() const { return ceil_div(target_extent, target_step); }
  [[nodiscard]] int64_t phases() const { return std::min(target_step, target_extent); }
  /// The positions at which this offset meets the source and not its padding.
  [[nodiscard]] Range inside(int64_t offset) const {
    if (padding_mode != PaddingMode::zeros) return {0, positions()};
    return {ceil_div(-offset, source_step), ceil_div(source_extent - offset, source_step)};
  }
  [[nodiscard]] bool reads_zeros() const;
  /// The distinct offsets of all taps, rising.
  [[nodiscard]] std::vector<int64_t> offsets() const;
  /// Taps for each position, summed over the phases and averaged over the positions.
  [[nodiscard]] double mean_taps() const;

  /// Gives each phase bands of its own.
  void separate_phases();
  /// Splits the bands, at multiples of `granule`, until each has only taps that meet the source
  /// there. With a granule of one, no tap then meets padding.
  void trim(int64_t granule = 1);
  /// Trims if that saves more multiplies than the smaller bands would waste. A tap at one position
  /// costs `multiplies`. Cuts fall on multiples of `granule`.
  void trim_if_mostly_padding(double multiplies, int64_t granule = 1);
};

/// What in a tensor makes one element of a tile.
struct ElementType {
  DType dtype = DType::f32;
  /// If set, it is a pair of bf16, the second of which lies this many further on.
  std::optional<int64_t> partner;

  /// Whether the tensor holds what a tile would, so that kernels can read it in place.
  [[nodiscard]] bool native() const { return size_of(dtype) >= 4; }
};

struct Stencil {
  DType dtype = DType::f32;
  Nest extents{};
  std::array<Sweep, 3> axes;
  Index source{};  ///< Strides, as are the next three.
  Index target{};
  Index weights{};
  Index residual{};
  ElementType source_type{dtype};
  ElementType target_type{dtype};
  ElementType weight_type{dtype};
  bool holds_pairs = false;  ///< See pairing.hpp.

  /// Whether tensors hold the type of the sums, so that kernels can work on them in place.
  [[nodiscard]] bool native() const { return ElementType{dtype}.native(); }
  [[nodiscard]] int sum_bytes() const { return std::max(size_of(dtype), 4); }
  [[nodiscard]] double mean_taps() const;
  [[nodiscard]] int64_t phases() const;
  /// For one tap at one position of a group.
  [[nodiscard]] double multiplies_per_tap() const {
    return static_cast<double>(extents[kBatch]) * static_cast<double>(extents[kTargets]) *
           static_cast<double>(extents[kSources]);
  }
};

/// A stencil has tables with an entry for each tap and phase, and a tile holds its whole window.
inline constexpr int64_t kMaxTaps = 1 << 16;

/// Why a problem has no stencil, or null.
const char* stencil_refusal(const Problem& problem);
Stencil stencil_of(const Problem& problem);

/// The stencil that reads each position of another's target once: how the weight pass reads y.
Stencil reading_target(const Stencil& stencil);
/// A tile of a stencil as one of that reader, whose sources are the stencil's targets.
inline Nest swap_channels(Nest nest) {
  std::swap(nest[kTargets], nest[kSources]);
  return nest;
}
inline Region swap_channels(const Region& region) {
  return {swap_channels(region.first), swap_channels(region.size)};
}

/// A band from each axis.
using Piece = std::array<const Band*, 3>;
std::vector<Piece> pieces_of(const Stencil& stencil);

/// The part of a region that a piece covers, counted from the region's corner.
inline Region shape_within(const Region& region, const Piece& piece) {
  Region shape{.size = region.size};
  for (int axis = 0; axis < 3; ++axis) {
    const Range positions = within(region, axis, piece[axis]->positions);
    shape.first[kPositions + axis] = positions.begin;
    shape.size[kPositions + axis] = positions.size();
  }
  return shape;
}

/// Calls `visit(taps)`, with one tap from each axis, for each tap of a piece.
template <class Visitor>
void each_tap(const Piece& piece, Visitor visit) {
  for (const Tap& depth : piece[kDepth]->taps) {
    for (const Tap& height : piece[kHeight]->taps) {
      for (const Tap& width : piece[kWidth]->taps) visit(std::array{depth, height, width});
    }
  }
}

/// Calls `visit(n, d, h, range along the width)` for each row of a piece within a region.
template <class Visitor>
void each_row(const Piece& piece, const Region& region, Visitor visit) {
  const Range depth = within(region, kDepth, piece[kDepth]->positions);
  const Range height = within(region, kHeight, piece[kHeight]->positions);
  const Range width = within(region, kWidth, piece[kWidth]->positions);
  if (width.empty()) return;
  for (int64_t n = 0; n < region.size[kBatch]; ++n) {
    for (int64_t d = depth.begin; d < depth.end; ++d) {
      for (int64_t h = height.begin; h < height.end; ++h) visit(n, d, h, width);
    }
  }
}

}  // namespace faltung::cpu
