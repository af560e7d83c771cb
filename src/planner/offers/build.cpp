#include "planner/offers/build.hpp"

#include "planner/offers/offers.hpp"

namespace faltung {

PlanPointer try_build(const Candidate& candidate, const PlanKey& key) {
  try {
    std::optional<Executable> executable = candidate.build();
    if (!executable || executable->workspace_size > key.policy.max_workspace) return nullptr;
    return std::make_shared<const Plan>(key.problem, key.device, candidate, std::move(*executable));
  } catch (const Error& error) {
    report_failure(candidate.solver, key.problem, error);
    return nullptr;
  }
}

PlanPointer first_buildable(std::span<const Candidate> candidates, const PlanKey& key) {
  for (const Candidate& candidate : candidates) {
    if (PlanPointer plan = try_build(candidate, key)) return plan;
  }
  return nullptr;
}

}  // namespace faltung
