// From candidates to a plan, without running anything.
#pragma once

#include <memory>
#include <span>

#include "faltung/planner.hpp"
#include "planner/key.hpp"

namespace faltung {

using PlanPointer = std::shared_ptr<const Plan>;

/// Null if the candidate cannot run, or needs more workspace than the policy gives.
PlanPointer try_build(const Candidate& candidate, const PlanKey& key);

/// The first that can be built, or null. The candidates come cheapest first.
PlanPointer first_buildable(std::span<const Candidate> candidates, const PlanKey& key);

/// Throws UnsupportedError, with each solver's reason.
[[noreturn]] void refuse(const PlanKey& key, const std::vector<Explanation>& offers);

/// The line in the log that `faltung tune` reads.
void log_plan(const Plan& plan, std::string_view how, double seconds);

}  // namespace faltung
