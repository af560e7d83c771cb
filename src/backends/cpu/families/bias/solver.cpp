// Problems whose sums of products are all empty: what is left is the bias, or its gradient.
#include "backends/cpu/families/bias/gradient.hpp"
#include "backends/cpu/reference.hpp"
#include "backends/cpu/solvers.hpp"

namespace faltung::cpu {

Offer offer_empty(const Request& request) {
  const Problem& problem = request.problem;
  const bool bias_alone = problem.pass == Pass::weight && problem.bias != Bias::none &&
                          view(problem, Operand::w).elements() == 0 &&
                          view(problem, biased(problem)).elements() > 0;
  // The rest only fill a tensor, and no network spends its time on them.
  if (!bias_alone) return offer_reference(request);

  Offer offer{{bias_gradient(problem, true), bias_gradient(problem, false)}};
  offer.candidates.back().recipe = "unsplit";
  return offer;
}

}  // namespace faltung::cpu
