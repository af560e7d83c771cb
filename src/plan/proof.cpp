#include "plan/proof.hpp"

#include <set>

#include "core/backend.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "plan/accuracy.hpp"
#include "plan/answer.hpp"
#include "plan/offers.hpp"
#include "plan/stand_in.hpp"

namespace faltung {
namespace {

/// What the reference may spend on one plan, in multiply-adds of a few nanoseconds each.
constexpr double budget_for(Scrutiny scrutiny) { return scrutiny == Scrutiny::full ? 1e7 : 5e5; }

}  // namespace

PlanPointer choose_by_proof(const PlanPointer& favourite, std::span<const Solver> solvers,
                            const Key& key, Scrutiny scrutiny, const Context& context,
                            Interrupt& interrupt) {
  const std::string text = concat('"', to_string(key.problem), '"');
  if (!backend_of(key.device).can_time(context)) {
    throw UnsupportedError(
        concat("a new plan cannot be checked while a graph is being captured: ", text));
  }
  Key checked = key;
  checked.problem = stand_in_for(key.problem);
  const Answer answer(checked.problem, key.device, context, budget_for(scrutiny));
  const auto is_right = [&](const PlanPointer& plan) {
    const PlanPointer twin =
        checked == key ? plan : choose_as_before(plan->recipe(), solvers, checked);
    if (!twin) return false;
    const double error = answer.error_of(*twin);
    if (error <= kBoundsApart * error_bound(key.problem.dtype, twin->traits())) return true;
    // On a device where nothing works, every layer would say so for every kernel.
    warn_once(concat("off the reference on ", to_string(key.device)),
              concat("dropping ", plan->recipe(), ", which is off the reference by ", error, " on ",
                     text, ". FALTUNG_LOG=1 lists any further ones."));
    log(concat("#   off the reference by ", error, "  ", plan->recipe()));
    return false;
  };

  if (is_right(favourite)) return favourite;
  std::set<std::string> routes;
  for (const auto& other : ranked(gather_offers(solvers, key.problem, key.device, key.policy))) {
    if (other.recipe == favourite->recipe() || routes.contains(route_of(other.recipe))) continue;
    interrupt.poll();
    const PlanPointer plan = try_build(other, key);
    if (!plan) continue;
    if (is_right(plan)) return plan;
    routes.insert(route_of(other.recipe));
  }
  throw Error(concat("no plan agrees with the reference on ", text));
}

}  // namespace faltung
