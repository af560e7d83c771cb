#include "plan/contest.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "plan/choose.hpp"
#include "plan/offers.hpp"

namespace faltung {
namespace {

/// How far a search goes. A candidate whose estimate is beyond one of the ratios is not timed.
struct Effort {
  double cost_ratio;      ///< To the best estimate of all.
  double compiled_ratio;  ///< To the best own kernel's, for one that takes a compilation.
  double reserve_ratio;   ///< To the first heat's best time, for one that takes a compilation.
  double detour_ratio;    ///< To a vendor's best estimate, for its other routes.
  int per_route;          ///< Candidates timed for each chain of adapters and solver.
  double seconds;         ///< No timing starts this long after the start of its heat.
};
constexpr Effort kMeasure{.cost_ratio = 4,
                          .compiled_ratio = 1.5,
                          .reserve_ratio = 1.1,
                          .detour_ratio = 2,
                          .per_route = 10,
                          .seconds = 1};
constexpr Effort kExhaustive{.cost_ratio = 100,
                             .compiled_ratio = 100,
                             .reserve_ratio = 100,
                             .detour_ratio = 100,
                             .per_route = 64,
                             .seconds = 60};
/// With an estimate this far ahead of every vendor's, a candidate is compiled at once.
constexpr double kClearLead = 2.5;
/// A candidate that was left out is timed after all if its estimate is this far below the best
/// time.
constexpr double kSurprise = 2;
constexpr std::size_t kMostChallengers = 3;

const Effort& effort_of(const Key& key) {
  return key.policy.search == Search::exhaustive ? kExhaustive : kMeasure;
}

/// The candidates worth timing: each route's best first, so that a tight budget still sees all.
std::vector<Candidate> short_list(std::span<const Candidate> candidates, const Effort& effort) {
  const auto own =
      std::ranges::find(candidates, false, [](const Candidate& c) { return c.traits.vendor; });
  std::multimap<int, const Candidate*> by_rank;
  std::map<std::string, int> taken;
  std::map<std::string, const Candidate*> best_of;
  for (const Candidate& candidate : candidates) {
    if (candidate.cost > effort.cost_ratio * candidates.front().cost) break;
    if (candidate.compiles && own != candidates.end() &&
        candidate.cost > effort.compiled_ratio * own->cost) {
      continue;
    }
    const std::string route = route_of(candidate.recipe);
    const Candidate& best = *best_of.try_emplace(candidate.solver, &candidate).first->second;
    // An own solver's estimates can tell whether a copy would pay. A vendor's are too rough.
    if (route != route_of(best.recipe) &&
        !(candidate.traits.vendor && candidate.cost <= effort.detour_ratio * best.cost)) {
      continue;
    }
    if (const int rank = taken[route]++; rank < effort.per_route) by_rank.emplace(rank, &candidate);
  }
  std::vector<Candidate> list;
  for (const auto& [rank, candidate] : by_rank) list.push_back(*candidate);
  return list;
}

/// All but the vendors' ready kernels wait for the second heat, if there are two.
bool waits(const Candidate& candidate) { return candidate.compiles || !candidate.traits.vendor; }

}  // namespace

Contest::Contest(std::span<const Candidate> candidates, const Key& key, Interrupt& interrupt)
    : key_(key), interrupt_(interrupt), candidates_(candidates.begin(), candidates.end()) {
  std::vector<Candidate> first = short_list(candidates, effort_of(key));
  if (const auto vendor = std::ranges::find_if_not(candidates, waits);
      vendor != candidates.end() && std::ranges::all_of(first, waits) &&
      can_stand_by(vendor->cost, candidates.front().cost)) {
    standby_ = vendor->recipe;
  }

  const auto is_rival = [&](const Candidate& each) {
    return !waits(each) && each.cost < kClearLead * first.front().cost;
  };
  if (std::ranges::any_of(first, &Candidate::compiles) && std::ranges::any_of(first, is_rival)) {
    std::ranges::copy_if(first, std::back_inserter(reserve_), waits);
    std::erase_if(first, waits);
  }
  entrants_ = await(start(first));
}

void Contest::hold_first_heat(const Context& context) {
  if (candidates_.size() == 1 && entrants_.size() == 1) {
    finishers_.push_back({entrants_.front(), {}});  // It wins without a run.
    return;
  }
  hold(context);
  const double limit = effort_of(key_).reserve_ratio * best_time(finishers_);
  std::erase_if(reserve_,
                [&](const Candidate& each) { return each.compiles && each.cost > limit; });
  builds_ = start(reserve_);
}

Outcome Contest::hold_second_heat(const Context& context) {
  entrants_ = await(std::move(builds_));
  hold(context);
  entrants_ = await(start(challengers()));
  hold(context);
  Outcome outcome = judge(std::move(finishers_));
  if (!standby_.empty()) outcome.standby = standby_;
  return outcome;
}

Contest::Builds Contest::start(std::span<const Candidate> candidates) const {
  Builds builds;
  for (const Candidate& candidate : candidates) {
    builds.push_back(
        std::async(std::launch::async, [candidate, key = key_, &interrupt = interrupt_] {
          const auto build = [&] { return try_build(candidate, key); };
          return Entrant{candidate.compiles ? interrupt.unless_interrupted(build) : build(),
                         candidate.solver};
        }));
  }
  return builds;
}

/// Those that could be built.
std::vector<Entrant> Contest::await(Builds builds) const {
  const Stopwatch stopwatch;
  std::vector<Entrant> entrants;
  for (std::future<Entrant>& build : builds) {
    if (Entrant entrant = interrupt_.await(build); entrant.plan) {
      entrants.push_back(std::move(entrant));
    }
  }
  if (!builds.empty()) {
    log(concat("#   built ", entrants.size(), " in ", 1e3 * stopwatch.seconds(), " ms"));
  }
  return entrants;
}

/// The best of each solver that has not been timed, if its estimate promises far more.
std::vector<Candidate> Contest::challengers() const {
  std::vector<Candidate> challengers;
  if (finishers_.empty()) return challengers;
  std::set<std::string> seen;
  for (const Finisher& finisher : finishers_) seen.insert(finisher.entrant.solver);
  const double limit = best_time(finishers_) / kSurprise;
  for (const Candidate& candidate : candidates_) {
    if (candidate.cost >= limit || challengers.size() == kMostChallengers) break;
    if (seen.insert(candidate.solver).second) challengers.push_back(candidate);
  }
  return challengers;
}

void Contest::hold(const Context& context) {
  if (entrants_.empty()) return;
  try {
    race(entrants_, effort_of(key_).seconds, context, interrupt_, finishers_);
  } catch (const OutOfMemoryError& error) {
    log(concat("#   not timed: ", error.what()));
    reserve_.clear();
  }
}

}  // namespace faltung
