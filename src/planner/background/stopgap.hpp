// A plan to run on while a problem is being tuned. It must come within milliseconds.
#pragma once

#include <span>

#include "planner/offers/build.hpp"

namespace faltung {

/// The first of these candidates that compiles nothing and can be built, or null.
PlanPointer first_ready(std::vector<Candidate> candidates, const PlanKey& key);

/// A vendor's first choice, or else an own kernel that is ready. It compiles one only where the
/// others would be very slow. Throws UnsupportedError.
PlanPointer find_stopgap(std::span<const Solver> solvers, const PlanKey& key);

}  // namespace faltung
