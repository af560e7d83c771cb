// Copies around a child. Each tensor that the child wants in another layout gets a place in the
// workspace: inputs are copied in, and outputs are copied back.
#pragma once

#include <vector>

#include "faltung/solver.hpp"

namespace faltung {

/// The candidates for `inner`, made to solve the request's problem, from which it differs only in
/// having some tensors dense and aligned. Declines if those would not fit in the workspace.
Offer offer_staged(const Request& request, const Problem& inner);

}  // namespace faltung
