// From a stored recipe to a plan, for its own problem or for another size of it.
#pragma once

#include <span>

#include "planner/offers/build.hpp"
#include "planner/store/record.hpp"

namespace faltung {

/// A stored recipe is only a hint: it is followed just as far as the solvers offer it again now,
/// and else gives null.
PlanPointer rebuild(const std::string& recipe, std::span<const Solver> solvers, const PlanKey& key);
/// The same for another size's result. With `no_compile`, nothing is compiled if a kernel of the
/// winner's solver chain, or of the fallback's, is ready.
PlanPointer borrow(const TuningRecord& record, std::span<const Solver> solvers, const PlanKey& key,
                   bool no_compile);

}  // namespace faltung
