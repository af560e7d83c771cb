#include "planner/offers/build.hpp"

#include "planner/offers/offers.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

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

void refuse(const PlanKey& key, const std::vector<Explanation>& offers) {
  std::string message =
      concat("no solver can run \"", to_string(key.problem), "\" on ", to_string(key.device), ':');
  for (const auto& [solver, offer] : offers) {
    message += concat("\n  ", solver, ": ",
                      offer.candidates.empty()
                          ? offer.refusal
                          : concat("no candidate could be built within a workspace of ",
                                   key.policy.max_workspace, " bytes"));
  }
  throw UnsupportedError(message);
}

void log_plan(const Plan& plan, std::string_view how, double seconds) {
  if (!logging()) return;
  log(concat(to_string(plan.problem()), "  # ", plan.recipe(), ", ", how, " in ", 1e3 * seconds,
             " ms"));
}

}  // namespace faltung
