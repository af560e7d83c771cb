#include "planner/verify/cross_check.hpp"

#include <algorithm>
#include <set>

#include "problem/accuracy.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {

namespace {

/// The check is there to catch wrong kernels, which are far off.
constexpr double kMinTolerance = 1e-3;

bool agree(const Timing& a, const Timing& b) {
  const auto bound = [](const Plan& plan) {
    return error_bound(plan.problem().dtype, plan.traits());
  };
  const double looser = std::max(bound(*a.built.plan), bound(*b.built.plan));
  return relative_error(a.measurement.sample, b.measurement.sample) <=
         std::max(kBoundsApart * looser, kMinTolerance);
}

/// The timing that most solvers agree with. A solver has one vote, since its variants share their
/// faults; and a tie goes to faltung's own kernels, which its tests have checked.
const Timing& consensus_of(const std::vector<Timing>& timings) {
  const auto trust = [&](const Timing& timing) {
    std::set<std::string_view> solvers;
    for (const Timing& other : timings) {
      if (agree(other, timing)) solvers.insert(other.built.solver);
    }
    return std::pair(solvers.size(), !timing.built.plan->traits().vendor);
  };
  return *std::max_element(timings.begin(), timings.end(),
                           [&](const auto& a, const auto& b) { return trust(a) < trust(b); });
}

}  // namespace

void cross_check(std::vector<Timing>& timings) {
  if (timings.empty()) return;
  const Timing consensus = consensus_of(timings);
  std::erase_if(timings, [&](const Timing& timing) {
    if (timing.built.plan == consensus.built.plan || agree(timing, consensus)) return false;
    const Plan& plan = *timing.built.plan;
    warn(concat("dropping ", plan.recipe(), ", whose result disagrees with that of ",
                consensus.built.plan->recipe(), " on \"", to_string(plan.problem()), '"'));
    return true;
  });
}

}  // namespace faltung
