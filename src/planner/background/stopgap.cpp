#include "planner/background/stopgap.hpp"

#include <algorithm>
#include <functional>

#include "planner/offers/offers.hpp"

namespace faltung {
namespace {

/// A stopgap runs many times. With more seconds than these for each run, compiling is quicker.
constexpr double kMaxCost = 0.05;

}  // namespace

PlanPointer first_ready(std::vector<Candidate> candidates, const PlanKey& key) {
  std::erase_if(candidates, std::mem_fn(&Candidate::compiles));
  return first_buildable(candidates, key);
}

PlanPointer find_stopgap(std::span<const Solver> solvers, const PlanKey& key) {
  std::vector<Solver> vendors(solvers.begin(), solvers.end());
  std::erase_if(vendors, [](const Solver& solver) { return solver.kind == Solver::Kind::own; });
  auto offers = gather_offers(vendors, key.problem, key.device, key.policy, {.in_haste = true});
  if (PlanPointer plan = first_ready(ranked(offers), key)) return plan;

  offers = gather_offers(solvers, key.problem, key.device, key.policy);
  std::vector<Candidate> candidates = ranked(offers);
  std::ranges::stable_partition(
      candidates, [](const Candidate& each) { return !each.compiles && each.cost <= kMaxCost; });
  if (PlanPointer plan = first_buildable(candidates, key)) return plan;
  refuse(key, offers);
}

}  // namespace faltung
