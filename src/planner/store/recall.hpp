// From a stored recipe to a plan, for its own problem or for another size of it.
#pragma once

#include <span>

#include "planner/offers/build.hpp"
#include "planner/store/store.hpp"

namespace faltung {

/// A stored recipe is only a hint: it is followed just as far as the solvers offer it again now,
/// and else gives null.
PlanPointer rebuild(const std::string& recipe, std::span<const Solver> solvers, const PlanKey& key);

/// The candidates of the recipe's solver chain for another size, the likeliest first.
std::vector<Candidate> candidates_like(const std::string& recipe, std::span<const Solver> solvers,
                                       const PlanKey& key);

/// What a store has to say about a problem.
struct Recollection {
  std::vector<Candidate> candidates;  ///< The likeliest first. Empty if it must be tuned.
  bool is_borrowed = false;           ///< From another size.
  bool is_hasty =
      false;  ///< Fit for a stopgap: a search may find a tile that suits this size better.
};

/// Follows a result in the folder that holds for this very problem.
Recollection recall_from_disk(TuningStore& store, const TuningKey& tuning_key,
                              std::span<const Solver> solvers, const PlanKey& key);
/// Follows the problem's own result, or else that of a similar size.
Recollection recall(TuningStore& store, const TuningKey& tuning_key,
                    std::span<const Solver> solvers, const PlanKey& key, bool in_haste = false);

}  // namespace faltung
