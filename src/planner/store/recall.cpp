#include "planner/store/recall.hpp"

#include <algorithm>
#include <functional>

#include "planner/offers/offers.hpp"

namespace faltung {
namespace {

/// A borrowed recipe comes first if its estimate is within this of the best on the same solver
/// chain.
constexpr double kBorrowedCostRatio = 1.5;

/// Only the solvers that a recipe names are asked, and only for that recipe's options. With
/// `own_search`, faltung's own solvers offer their usual list instead.
std::vector<Candidate> candidates_of_chain(const std::string& recipe,
                                           std::span<const Solver> solvers, const PlanKey& key,
                                           bool own_search) {
  const std::string chain = solver_chain(recipe);
  const auto names = [&](std::string_view word) { return chain.find(word) != std::string::npos; };
  // Where an adapter has cut the problem, the recipe is only that of the first piece.
  const bool has_pieces = names("split(") || names("in_place");
  std::vector<Solver> asked;
  bool open = own_search || has_pieces;
  for (const Solver& solver : solvers) {
    const bool named = names(solver.name);
    open &= !named || solver.kind != Solver::Kind::vendor;
    if (named || solver.kind == Solver::Kind::empty ||
        (has_pieces && solver.kind != Solver::Kind::vendor)) {
      asked.push_back(solver);
    }
  }
  auto candidates = ranked(
      gather_offers(asked, key.problem, key.device, key.policy, open ? "" : options_of(recipe)));
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return solver_chain(candidate.recipe) != chain;
  });
  return candidates;
}

/// The recipe was tuned for another size, so its tile may not be offered here, or may suit this
/// size badly. In that case the other candidates of the same solver chain come first.
std::vector<Candidate> candidates_like(const std::string& recipe, std::span<const Solver> solvers,
                                       const PlanKey& key) {
  std::vector<Candidate> candidates =
      candidates_of_chain(recipe, solvers, key, /*own_search=*/true);
  const auto unsuitable = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return each.cost > kBorrowedCostRatio * candidates.front().cost;
  });
  std::stable_partition(candidates.begin(), unsuitable,
                        [&](const Candidate& each) { return each.recipe == recipe; });
  return candidates;
}

PlanPointer first_ready(std::vector<Candidate> candidates, const PlanKey& key) {
  std::erase_if(candidates, std::mem_fn(&Candidate::compiles));
  return first_buildable(candidates, key);
}

}  // namespace

PlanPointer rebuild(const std::string& recipe, std::span<const Solver> solvers,
                    const PlanKey& key) {
  const std::vector<Candidate> candidates =
      candidates_of_chain(recipe, solvers, key, /*own_search=*/false);
  const auto same = std::ranges::find(candidates, recipe, &Candidate::recipe);
  return same != candidates.end() ? try_build(*same, key) : nullptr;
}

PlanPointer borrow(const TuningRecord& record, std::span<const Solver> solvers, const PlanKey& key,
                   bool no_compile) {
  const std::vector<Candidate> candidates = candidates_like(record.recipe, solvers, key);
  if (no_compile) {
    if (PlanPointer plan = first_ready(candidates, key)) return plan;
    if (record.fallback != record.recipe) {
      if (PlanPointer plan = first_ready(candidates_like(record.fallback, solvers, key), key)) {
        return plan;
      }
    }
  }
  return first_buildable(candidates, key);
}

}  // namespace faltung
