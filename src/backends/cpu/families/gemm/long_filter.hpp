// Filters and strides that are too large for one stencil.
#pragma once

#include "faltung/solver.hpp"

namespace faltung::cpu {

/// Cuts the filter into pieces that `kernel` takes, and adds up what each contributes.
Offer offer_in_pieces(const Problem& problem, Offer (*kernel)(const Request&));

}  // namespace faltung::cpu
