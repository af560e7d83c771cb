// The separate-epilogue adapter, for solvers that cannot fuse a residual or an activation. The
// child writes the products, and a norm without statistics then does the rest in place.
#include "adapters/adapters.hpp"
#include "adapters/staging.hpp"
#include "backends/backend.hpp"

namespace faltung {
namespace {

/// For a problem whose target and residual are dense in this order.
std::vector<Candidate> with_pass(const Request& request, const Problem& problem, Channels order) {
  using enum NormOperand;
  const Operand target = written(problem);
  const View::Extents sizes = view(problem, target).sizes;
  const bool takes_bias = problem.bias != Bias::none && problem.bias_stride == 1 &&
                          problem.bias_alignment >= size_of(problem.dtype);
  const Norm norm{.dtype = problem.dtype,
                  .order = order,
                  .batch = sizes[0],
                  .channels = sizes[1],
                  .positions = sizes[2] * sizes[3] * sizes[4],
                  .activation = problem.activation,
                  .operands = bit(x) | bit(y) | (takes_bias ? bit(bias) : 0) |
                              (problem.residual ? bit(residual) : 0),
                  .narrow = size_of(problem.dtype) == 2 ? bit(bias) : 0};
  Backend& backend = backend_of(request.device);
  const NormCandidate pass = backend.offer_norm(norm);
  const double bytes = (problem.residual ? 3.0 : 2.0) * static_cast<double>(norm.elements_of(x)) *
                       size_of(problem.dtype);

  Problem products = problem;
  products.residual.reset();
  products.activation = {};
  if (takes_bias) products.bias = Bias::none;
  std::vector<Candidate> candidates = request.candidates_for(products);
  for (Candidate& candidate : candidates) {
    candidate.cost += kPassLatency + bytes / backend.bandwidth();
    candidate.build = [=, build_child = std::move(candidate.build)]() -> std::optional<Executable> {
      const std::optional<Executable> child = build_child();
      if (!child) return std::nullopt;
      const auto run = [=, finish = pass.build()](const Operands& operands, std::byte* workspace,
                                                  const Context& context) {
        child->run(operands, workspace, context);
        NormOperands rest;
        rest[x] = rest[y] = member(operands, target);
        if (norm.has(bias)) rest[bias] = operands.bias;
        if (norm.has(residual)) rest[residual] = operands.residual;
        finish(rest, workspace, context);
      };
      return Executable{run, std::max(child->workspace_size, pass.workspace_size)};
    };
  }
  return candidates;
}

}  // namespace

Offer offer_separate_epilogue(const Request& request) {
  const Problem& problem = request.problem;
  if (!has_epilogue(problem)) return Offer::decline("the problem has no residual or activation");
  const Channels order = nearest_order(problem, written(problem));
  Problem dense = problem;
  for (const Operand operand : {written(problem), Operand::residual}) {
    set_layout(dense, operand, dense_layout(dense, operand, order));
  }
  Request outer = request;
  outer.candidates_for = [&](const Problem& inner) { return with_pass(request, inner, order); };
  Offer offer = offer_staged(outer, dense);
  if (offer.candidates.empty() && dense == problem) offer.refusal = "no solver takes the products";
  return offer;
}

}  // namespace faltung
