#include "planner/store/recall.hpp"

#include <algorithm>

#include "backends/cpu/tiles/tiling.hpp"
#include "planner/offers/offers.hpp"
#include "planner/store/validity.hpp"

namespace faltung {
namespace {

/// A borrowed recipe comes first if its estimate is within this of the best on the same solver
/// chain.
constexpr double kBorrowedCostRatio = 1.5;
/// A kernel that is ready comes before one that compiles, if its estimate is within this.
constexpr double kReadyCostRatio = 1.2;

enum class Ask : std::uint8_t {
  exactly,   ///< For the recipe's options.
  in_haste,  ///< For what is nearest to them.
  openly,    ///< faltung's own solvers for their usual list, and the vendors exactly.
};

/// Only the solvers that a recipe names are asked.
std::vector<Candidate> candidates_of_chain(const std::string& recipe,
                                           std::span<const Solver> solvers, const PlanKey& key,
                                           Ask ask) {
  const std::string chain = solver_chain(recipe);
  const auto names = [&](std::string_view word) { return chain.find(word) != std::string::npos; };
  // Where an adapter has cut the problem, the recipe is only that of the first piece.
  const bool has_pieces =
      names("split(") || names("in_place") || names("history(") || names("passes(");
  std::vector<Solver> asked;
  bool open = ask == Ask::openly || has_pieces;
  for (const Solver& solver : solvers) {
    const bool named = names(solver.name);
    open &= !named || solver.kind != Solver::Kind::vendor;
    if (named || solver.kind == Solver::Kind::empty ||
        (has_pieces && solver.kind != Solver::Kind::vendor)) {
      asked.push_back(solver);
    }
  }
  auto candidates = ranked(gather_offers(asked, key.problem, key.device, key.policy,
                                         {open ? "" : options_of(recipe), ask == Ask::in_haste}));
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return ask != Ask::in_haste && solver_chain(candidate.recipe) != chain;
  });
  return candidates;
}

std::vector<Candidate> offered_again(const std::string& recipe, std::span<const Solver> solvers,
                                     const PlanKey& key) {
  auto candidates = candidates_of_chain(recipe, solvers, key, Ask::exactly);
  std::erase_if(candidates, [&](const Candidate& each) { return each.recipe != recipe; });
  return candidates;
}

/// faltung's own solvers for a GPU estimate thousands of tilings, which takes milliseconds.
bool has_long_search(const std::string& recipe, std::span<const Solver> solvers, Device device) {
  return device.kind != Device::Kind::cpu && std::ranges::any_of(solvers, [&](const Solver& each) {
           return each.kind == Solver::Kind::own &&
                  recipe.find(each.name + '[') != std::string::npos;
         });
}

/// A CPU's recipe may end in a tile, which serves one size only. The scheme before it serves all.
std::string scheme_of(const std::string& recipe, Device device) {
  const std::size_t tile = recipe.rfind(cpu::kTileOption);
  if (device.kind != Device::Kind::cpu || tile == std::string::npos) return recipe;
  return std::string(recipe).erase(tile, recipe.find(']', tile) - tile);
}

}  // namespace

PlanPointer rebuild(const std::string& recipe, std::span<const Solver> solvers,
                    const PlanKey& key) {
  return first_buildable(offered_again(recipe, solvers, key), key);
}

std::vector<Candidate> candidates_like(const std::string& recipe, std::span<const Solver> solvers,
                                       const PlanKey& key) {
  auto candidates = candidates_of_chain(recipe, solvers, key, Ask::openly);
  const double least = candidates.empty() ? 0 : candidates.front().cost;
  const std::string winner = scheme_of(recipe, key.device);
  // The recipe's tile may not be offered for this size, or may suit it badly.
  const auto is_the_winner = [&](const Candidate& each) {
    return each.recipe == winner && each.cost <= kBorrowedCostRatio * least;
  };
  std::ranges::stable_partition(candidates, is_the_winner);
  std::ranges::stable_partition(candidates, [&](const Candidate& each) {
    return !each.compiles && (is_the_winner(each) || each.cost <= kReadyCostRatio * least);
  });
  return candidates;
}

Recollection recall_from_disk(TuningStore& store, const TuningKey& tuning_key,
                              std::span<const Solver> solvers, const PlanKey& key) {
  for (const TuningKey& each : related_keys(tuning_key, store.solver_lists(tuning_key.device))) {
    std::optional<TuningRecord> record = store.on_disk(each, key.problem, key.policy.search);
    if (!record || has_new_rival(*record, solvers, key)) continue;
    if (auto candidates = offered_again(record->recipe, solvers, key); !candidates.empty()) {
      record->tuning_key = tuning_key;
      store.remember(*record);  // For other sizes to borrow.
      return {std::move(candidates)};
    }
  }
  return {};
}

Recollection recall(TuningStore& store, const TuningKey& tuning_key,
                    std::span<const Solver> solvers, const PlanKey& key, bool in_haste) {
  const std::optional<TuningRecord> record = store.find(tuning_key, key.problem, key.policy);
  if (record && record->problem == key.problem) {
    return {offered_again(record->recipe, solvers, key)};
  }
  Recollection own = recall_from_disk(store, tuning_key, solvers, key);
  if (!own.candidates.empty() || !record) return own;
  if (in_haste && has_long_search(record->recipe, solvers, key.device)) {
    return {.candidates = candidates_of_chain(record->recipe, solvers, key, Ask::in_haste),
            .is_borrowed = true,
            .is_hasty = true};
  }
  return {candidates_like(record->recipe, solvers, key), /*is_borrowed=*/true};
}

}  // namespace faltung
