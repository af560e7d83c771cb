// A backward problem that is two passes races against those, each with the plan that has won its
// own race. So what is stored for the two still counts, and nothing is tuned twice.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "planner/key.hpp"
#include "planner/offers/build.hpp"

namespace faltung {

/// Whether a key's plan comes from such a race.
bool races_its_passes(const PlanKey& key);
/// Those of the data pass and of the weight pass.
std::array<PlanKey, 2> keys_of_passes(const PlanKey& key);

/// The solvers for that race. In place of the adapters, one runs these two plans in turn.
std::vector<Solver> solvers_against(std::span<const Solver> solvers,
                                    const std::array<PlanPointer, 2>& passes);
/// That one's plan.
PlanPointer plan_apart(const PlanKey& key, const std::array<PlanPointer, 2>& passes);
bool runs_apart(const Plan& plan);

}  // namespace faltung
