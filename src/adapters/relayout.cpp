// The adapters that copy tensors into another layout.
#include <algorithm>
#include <vector>

#include "adapters/adapters.hpp"
#include "adapters/staging.hpp"
#include "problem/shape.hpp"

namespace faltung {

Offer offer_align(const Request& request) {
  Problem inner = request.problem;
  if (is_aligned(inner)) return Offer::decline("every address is aligned to its elements");
  for (const Operand operand : kOperands) {
    if (member(inner, operand).alignment >= size_of(inner.dtype)) continue;
    member(inner, operand) = dense_layout(inner, operand, nearest_order(inner, operand));
  }
  if (inner.bias_alignment < size_of(inner.dtype)) {
    inner.bias_alignment = Layout::kFullAlignment;
    inner.bias_stride = 1;
  }
  return offer_staged(request, inner);
}

Offer offer_relayout(const Request& request) {
  if (!is_aligned(request.problem)) return Offer::decline("it needs aligned tensors");
  Offer offer = Offer::decline("no solver takes the problem in another layout");
  std::vector<Problem> seen{request.problem};
  for (const Channels channels : {Channels::last, Channels::first}) {
    Problem inner = request.problem;
    for (const Operand operand : kOperands) {
      member(inner, operand) = dense_layout(inner, operand, channels);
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
