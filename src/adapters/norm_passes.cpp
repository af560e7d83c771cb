#include "adapters/norm_passes.hpp"

#include <bit>

#include "adapters/adapters.hpp"
#include "adapters/staging.hpp"

namespace faltung {

Norm norm_over(const Problem& problem, Operand operand) {
  const View::Extents sizes = view(problem, operand).sizes;
  return {.dtype = problem.dtype,
          .order = nearest_order(problem, operand),
          .batch = sizes[0],
          .channels = sizes[1],
          .positions = sizes[2] * sizes[3] * sizes[4],
          .operands = bit(NormOperand::x)};
}

Candidate norm_pass(const Norm& norm, Device device,
                    const std::function<NormOperands(const Operands&)>& operands_of) {
  Backend& backend = backend_of(device);
  const NormCandidate pass = backend.offer_norm(norm);
  const int tensors = std::popcount(norm.operands & (bit(NormOperand::weight) - 1));
  const auto bytes = static_cast<double>(norm.elements_of(NormOperand::x) * size_of(norm.dtype));
  const auto build = [=] {
    const auto run = [=, phases = pass.build()](const Operands& operands, std::byte* workspace,
                                                const Context& context) {
      phases(operands_of(operands), workspace, context);
    };
    return Executable{run, pass.workspace_size};
  };
  return {
      .cost = (has_partials(norm) ? 2 : 1) * kPassLatency + tensors * bytes / backend.bandwidth(),
      .build = build};
}

std::vector<Candidate> followed_by(const Request& request, const Problem& child,
                                   const Candidate& pass) {
  const auto same = [](const Operands& operands, std::byte* /*workspace*/) { return operands; };
  return offer_stages(request, {{request.candidates_for(child), same}, {{pass}, same}}, 0)
      .candidates;
}

Offer offer_on_dense(const Request& request, std::initializer_list<Operand> operands,
                     std::vector<Candidate> with_pass(const Request&, const Problem&)) {
  const Problem& problem = request.problem;
  const Channels order = nearest_order(problem, *operands.begin());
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

}  // namespace faltung
