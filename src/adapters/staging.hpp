// Copies around a child. Each tensor that the child wants in another form gets a place in the
// workspace: inputs are copied in, and outputs are copied back.
#pragma once

#include "faltung/solver.hpp"

namespace faltung {

/// The candidates for `inner`, made to solve the request's problem. The two may differ in three
/// ways: `inner` has some tensors dense and aligned, its x includes the padding of the axes with a
/// padding mode, or it overwrites where the request accumulates. Declines if the copies would not
/// fit in the workspace.
Offer offer_staged(const Request& request, const Problem& inner);

}  // namespace faltung
