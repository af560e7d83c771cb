// The adapter for solvers that cannot fuse a prologue, which is a norm without statistics. Its
// result goes to the workspace for the child to read. In the data pass, its backward pass goes over
// what the child has written.
#include "adapters/adapters.hpp"
#include "adapters/norm_passes.hpp"

namespace faltung {
namespace {

using enum NormOperand;

Norm prologue_of(const Problem& problem) {
  Norm norm = norm_over(problem, Operand::x);
  norm.activation = problem.prologue;
  norm.per_sample = problem.affine == Per::sample;
  if (has_affine(problem)) norm.operands |= bit(weight) | bit(bias);
  return norm;
}

NormOperands with_affine(const Norm& norm, const Operands& all) {
  NormOperands operands;
  if (norm.has(weight)) {
    operands[weight] = all.affine;
    operands[bias] = second_row(all.affine, norm);
  }
  return operands;
}

std::vector<Candidate> with_pass_before(const Request& request, const Problem& problem) {
  Norm norm = prologue_of(problem);
  norm.operands |= bit(y);
  const Candidate pass = norm_pass(norm, request.device, [=](const Operands& all) {
    NormOperands operands = with_affine(norm, all);
    operands[x] = all.x;
    operands[y] = all.y;
    return operands;
  });
  const auto in_workspace = [](Operand operand) {
    return [=](Operands operands, std::byte* workspace) {
      member(operands, operand) = workspace;
      return operands;
    };
  };
  const std::vector<Stage> stages{
      {{pass}, in_workspace(Operand::y)},
      {request.candidates_for(without_prologue(problem)), in_workspace(Operand::x)}};
  return offer_stages(request, stages, 1, room_for(problem, Operand::x)).candidates;
}

/// The gradient behind a norm's activation is that of its residual.
std::vector<Candidate> with_pass_after(const Request& request, const Problem& problem) {
  Norm norm = prologue_of(problem);
  norm.backward = true;
  norm.operands |= bit(dy) | bit(dresidual) | (has_affine(problem) ? bit(dweight) | bit(dbias) : 0);
  const Candidate pass = norm_pass(norm, request.device, [=](const Operands& all) {
    NormOperands operands = with_affine(norm, all);
    operands[x] = all.primal;
    operands[dy] = operands[dresidual] = all.x;
    if (norm.has(dweight)) {
      operands[dweight] = all.daffine;
      operands[dbias] = second_row(all.daffine, norm);
    }
    return operands;
  });
  return followed_by(request, without_prologue(problem), pass);
}

}  // namespace

Offer offer_separate_prologue(const Request& request) {
  if (!has_prologue(request.problem)) return Offer::decline("the problem has no prologue");
  return offer_on_dense(request, {Operand::x, Operand::primal},
                        request.problem.primal ? with_pass_after : with_pass_before);
}

}  // namespace faltung
