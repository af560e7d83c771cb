// Where a stored result holds.
#pragma once

#include <span>
#include <vector>

#include "faltung/planner.hpp"
#include "planner/key.hpp"
#include "planner/store/record.hpp"

namespace faltung {

TuningKey tuning_key_of(std::span<const Solver> solvers, const PlanKey& key,
                        const Context& context);

/// The key, and then those whose results may hold under it too: with math that allows more, or with
/// any of these lists of solvers. A winner there that is still on offer here would win here too,
/// unless `has_new_rival`.
std::vector<TuningKey> related_keys(const TuningKey& tuning_key, std::vector<std::string> lists);

/// Whether some solver that takes the problem was not in the result's race, or has changed since.
/// A patch release of a solver's library is no change.
bool has_new_rival(const TuningRecord& record, std::span<const Solver> solvers, const PlanKey& key);

}  // namespace faltung
