// A testbed's outputs, as they are and as they should be.
#pragma once

#include <vector>

#include "plan/measure.hpp"

namespace faltung::cli {

/// The elements of what the pass writes, in logical order, and then those of a bias gradient.
std::vector<double> outputs(const Problem& problem, const Testbed& testbed);

/// What a run on the testbed's present values should give, by the reference solver in fp64.
std::vector<double> exact_outputs(const Problem& problem, const Testbed& testbed);

}  // namespace faltung::cli
