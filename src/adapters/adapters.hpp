// Adapters restate a problem so that more solvers can take it. All copies in the library live here.
#pragma once

#include "faltung/solver.hpp"

namespace faltung {

/// Runs the child on one piece of a very large problem after another.
Offer offer_split(const Request& request);

/// Copies the tensors whose addresses are not aligned to their elements, which no kernel takes.
Offer offer_align(const Request& request);

/// Copies operands into a dense, aligned layout around the child.
Offer offer_relayout(const Request& request);

/// Gives the bias, or its gradient, a pass of its own.
Offer offer_separate_bias(const Request& request);

}  // namespace faltung
