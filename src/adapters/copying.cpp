// The adapters that copy tensors to the workspace, in a form that the child can take.
#include <algorithm>
#include <vector>

#include "adapters/adapters.hpp"
#include "adapters/staging.hpp"
#include "problem/shape.hpp"

namespace faltung {
namespace {

constexpr const char* kUnaligned = "it needs aligned tensors";

void make_dense(Problem& problem, Operand operand) {
  set_layout(problem, operand, dense_layout(problem, operand, nearest_order(problem, operand)));
}

}  // namespace

Offer offer_align(const Request& request) {
  Problem inner = request.problem;
  if (is_aligned(inner)) return Offer::decline("every address is aligned to its elements");
  for (const Operand operand : kOperands) {
    if (layout_of(inner, operand).alignment < size_of(dtype_of(inner, operand)))
      make_dense(inner, operand);
  }
  return offer_staged(request, canonical(inner));
}

Offer offer_accumulate(const Request& request) {
  Problem inner = request.problem;
  if (!inner.accumulate) return Offer::decline("the problem does not accumulate");
  if (!is_aligned(inner)) return Offer::decline(kUnaligned);
  inner.accumulate = false;
  for (const Operand operand : kOperands) {
    if (is_written(inner, operand)) make_dense(inner, operand);
  }
  const auto staged = [&] { return offer_staged(request, canonical(inner)).candidates; };
  return {filling_gaps(request.candidates_for(request.problem), staged), "no solver gains by it"};
}

Offer offer_relayout(const Request& request) {
  if (!is_aligned(request.problem)) return Offer::decline(kUnaligned);
  Offer offer = Offer::decline("no solver takes the problem in another layout");
  std::vector<Problem> seen{request.problem};
  for (const Channels channels : {Channels::last, Channels::first}) {
    Problem inner = request.problem;
    for (const Operand operand : kSpatialOperands) {
      set_layout(inner, operand, dense_layout(inner, operand, channels));
    }
    if (std::ranges::find(seen, inner) != seen.end()) continue;
    seen.push_back(inner);
    Offer staged = offer_staged(request, inner);
    offer.refusal = staged.refusal;
    for (Candidate& candidate : staged.candidates) {
      if (channels == Channels::first) candidate.recipe.insert(0, "first, ");
      offer.candidates.push_back(std::move(candidate));
    }
  }
  return offer;
}

}  // namespace faltung
