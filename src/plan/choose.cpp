#include "plan/choose.hpp"

#include <algorithm>
#include <functional>

#include "core/log.hpp"
#include "core/text.hpp"
#include "plan/offers.hpp"

namespace faltung {
namespace {

/// A borrowed recipe comes first if its estimate is within this of the best on the same route.
constexpr double kBorrowedCostRatio = 1.5;

/// Only the solvers that a recipe names are asked, which makes a warm start and a new size quick.
std::vector<Candidate> candidates_on_route(const std::string& recipe,
                                           std::span<const Solver> solvers, const Key& key) {
  const std::string route = route_of(recipe);
  std::vector<Solver> named;
  std::ranges::copy_if(solvers, std::back_inserter(named), [&](const Solver& solver) {
    return solver.kind == Solver::Kind::empty || route.find(solver.name) != std::string::npos;
  });
  auto candidates =
      ranked(gather_offers(named, key.problem, key.device, key.policy, options_of(recipe)));
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return route_of(candidate.recipe) != route; });
  return candidates;
}

/// A relative's tile may not be offered at this size, or not suit it. Its route still does.
std::vector<Candidate> candidates_like(const std::string& recipe, std::span<const Solver> solvers,
                                       const Key& key) {
  std::vector<Candidate> candidates = candidates_on_route(recipe, solvers, key);
  const auto unsuitable = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return each.cost > kBorrowedCostRatio * candidates.front().cost;
  });
  std::stable_partition(candidates.begin(), unsuitable,
                        [&](const Candidate& each) { return each.recipe == recipe; });
  return candidates;
}

PlanPointer first_ready(std::vector<Candidate> candidates, const Key& key) {
  std::erase_if(candidates, std::mem_fn(&Candidate::compiles));
  return choose_by_estimate(candidates, key);
}

}  // namespace

PlanPointer try_build(const Candidate& candidate, const Key& key) {
  try {
    std::optional<Executable> executable = candidate.build();
    if (!executable || executable->workspace_size > key.policy.max_workspace) return nullptr;
    return std::make_shared<const Plan>(key.problem, key.device, candidate, std::move(*executable));
  } catch (const Error& error) {
    report_failure(candidate.solver, key.problem, error);
    return nullptr;
  }
}

PlanPointer choose_by_estimate(std::span<const Candidate> candidates, const Key& key) {
  for (const Candidate& candidate : candidates) {
    if (PlanPointer plan = try_build(candidate, key)) return plan;
  }
  return nullptr;
}

PlanPointer choose_as_before(const std::string& recipe, std::span<const Solver> solvers,
                             const Key& key) {
  const std::vector<Candidate> candidates = candidates_on_route(recipe, solvers, key);
  const auto same = std::ranges::find(candidates, recipe, &Candidate::recipe);
  return same != candidates.end() ? try_build(*same, key) : nullptr;
}

PlanPointer choose_by_borrowing(const Tuning& tuning, std::span<const Solver> solvers,
                                const Key& key, bool in_haste) {
  const std::vector<Candidate> candidates = candidates_like(tuning.recipe, solvers, key);
  if (in_haste) {
    if (PlanPointer plan = first_ready(candidates, key)) return plan;
    if (tuning.standby != tuning.recipe) {
      if (PlanPointer plan = first_ready(candidates_like(tuning.standby, solvers, key), key)) {
        return plan;
      }
    }
  }
  return choose_by_estimate(candidates, key);
}

}  // namespace faltung
