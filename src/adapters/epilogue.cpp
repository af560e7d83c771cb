// The adapters for solvers that cannot fuse a residual, an activation or moments. The child writes
// the pass's target, and a norm then goes over it.
#include <bit>

#include "adapters/adapters.hpp"
#include "adapters/staging.hpp"
#include "backends/backend.hpp"

namespace faltung {
namespace {

using enum NormOperand;

/// A norm whose x is the problem's target, and that has nothing else yet.
Norm norm_over_target(const Problem& problem) {
  const View::Extents sizes = view(problem, written(problem)).sizes;
  return {.dtype = problem.dtype,
          .order = nearest_order(problem, written(problem)),
          .batch = sizes[0],
          .channels = sizes[1],
          .positions = sizes[2] * sizes[3] * sizes[4],
          .operands = bit(x)};
}

/// The child's candidates, each followed by the norm on `operands_of` the problem's.
template <class OperandsOf>
std::vector<Candidate> before_norm(const Request& request, const Problem& child, const Norm& norm,
                                   const OperandsOf& operands_of) {
  Backend& backend = backend_of(request.device);
  const NormCandidate pass = backend.offer_norm(norm);
  const int tensors = std::popcount(norm.operands & (bit(x) | bit(residual) | bit(y)));
  const auto bytes = static_cast<double>(norm.elements_of(x)) * tensors * size_of(norm.dtype);

  std::vector<Candidate> candidates = request.candidates_for(child);
  for (Candidate& candidate : candidates) {
    candidate.cost += (norm.trains() ? 2 : 1) * kPassLatency + bytes / backend.bandwidth();
    candidate.build = [=, build_child = std::move(candidate.build)]() -> std::optional<Executable> {
      const std::optional<Executable> first = build_child();
      if (!first) return std::nullopt;
      const auto run = [=, finish = pass.build()](const Operands& operands, std::byte* workspace,
                                                  const Context& context) {
        first->run(operands, workspace, context);
        finish(operands_of(operands), workspace, context);
      };
      return Executable{run, std::max(first->workspace_size, pass.workspace_size)};
    };
  }
  return candidates;
}

std::vector<Candidate> with_epilogue_pass(const Request& request, const Problem& problem) {
  const bool takes_bias = problem.bias != Bias::none && problem.bias_stride == 1 &&
                          problem.bias_alignment >= size_of(problem.dtype);
  Norm norm = norm_over_target(problem);
  norm.activation = problem.activation;
  norm.operands |= bit(y) | (takes_bias ? bit(bias) : 0) | (problem.residual ? bit(residual) : 0);
  norm.narrow = size_of(problem.dtype) == 2 ? bit(bias) : 0;

  Problem products = problem;
  products.residual.reset();
  products.activation = {};
  if (takes_bias) products.bias = Bias::none;
  return before_norm(request, products, norm, [=, target = written(problem)](const Operands& all) {
    NormOperands rest;
    rest[x] = rest[y] = member(all, target);
    if (norm.has(bias)) rest[bias] = all.bias;
    if (norm.has(residual)) rest[residual] = all.residual;
    return rest;
  });
}

std::vector<Candidate> with_moments_pass(const Request& request, const Problem& problem) {
  Norm norm = norm_over_target(problem);
  norm.statistics = Statistics::batch;
  norm.operands |= bit(mean) | bit(variance);
  const int64_t row_bytes = norm.channels * size_of(norm.dtype_of(mean));

  Problem rest = problem;
  rest.moments = false;
  return before_norm(request, rest, norm, [=, target = written(problem)](const Operands& all) {
    NormOperands statistics;
    statistics[x] = member(all, target);
    statistics[mean] = all.moments;
    statistics[variance] = static_cast<std::byte*>(all.moments) + row_bytes;
    return statistics;
  });
}

/// A norm takes only dense tensors, so these operands are copied if they are not.
Offer offer_on_dense(const Request& request, std::initializer_list<Operand> operands,
                     std::vector<Candidate> with_pass(const Request&, const Problem&)) {
  const Problem& problem = request.problem;
  const Channels order = nearest_order(problem, written(problem));
  Problem dense = problem;
  for (const Operand operand : operands) {
    set_layout(dense, operand, dense_layout(dense, operand, order));
  }
  Request outer = request;
  outer.candidates_for = [&](const Problem& inner) { return with_pass(request, inner); };
  Offer offer = offer_staged(outer, dense);
  if (offer.candidates.empty() && dense == problem) offer.refusal = "no solver takes the products";
  return offer;
}

}  // namespace

Offer offer_separate_epilogue(const Request& request) {
  const Problem& problem = request.problem;
  if (!has_epilogue(problem)) return Offer::decline("the problem has no residual or activation");
  return offer_on_dense(request, {written(problem), Operand::residual}, with_epilogue_pass);
}

Offer offer_separate_moments(const Request& request) {
  if (!request.problem.moments) return Offer::decline("the problem has no moments");
  return offer_on_dense(request, {written(request.problem)}, with_moments_pass);
}

}  // namespace faltung
