// The separate-bias adapter, for solvers that cannot fuse a bias.
//
// The bias's own pass is the same problem with no channels in the other activation: every sum of
// products is then empty, and the bias is all that is left. The forward and data passes write the
// bias first and have the child accumulate onto it, so that the result is still rounded only once.
#include <algorithm>

#include "adapters/adapters.hpp"
#include "core/shape.hpp"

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

}  // namespace

Offer offer_separate_bias(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.bias == Bias::none) return Offer::decline("the problem has no bias");

  Problem bias_alone = problem;
  (problem.bias == Bias::y ? bias_alone.in_channels : bias_alone.out_channels) = 0;
  const std::vector<Candidate> bias_passes = request.candidates_for(bias_alone);
  if (bias_passes.empty()) return Offer::decline("no solver takes the bias alone");
  const Candidate& bias_pass = bias_passes.front();

  Problem products = problem;
  products.bias = Bias::none;
  products.accumulate = problem.accumulate || problem.pass != Pass::weight;

  Offer offer{request.candidates_for(products), "no solver takes the problem without its bias"};
  for (Candidate& candidate : offer.candidates) {
    candidate.cost += bias_pass.cost;
    candidate.build = [build_bias = bias_pass.build, build_child = std::move(candidate.build)] {
      std::optional<Executable> child = build_child();
      std::optional<Executable> bias = child ? build_bias() : std::nullopt;
      return bias ? std::optional(in_sequence(std::move(*bias), std::move(*child))) : bias;
    };
  }
  return offer;
}

}  // namespace faltung
