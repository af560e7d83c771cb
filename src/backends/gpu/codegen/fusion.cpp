#include "backends/gpu/codegen/fusion.hpp"

#include <span>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/norm/program.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu {
namespace {

void define(Launch& launch, const kernels::Fusion& fusion) {
  if (literal(fusion) == literal(kernels::Fusion())) return;
  launch.source.text.insert(0, concat("#define FALTUNG_FUSION ", literal(fusion), '\n'));
}

}  // namespace

std::string refusal_of_features(const Problem& problem) {
  for (const Operand input : {Operand::residual, Operand::primal}) {
    if (!lacks(problem, input) && layout_of(problem, input) != member(problem, written(problem))) {
      return concat("the ", to_string(input), " is not laid out as the result");
    }
  }
  if (has_moments(problem) && problem.pass != Pass::forward) {
    return "it keeps moments only in the forward pass";
  }
  if (std::ranges::any_of(problem.axes, [](const Axis& axis) {
        return axis.padding_mode != PaddingMode::zeros && border_width(axis) >= axis.in;
      })) {
    return "it takes a padding mode if the padding is narrower than x";
  }
  return {};
}

void fuse(Program& program, const Problem& problem, const Hardware& hardware) {
  // The causal kernels have a config for that.
  if (problem.pass == Pass::backward && problem.activation) return;
  const kernels::Fusion prologue{
      .prologue = static_cast<kernels::ActivationKind>(problem.prologue.kind),
      .affine = has_affine(problem),
      .primal = problem.primal.has_value()};
  kernels::Fusion all = prologue;
  all.activation = static_cast<kernels::ActivationKind>(problem.activation.kind);
  all.residual = problem.residual.has_value();
  all.primal |= problem.dx && has_prologue(problem);
  all.moments = has_moments(problem);
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    if (axis.padding_mode == PaddingMode::zeros) continue;
    all.borders[a] = {static_cast<kernels::Border>(axis.padding_mode), static_cast<int>(axis.pad),
                      static_cast<int>(std::max<int64_t>(trailing_pad(axis), 0))};
  }

  // The weight and backward passes multiply in their first launch, and may read x again to decide a
  // NaN. The others multiply in their last.
  if (program.launches.empty()) return;
  if (problem.pass >= Pass::weight) {
    define(program.launches.front(), all);
    for (Launch& later : std::span(program.launches).subspan(1)) define(later, prologue);
  } else {
    define(program.launches.back(), all);
  }
  const Problem summed = problem.pass == Pass::backward ? data_pass_of(problem) : problem;
  if (has_moments(summed) || has_daffine(summed)) add_layer_merge(program, summed, hardware);
}

std::string refusal_of_folds(const Problem& problem) {
  if (std::ranges::none_of(problem.axes, [&](const Axis& axis) { return folds(problem, axis); }))
    return {};
  return "its data pass takes only circular padding, over a whole number of strides";
}

int prologue_instructions(const Problem& problem) {
  constexpr std::array kOfActivation{0, 1, 2, 3, 6, 24, 5};
  const int activation = kOfActivation.at(static_cast<std::size_t>(problem.prologue.kind));
  const int affine = has_affine(problem) ? 2 : 0;
  return problem.primal ? 2 * (activation + affine) : activation + affine;
}

}  // namespace faltung::gpu
