// The ways from the solvers' candidates to one plan that run nothing: by estimate, and from memory.
// Candidates come cheapest first.
#pragma once

#include <memory>
#include <span>

#include "faltung/planner.hpp"
#include "plan/key.hpp"
#include "plan/tuning.hpp"

namespace faltung {

using PlanPointer = std::shared_ptr<const Plan>;

/// Null if the candidate cannot run, or needs more workspace than the policy gives.
PlanPointer try_build(const Candidate& candidate, const Key& key);

/// The first that can be built, or null.
PlanPointer choose_by_estimate(std::span<const Candidate> candidates, const Key& key);

/// A stored recipe is only a hint: it is followed just as far as the solvers offer it again now,
/// and else gives null.
PlanPointer choose_as_before(const std::string& recipe, std::span<const Solver> solvers,
                             const Key& key);
/// The same for another size's result. `in_haste`, nothing is compiled if a kernel on the winner's
/// route or on the standby's is ready.
PlanPointer choose_by_borrowing(const Tuning& tuning, std::span<const Solver> solvers,
                                const Key& key, bool in_haste);

}  // namespace faltung
