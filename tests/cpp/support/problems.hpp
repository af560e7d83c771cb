// The problems that the tests run: known hard cases, and seeded random ones.
#pragma once

#include <random>
#include <vector>

#include "faltung/problem.hpp"

namespace faltung::testing {

/// Each row of suite/edge_cases.csv in every pass, dtype and layout, with accumulate on and off.
/// With fewer samples than the default, a share of those variants.
std::vector<Problem> edge_cases();

/// A small canonical problem from one of the families of layers, in any pass, dtype and layout.
Problem random_problem(std::mt19937_64& engine);

}  // namespace faltung::testing
