// The model of the caches finds a good tile, but one near it is often a few percent faster.
#pragma once

#include <functional>

#include "faltung/solver.hpp"

namespace faltung::cpu {

/// Gives each of a solver's candidates a few of its other tilings as variants. So only the scheme
/// that wins has more than one timed.
std::function<Offer(const Request&)> with_tile_variants(Offer (*offer)(const Request&));

}  // namespace faltung::cpu
