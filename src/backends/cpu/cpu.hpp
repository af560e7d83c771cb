// What the rest of the library sees of the CPU backend.
#pragma once

#include <vector>

#include "core/backend.hpp"
#include "faltung/solver.hpp"

namespace faltung::cpu {

Backend& backend();
std::vector<Solver> solvers();

}  // namespace faltung::cpu
