#include "problem/backward.hpp"

#include "problem/shape.hpp"

namespace faltung {
namespace {

Problem as_pass(Problem problem, Pass pass) {
  problem.pass = pass;
  problem.activation = {};
  problem.bias = Bias::none;
  problem.dx = problem.dw = problem.db = problem.dhistory = std::nullopt;
  return problem;
}

}  // namespace

Problem data_pass_of(const Problem& backward) {
  Problem problem = as_pass(backward, Pass::data);
  problem.x = layout_of(backward, Operand::dx);
  problem.history = backward.dhistory;
  if (has_prologue(backward)) problem.primal = backward.x;
  return problem;
}

Problem weight_pass_of(const Problem& backward) {
  Problem problem = as_pass(backward, Pass::weight);
  problem.w = layout_of(backward, Operand::dw);
  problem.bias = backward.db ? Bias::y : Bias::none;
  set_layout(problem, Operand::bias, layout_of(backward, Operand::db));
  if (backward.dw) return problem;
  problem = bias_alone(problem);
  problem.segments = 0;
  problem.history.reset();
  return problem;
}

Operands data_operands_of(const Operands& backward) {
  return {.x = backward.dx,
          .w = backward.w,
          .y = backward.y,
          .segments = backward.segments,
          .history = backward.dhistory,
          .affine = backward.affine,
          .primal = backward.x,
          .daffine = backward.daffine};
}

Operands weight_operands_of(const Operands& backward) {
  return {.x = backward.x,
          .w = backward.dw,
          .y = backward.y,
          .bias = backward.db,
          .segments = backward.segments,
          .history = backward.history,
          .affine = backward.affine};
}

std::optional<Problem> backward_of(const Problem& data, const Problem& weight) {
  if (data.pass != Pass::data || weight.pass != Pass::weight || weight.accumulate ||
      has_sequences(weight) || is_empty(weight)) {
    return {};
  }
  Problem backward = as_pass(weight, Pass::backward);
  backward.w = data.w;
  backward.dx = data.x;
  backward.dw = weight.w;
  if (weight.bias != Bias::none) backward.db = layout_of(weight, Operand::bias);
  backward = canonical(backward);
  if (canonical(data_pass_of(backward)) != data || canonical(weight_pass_of(backward)) != weight)
    return {};
  return backward;
}

}  // namespace faltung
