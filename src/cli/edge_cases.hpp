// The problems of suite/edge_cases.csv, which the command line carries with it.
#pragma once

#include <vector>

#include "faltung/problem.hpp"

namespace faltung::cli {

/// For each row, its problem in every pass, dtype and layout, with accumulate on and off.
std::vector<std::vector<Problem>> edge_cases();

}  // namespace faltung::cli
