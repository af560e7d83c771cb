#include "planner/verify/first_verified.hpp"

#include <set>

#include "backends/backend.hpp"
#include "planner/offers/offers.hpp"
#include "planner/stand_in.hpp"
#include "planner/verify/reference_check.hpp"
#include "problem/accuracy.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// What the reference may spend on one plan, in multiply-adds of a few nanoseconds each.
constexpr double budget_for(CheckDepth depth) { return depth == CheckDepth::full ? 1e7 : 5e5; }

}  // namespace

PlanPointer first_verified(const PlanPointer& chosen, std::span<const Solver> solvers,
                           const PlanKey& key, CheckDepth depth, const Context& context,
                           Interrupt& interrupt) {
  if (backend_of(key.device).is_tested()) return chosen;
  const std::string text = concat('"', to_string(key.problem), '"');
  PlanKey checked = key;
  checked.problem = stand_in_for(key.problem);
  const ReferenceCheck check(checked.problem, key.device, context, budget_for(depth));
  const auto is_right = [&](const PlanPointer& plan) {
    const PlanPointer twin = checked == key ? plan : rebuild(plan->recipe(), solvers, checked);
    if (!twin) return false;
    const double error = check.error_of(*twin);
    if (error <= kBoundsApart * error_bound(key.problem.dtype, twin->traits())) return true;
    // On a device where nothing works, every layer would say so for every kernel.
    warn_once(concat("off the reference on ", to_string(key.device)),
              concat("dropping ", plan->recipe(), ", which is off the reference by ", error, " on ",
                     text, ". FALTUNG_LOG=1 lists any further ones."));
    log(concat("#   off the reference by ", error, "  ", plan->recipe()));
    return false;
  };

  if (is_right(chosen)) return chosen;
  std::set<std::string> chains;
  for (const auto& other : ranked(gather_offers(solvers, key.problem, key.device, key.policy))) {
    if (other.recipe == chosen->recipe() || chains.contains(solver_chain(other.recipe))) continue;
    interrupt.poll();
    const PlanPointer plan = try_build(other, key);
    if (!plan) continue;
    if (is_right(plan)) return plan;
    chains.insert(solver_chain(other.recipe));
  }
  throw Error(concat("no plan agrees with the reference on ", text));
}

}  // namespace faltung
