#pragma once

#include "faltung/solver.hpp"

namespace faltung::cpu {

/// Solves any canonical problem, empty ones too, by the definition: sums in fp64, rounded once.
void reference(const Problem& problem, const Operands& operands);

Offer offer_reference(const Request& request);

}  // namespace faltung::cpu
