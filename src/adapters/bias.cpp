// The separate-bias adapter, for solvers that cannot fuse a bias.
//
// The forward and data passes write the bias first and have the child accumulate onto it, so that
// the result is still rounded only once. A child that cannot accumulate goes first instead.
#include <algorithm>

#include "adapters/adapters.hpp"
#include "problem/shape.hpp"

namespace faltung {
namespace {

Executable in_sequence(Executable first, Executable second) {
  const std::size_t workspace_size = std::max(first.workspace_size, second.workspace_size);
  const auto run = [first = std::move(first.run), second = std::move(second.run)](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    first(operands, workspace, context);
    second(operands, workspace, context);
  };
  return {run, workspace_size};
}

/// Each candidate for the products, with the cheapest pass for the bias before or after it.
std::vector<Candidate> with_bias(const Request& request, bool bias_first) {
  const Problem& problem = request.problem;
  Problem bias = bias_alone(problem);
  Problem products = problem;
  products.bias = Bias::none;
  if (problem.pass != Pass::weight) (bias_first ? products : bias).accumulate = true;

  const std::vector<Candidate> bias_passes = request.candidates_for(bias);
  if (bias_passes.empty()) return {};
  std::vector<Candidate> candidates = request.candidates_for(products);
  for (Candidate& candidate : candidates) {
    candidate.cost += bias_passes.front().cost;
    candidate.build = [bias_first, build_bias = bias_passes.front().build,
                       build_child = std::move(candidate.build)]() -> std::optional<Executable> {
      const std::optional<Executable> child = build_child();
      const std::optional<Executable> bias_pass = child ? build_bias() : std::nullopt;
      if (!bias_pass) return std::nullopt;
      return bias_first ? in_sequence(*bias_pass, *child) : in_sequence(*child, *bias_pass);
    };
  }
  return candidates;
}

}  // namespace

Offer offer_separate_bias(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.bias == Bias::none) return Offer::decline("the problem has no bias");
  if (!is_aligned(problem)) return Offer::decline("it needs aligned tensors");

  Offer offer{with_bias(request, /*bias_first=*/true), "no solver takes it without its bias"};
  if (problem.pass == Pass::weight || problem.accumulate) return offer;
  std::vector<Candidate> better = offer.candidates;
  if (std::ranges::none_of(better, [](const Candidate& each) { return each.traits.vendor; })) {
    std::ranges::move(request.candidates_for(problem), std::back_inserter(better));
  }
  std::ranges::move(filling_gaps(better, [&] { return with_bias(request, /*bias_first=*/false); }),
                    std::back_inserter(offer.candidates));
  return offer;
}

}  // namespace faltung
