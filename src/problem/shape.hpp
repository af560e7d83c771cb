// What solvers ask about a problem: its operands' geometry, its kind, and the least that it costs.
#pragma once

#include <algorithm>

#include "problem/operands.hpp"

namespace faltung {

/// Indices into Problem::axes and Layout::spatial.
inline constexpr int kDepth = 0;
inline constexpr int kHeight = 1;
inline constexpr int kWidth = 2;

/// Windows slide over a pass's source, and each meets one element of its target. The data pass
/// slides them over y, and the other two over x.
constexpr Operand source_of(const Problem& problem) {
  return problem.pass == Pass::data ? Operand::y : Operand::x;
}
constexpr Operand target_of(const Problem& problem) {
  return problem.pass == Pass::data ? Operand::x : Operand::y;
}

/// The problem with no channels in the activation that its bias does not run along. Every sum of
/// products is then empty, and the bias is all that is left.
constexpr Problem bias_alone(Problem problem) {
  (problem.bias == Bias::y ? problem.in_channels : problem.out_channels) = 0;
  return problem;
}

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
/// Whether every operand's address is a multiple of the size of an element.
bool is_aligned(const Problem& problem);

/// The extent of x that one window covers.
constexpr int64_t span(const Axis& axis) { return axis.dilation * (axis.kernel - 1) + 1; }
/// Positions after x that the last window reaches; negative if it stops short of the end.
constexpr int64_t trailing_pad(const Axis& axis) {
  return (axis.out - 1) * axis.stride + span(axis) - axis.pad - axis.in;
}

constexpr bool has_padding_modes(const Problem& problem) {
  return std::ranges::any_of(
      problem.axes, [](const Axis& axis) { return axis.padding_mode != PaddingMode::zeros; });
}

/// Whether it has a residual or an activation.
constexpr bool has_epilogue(const Problem& problem) {
  return problem.residual || problem.activation.kind != Activation::Kind::none;
}

constexpr bool has_moments(const Problem& problem) { return problem.moments != Per::none; }
constexpr bool has_affine(const Problem& problem) { return problem.affine != Per::none; }
constexpr bool has_daffine(const Problem& problem) {
  return has_affine(problem) && problem.pass == Pass::data;
}
constexpr bool has_prologue(const Problem& problem) {
  return has_affine(problem) || problem.prologue.kind != Activation::Kind::none;
}
constexpr Problem without_prologue(Problem problem) {
  problem.prologue = {};
  problem.affine = Per::none;
  problem.primal.reset();
  return problem;
}
/// Whether the moments or the affine keep the samples apart.
constexpr bool is_per_sample(const Problem& problem) {
  return problem.moments == Per::sample || problem.affine == Per::sample;
}

/// Whether an axis is padded so that each window ends on an element of x, the first on the first.
constexpr bool is_causal(const Axis& axis) {
  return axis.pad == span(axis) - 1 && axis.out == ceil_div(axis.in, axis.stride);
}

/// Whether it has segments, a history or a next history.
constexpr bool has_sequences(const Problem& problem) {
  return problem.segments > 0 || problem.history || problem.next_history;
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
/// Why the causal depthwise kernels, which each backend has, do not take a problem. Empty if they
/// do.
std::string_view refusal_of_causal_family(const Problem& problem);

/// The multiply-adds of the direct method, counting the taps that meet padding.
double multiply_adds(const Problem& problem);
/// The bytes moved if each operand is read or written once.
double bytes_moved(const Problem& problem);

}  // namespace faltung
