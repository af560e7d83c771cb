// The adapters for solvers that cannot fuse a residual, an activation or moments. The child writes
// the pass's target, and a norm then goes over it.
#include "adapters/adapters.hpp"
#include "adapters/norm_passes.hpp"

namespace faltung {
namespace {

using enum NormOperand;

std::vector<Candidate> with_epilogue_pass(const Request& request, const Problem& problem) {
  const bool takes_bias = problem.bias != Bias::none && problem.bias_stride == 1 &&
                          problem.bias_alignment >= size_of(problem.dtype);
  Norm norm = norm_over(problem, written(problem));
  norm.activation = problem.activation;
  norm.operands |= bit(y) | (takes_bias ? bit(bias) : 0) | (problem.residual ? bit(residual) : 0);
  norm.narrow = size_of(problem.dtype) == 2 ? bit(bias) : 0;
  const auto operands_of = [=, target = written(problem)](const Operands& all) {
    NormOperands rest;
    rest[x] = rest[y] = member(all, target);
    if (norm.has(bias)) rest[bias] = all.bias;
    if (norm.has(residual)) rest[residual] = all.residual;
    return rest;
  };

  Problem products = problem;
  products.residual.reset();
  products.activation = {};
  if (takes_bias) products.bias = Bias::none;
  return followed_by(request, products, norm_pass(norm, request.device, operands_of));
}

std::vector<Candidate> with_moments_pass(const Request& request, const Problem& problem) {
  Norm norm = norm_over(problem, written(problem));
  norm.statistics = problem.moments == Per::sample ? Statistics::sample : Statistics::batch;
  norm.operands |= bit(mean) | bit(variance);
  const auto operands_of = [=, target = written(problem)](const Operands& all) {
    NormOperands statistics;
    statistics[x] = member(all, target);
    statistics[mean] = all.moments;
    statistics[variance] = second_row(all.moments, norm);
    return statistics;
  };

  Problem rest = problem;
  rest.moments = Per::none;
  return followed_by(request, rest, norm_pass(norm, request.device, operands_of));
}

}  // namespace

Offer offer_separate_epilogue(const Request& request) {
  const Problem& problem = request.problem;
  if (!has_epilogue(problem)) return Offer::decline("the problem has no residual or activation");
  return offer_on_dense(request, {written(problem), Operand::residual}, with_epilogue_pass);
}

Offer offer_separate_moments(const Request& request) {
  if (!has_moments(request.problem)) return Offer::decline("the problem has no moments");
  return offer_on_dense(request, {written(request.problem)}, with_moments_pass);
}

}  // namespace faltung
