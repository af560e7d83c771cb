// The host's side of device/fusion.cuh: what all families ask of a problem's features, and how
// those reach their kernels.
#pragma once

#include <algorithm>
#include <string>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// Why no family takes the problem's features as they are, or nothing.
std::string refusal_of_features(const Problem& problem);

/// Has a family's program compiled for the problem's features, and adds what those need besides.
void fuse(Program& program, const Problem& problem, const Hardware& hardware);

/// The wider of an axis's two borders. Zeros count as none.
constexpr int64_t border_width(const Axis& axis) {
  return axis.padding_mode == PaddingMode::zeros ? 0 : std::max(axis.pad, trailing_pad(axis));
}

/// Whether the data pass has to add what reaches the border to the elements that it repeats. If the
/// border is circular and a whole number of strides goes round, it reads y with that border
/// instead.
constexpr bool folds(const Problem& problem, const Axis& axis) {
  const bool goes_round =
      axis.padding_mode == PaddingMode::circular && axis.in == axis.out * axis.stride;
  return problem.pass == Pass::data && axis.padding_mode != PaddingMode::zeros && !goes_round;
}

/// For the families that fold no border.
std::string refusal_of_folds(const Problem& problem);

/// Whether device/border.cuh reads a row in runs of this many columns.
constexpr bool allows_runs(const Axis& width, int64_t run) {
  return run == 1 || width.padding_mode == PaddingMode::circular || border_width(width) < run;
}

/// The runs of samples that no block may mix, since they have sums of their own.
constexpr int64_t slices_of_sums(const Problem& problem) {
  return slices(problem, has_daffine(problem) ? Operand::daffine : Operand::moments);
}

/// Roughly, for each element: of the prologue, or in the data pass of its gradient and the sums.
int prologue_instructions(const Problem& problem);

}  // namespace faltung::gpu
