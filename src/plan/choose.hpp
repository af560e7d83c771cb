// The ways from the solvers' candidates to one plan: by estimate, by measurement, from memory, and
// by proof. Candidates come cheapest first.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plan/key.hpp"
#include "plan/race.hpp"
#include "plan/tuning.hpp"

namespace faltung {

using PlanPointer = std::shared_ptr<const Plan>;

/// The first that can be built within the policy's workspace, or null.
PlanPointer choose_by_estimate(std::span<const Candidate> candidates, const Key& key);

/// Builds those that are worth timing, in parallel. Nothing runs on the device yet.
std::vector<Entrant> build_entrants(std::span<const Candidate> candidates, const Key& key);
/// No winner if there is no entrant, or no memory to time them in.
Outcome choose_by_measurement(std::span<const Entrant> entrants, const Key& key,
                              const Context& context);

/// A stored result is only a hint: it is followed just as far as the solvers offer it again now,
/// and else gives null. `in_haste`, another size's result leads to its standby, and compiling is
/// avoided where that costs little speed.
PlanPointer choose_as_before(const Tuning& tuning, std::span<const Solver> solvers, const Key& key,
                             bool in_haste);

/// For a device that is not proven: the favourite if it agrees with the reference, or else the
/// cheapest candidate that does. Throws Error if none does, or if nothing can be run now.
PlanPointer choose_by_proof(const PlanPointer& favourite, std::span<const Solver> solvers,
                            const Key& key, const Context& context);

}  // namespace faltung
