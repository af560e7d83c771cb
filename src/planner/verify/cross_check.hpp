// Holding the candidates that were timed against each other, which needs no reference.
#pragma once

#include <vector>

#include "planner/tuning/timing.hpp"

namespace faltung {

/// Drops, with a warning, each whose result disagrees with the one that most solvers gave.
void cross_check(std::vector<Timing>& timings);

}  // namespace faltung
