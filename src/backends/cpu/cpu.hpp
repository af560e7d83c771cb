// What the rest of the library sees of the CPU backend.
#pragma once

#include <vector>

#include "backends/backend.hpp"
#include "faltung/solver.hpp"

namespace faltung::cpu {

Backend& backend();
std::vector<Solver> solvers();

/// The cost to give a vendor's kernel, of which nothing is known beforehand: low enough for it to
/// be timed, and too high for an estimate to choose it over faltung's own.
double vendor_cost(Problem problem);

}  // namespace faltung::cpu
