#include "planner/tuning/autotuner.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "planner/offers/build.hpp"
#include "planner/offers/recipe.hpp"
#include "planner/verify/cross_check.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// How far a search goes. A candidate whose estimate is beyond one of the ratios is not timed.
struct Effort {
  double cost_ratio;      ///< To the best estimate of all.
  double compiled_ratio;  ///< To the best own kernel's, for one that takes a compilation.
  double deferred_ratio;  ///< To the first round's best time, for one that takes a compilation.
  double detour_ratio;    ///< To a vendor's best estimate, for its other solver chains.
  int per_chain;          ///< Candidates timed for each chain of adapters and solver.
  double seconds;         ///< No timing starts this long after the start of its round.
};
constexpr Effort kMeasure{.cost_ratio = 4,
                          .compiled_ratio = 1.5,
                          .deferred_ratio = 1.1,
                          .detour_ratio = 2,
                          .per_chain = 10,
                          .seconds = 1};
constexpr Effort kExhaustive{.cost_ratio = 100,
                             .compiled_ratio = 100,
                             .deferred_ratio = 100,
                             .detour_ratio = 100,
                             .per_chain = 64,
                             .seconds = 60};
/// With an estimate this far ahead of every vendor's, a candidate is compiled at once.
constexpr double kClearLead = 2.5;
/// A candidate that was left out is timed after all if its estimate is this far below the best
/// time.
constexpr double kSurprise = 2;
constexpr std::size_t kMaxChallengers = 3;

const Effort& effort_of(const PlanKey& key) {
  return key.policy.search == Search::exhaustive ? kExhaustive : kMeasure;
}

/// The candidates worth timing: each solver chain's best first, so that a tight budget still sees
/// all.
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
    const std::string chain = solver_chain(candidate.recipe);
    const Candidate& best = *best_of.try_emplace(candidate.solver, &candidate).first->second;
    // An own solver's estimates can tell whether a copy would pay. A vendor's are too rough.
    if (chain != solver_chain(best.recipe) &&
        !(candidate.traits.vendor && candidate.cost <= effort.detour_ratio * best.cost)) {
      continue;
    }
    if (const int rank = taken[chain]++; rank < effort.per_chain) by_rank.emplace(rank, &candidate);
  }
  std::vector<Candidate> list;
  for (const auto& [rank, candidate] : by_rank) list.push_back(*candidate);
  return list;
}

/// All but the vendors' ready kernels wait for the second round, if there are two.
bool waits(const Candidate& candidate) { return candidate.compiles || !candidate.traits.vendor; }

}  // namespace

Autotuner::Autotuner(std::span<const Candidate> candidates, const PlanKey& key,
                     Interrupt& interrupt)
    : key_(key), interrupt_(interrupt), candidates_(candidates.begin(), candidates.end()) {
  std::vector<Candidate> first = short_list(candidates, effort_of(key));
  if (const auto vendor = std::ranges::find_if_not(candidates, waits);
      vendor != candidates.end() && std::ranges::all_of(first, waits) &&
      can_be_fallback(vendor->cost, candidates.front().cost)) {
    fallback_ = vendor->recipe;
  }

  const auto is_rival = [&](const Candidate& each) {
    return !waits(each) && each.cost < kClearLead * first.front().cost;
  };
  if (std::ranges::any_of(first, &Candidate::compiles) && std::ranges::any_of(first, is_rival)) {
    std::ranges::copy_if(first, std::back_inserter(deferred_), waits);
    std::erase_if(first, waits);
  }
  built_ = await(start(first));
}

void Autotuner::run_first_round(const Context& context) {
  if (candidates_.size() == 1 && built_.size() == 1) {
    timings_.push_back({built_.front(), {}});  // It wins without a run.
    return;
  }
  time_built(context);
  const double limit = effort_of(key_).deferred_ratio * best_time(timings_);
  std::erase_if(deferred_,
                [&](const Candidate& each) { return each.compiles && each.cost > limit; });
  builds_ = start(deferred_);
}

Outcome Autotuner::run_second_round(const Context& context) {
  built_ = await(std::move(builds_));
  time_built(context);
  built_ = await(start(challengers()));
  time_built(context);
  cross_check(timings_);
  Outcome outcome = pick_fastest(std::move(timings_));
  if (!fallback_.empty()) outcome.fallback = fallback_;
  return outcome;
}

Autotuner::Builds Autotuner::start(std::span<const Candidate> candidates) const {
  Builds builds;
  for (const Candidate& candidate : candidates) {
    builds.push_back(
        std::async(std::launch::async, [candidate, key = key_, &interrupt = interrupt_] {
          const auto build = [&] { return try_build(candidate, key); };
          return BuiltCandidate{candidate.compiles ? interrupt.unless_interrupted(build) : build(),
                                candidate.solver};
        }));
  }
  return builds;
}

/// Those that could be built.
std::vector<BuiltCandidate> Autotuner::await(Builds builds) const {
  const Stopwatch stopwatch;
  std::vector<BuiltCandidate> built_candidates;
  for (std::future<BuiltCandidate>& build : builds) {
    if (BuiltCandidate built = interrupt_.await(build); built.plan) {
      built_candidates.push_back(std::move(built));
    }
  }
  if (!builds.empty()) {
    log(concat("#   built ", built_candidates.size(), " in ", 1e3 * stopwatch.seconds(), " ms"));
  }
  return built_candidates;
}

/// The best of each solver that has not been timed, if its estimate promises far more.
std::vector<Candidate> Autotuner::challengers() const {
  std::vector<Candidate> challengers;
  if (timings_.empty()) return challengers;
  std::set<std::string> seen;
  for (const Timing& timing : timings_) seen.insert(timing.built.solver);
  const double limit = best_time(timings_) / kSurprise;
  for (const Candidate& candidate : candidates_) {
    if (candidate.cost >= limit || challengers.size() == kMaxChallengers) break;
    if (seen.insert(candidate.solver).second) challengers.push_back(candidate);
  }
  return challengers;
}

void Autotuner::time_built(const Context& context) {
  if (built_.empty()) return;
  try {
    time_candidates(built_, effort_of(key_).seconds, context, interrupt_, timings_);
  } catch (const OutOfMemoryError& error) {
    log(concat("#   not timed: ", error.what()));
    deferred_.clear();
  }
}

}  // namespace faltung
