// What solvers ask about a problem: its operands' geometry, its kind, and the least that it costs.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "faltung/problem.hpp"
#include "support/integers.hpp"

namespace faltung {

enum class Operand : std::uint8_t { x, w, y };
inline constexpr std::array kOperands{Operand::x, Operand::w, Operand::y};

/// Indices into Problem::axes and Layout::spatial.
inline constexpr int kDepth = 0;
inline constexpr int kHeight = 1;
inline constexpr int kWidth = 2;

std::string_view to_string(Operand operand);

/// Picks the x, w or y member of a Problem (its layout) or of Operands (its pointer).
template <class Triple>
constexpr auto& member(Triple& triple, Operand operand) {
  if (operand == Operand::x) return triple.x;
  return operand == Operand::w ? triple.w : triple.y;
}

/// The operand that the pass writes.
constexpr Operand written(const Problem& problem) {
  if (problem.pass == Pass::forward) return Operand::y;
  return problem.pass == Pass::data ? Operand::x : Operand::w;
}

/// Windows slide over a pass's source, and each meets one element of its target. The data pass
/// slides them over y, and the other two over x.
constexpr Operand source_of(const Problem& problem) {
  return problem.pass == Pass::data ? Operand::y : Operand::x;
}
constexpr Operand target_of(const Problem& problem) {
  return problem.pass == Pass::data ? Operand::x : Operand::y;
}

/// The operand along whose channels the bias runs, for a problem that has one.
constexpr Operand biased(const Problem& problem) {
  return problem.bias == Bias::x ? Operand::x : Operand::y;
}

/// The problem with no channels in the activation that its bias does not run along. Every sum of
/// products is then empty, and the bias is all that is left.
constexpr Problem bias_alone(Problem problem) {
  (problem.bias == Bias::y ? problem.in_channels : problem.out_channels) = 0;
  return problem;
}

/// An operand as five axes: outer, channel, depth, height, width.
struct View {
  using Extents = std::array<int64_t, 5>;

  Extents sizes{};
  Extents strides{};

  [[nodiscard]] int64_t elements() const;
  /// The lowest and the highest offset of any element, relative to the first. Not for empty views.
  [[nodiscard]] int64_t min_offset() const;
  [[nodiscard]] int64_t max_offset() const;
};

View view(const Problem& problem, Operand operand);
/// The bias as a view with only a channel axis; empty if the problem has none.
View bias_view(const Problem& problem);

/// The canonical layout of a dense, fully aligned operand.
Layout dense_layout(const Problem& problem, Operand operand, Channels channels);
/// Whether an operand is dense in that order, whatever its alignment. With one channel or one
/// position it is dense in both.
bool is_dense(const Problem& problem, Operand operand, Channels channels);
/// The order that an operand is nearer to, dense or not: last if its channels have the least
/// stride.
Channels nearest_order(const Problem& problem, Operand operand);
/// The largest power of two, up to full alignment, that divides an address.
int alignment_of(const void* pointer);
/// Whether every address, the bias's too, is a multiple of the size of an element.
bool is_aligned(const Problem& problem);

/// The extent of x that one window covers.
constexpr int64_t span(const Axis& axis) { return axis.dilation * (axis.kernel - 1) + 1; }
/// Zeros after x that the last window reaches; negative if it stops short of the end.
constexpr int64_t trailing_pad(const Axis& axis) {
  return (axis.out - 1) * axis.stride + span(axis) - axis.pad - axis.in;
}

/// How many axes are in use, and at least one.
int spatial_rank(const Problem& problem);
int64_t taps(const Problem& problem);
/// Whether any operand has no elements, so that every sum of products is empty.
bool is_empty(const Problem& problem);
/// One channel of x in each group; y may have several, which is a channel multiplier.
constexpr bool has_one_channel_per_group(const Problem& problem) {
  return problem.in_channels == 1;
}
/// One tap, no stride and no padding: a matrix product for each group.
bool is_pointwise(const Problem& problem);

/// The multiply-adds of the direct method, counting the taps that meet padding.
double multiply_adds(const Problem& problem);
/// The bytes moved if each operand is read or written once.
double bytes_moved(const Problem& problem);

}  // namespace faltung
