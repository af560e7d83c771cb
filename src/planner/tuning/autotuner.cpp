#include "planner/tuning/autotuner.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "planner/apart.hpp"
#include "planner/offers/build.hpp"
#include "planner/offers/recipe.hpp"
#include "planner/verify/cross_check.hpp"

namespace faltung {

/// How far a search goes. A candidate whose estimate is beyond one of the ratios is not timed.
struct Effort {
  double cost_ratio;      ///< To the best estimate of all.
  double compiled_ratio;  ///< To the best own kernel's, for one that takes a compilation.
  double measured_ratio;  ///< To the vendors' best time, for one that takes a compilation.
  double detour_ratio;    ///< To a vendor's best estimate, for its other solver chains.
  int per_chain;          ///< Candidates timed for each chain of adapters and solver.
  double seconds;         ///< For timing one solver's candidates.
  /// If not zero, a solver's runners-up are compiled only after its favourite has done well: one
  /// for each so many seconds that the pass takes.
  double seconds_per_runner_up = 0;
};

namespace {

constexpr Effort kMeasure{.cost_ratio = 4,
                          .compiled_ratio = 1.5,
                          .measured_ratio = 1.1,
                          .detour_ratio = 2,
                          .per_chain = 10,
                          .seconds = 1};
/// A whole model's kernels compile at once then, and a runner-up gains a few percent of its pass.
constexpr Effort kBackground = [] {
  Effort effort = kMeasure;
  effort.compiled_ratio = 1.3;
  effort.seconds_per_runner_up = 50e-6;
  return effort;
}();
constexpr Effort kExhaustive{.cost_ratio = 100,
                             .compiled_ratio = 100,
                             .measured_ratio = 100,
                             .detour_ratio = 100,
                             .per_chain = 256,
                             .seconds = 60};
/// A candidate that was left out is timed after all if its estimate is this far below the best
/// time.
constexpr double kSurprise = 2;
constexpr std::size_t kMaxChallengers = 3;
/// A favourite has done well if it is at most this far behind the best time.
constexpr double kWithinReach = 1.15;

const Effort& effort_of(Search search) {
  if (search == Search::background) return kBackground;
  return search == Search::exhaustive ? kExhaustive : kMeasure;
}

template <class Counts>
double best_time_among(std::span<const Timing> timings, const Counts& counts) {
  double best = std::numeric_limits<double>::infinity();
  for (const auto& [built, measurement, spent] : timings) {
    if (counts(built)) best = std::min(best, measurement.seconds);
  }
  return best;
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
    // An own solver's estimates can tell which copy would pay, but not that it beats the solver
    // alone. A vendor's are too rough for either.
    if (chain != solver_chain(best.recipe) && chain != candidate.solver &&
        !(candidate.traits.vendor && candidate.cost <= effort.detour_ratio * best.cost)) {
      continue;
    }
    const int rank = taken[chain]++;
    // A long list is worth compiling only from a solver that a usual search would time.
    const bool is_far = candidate.cost > kMeasure.cost_ratio * candidates.front().cost;
    if (rank < (is_far ? kMeasure.per_chain : effort.per_chain)) by_rank.emplace(rank, &candidate);
  }
  std::vector<Candidate> list;
  for (const auto& [rank, candidate] : by_rank) list.push_back(*candidate);
  return list;
}

}  // namespace

Autotuner::Autotuner(std::vector<Candidate> candidates, PlanKey key, Search search,
                     TaskGroup& tasks)
    : key_(std::move(key)),
      effort_(effort_of(search)),
      tasks_(tasks),
      candidates_(std::move(candidates)) {
  std::set<std::string> solvers;
  for (Candidate& candidate : short_list(candidates_, effort_)) {
    const bool is_favourite = solvers.insert(candidate.solver).second;
    const bool waits = candidate.compiles && !is_favourite && effort_.seconds_per_runner_up > 0;
    (waits ? runners_up_ : untried_).push_back(std::move(candidate));
  }
  const auto ready = std::ranges::find(candidates_, false, &Candidate::compiles);
  tasks_.set_priority(ready != candidates_.end() ? ready->cost : 0);
  start_builds();
}

bool Autotuner::can_advance() const {
  return std::ranges::all_of(builds_, is_ready<BuiltCandidate>);
}

bool Autotuner::advance(Turn& turn) {
  for (auto& build : std::exchange(builds_, {})) {
    if (BuiltCandidate built = build.get(); built.plan) built_.push_back(std::move(built));
  }
  if (candidates_.size() == 1 && built_.size() == 1 && !candidates_.front().variants) {
    timings_.push_back({built_.front()});  // It wins without a run.
    return true;
  }
  if (!built_.empty()) time_candidates(built_, timings_, effort_.seconds, turn);
  if (!timings_.empty()) tasks_.set_priority(best_time(timings_));
  return built_.empty() && !start_builds();
}

PlanPointer Autotuner::winner() {
  cross_check(timings_);
  return pick_fastest(timings_);
}

bool Autotuner::start_builds() {
  const auto start = [&](const Candidate& candidate) {
    builds_.push_back(tasks_.run([candidate, key = key_] {
      return BuiltCandidate{try_build(candidate, key), candidate.solver};
    }));
  };
  const auto ready = std::ranges::stable_partition(untried_, &Candidate::compiles);
  std::ranges::for_each(ready, start);
  untried_.erase(ready.begin(), ready.end());
  if (!builds_.empty()) return true;

  // Two tuned passes set the bar for one kernel, as the vendors do for any.
  const double vendors_time = best_time_among(timings_, [](const BuiltCandidate& built) {
    return built.plan->traits().vendor || runs_apart(*built.plan);
  });
  for (const Candidate& candidate : std::exchange(untried_, {})) {
    if (candidate.cost <= effort_.measured_ratio * vendors_time) start(candidate);
  }
  if (builds_.empty()) std::ranges::for_each(take_runners_up(), start);
  if (builds_.empty() && !std::exchange(challenged_, true)) {
    for (const Candidate& candidate : challengers()) start(candidate);
  }
  if (builds_.empty() && !std::exchange(varied_, true))
    std::ranges::for_each(variants_of_leader(), start);
  return !builds_.empty();
}

/// Those that are worth their compilation. It gives them only once.
std::vector<Candidate> Autotuner::take_runners_up() {
  const double best = best_time(timings_);
  std::vector<Candidate> worthy;
  for (Candidate& candidate : std::exchange(runners_up_, {})) {
    if (static_cast<double>(worthy.size() + 1) * effort_.seconds_per_runner_up > best) break;
    const double its_solvers = best_time_among(
        timings_, [&](const BuiltCandidate& built) { return built.solver == candidate.solver; });
    if (its_solvers <= kWithinReach * best) worthy.push_back(std::move(candidate));
  }
  return worthy;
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

/// Those that have not been timed.
std::vector<Candidate> Autotuner::variants_of_leader() const {
  if (timings_.empty()) return {};
  const auto leader =
      std::ranges::find(candidates_, pick_fastest(timings_)->recipe(), &Candidate::recipe);
  if (!leader->variants) return {};
  std::vector<Candidate> variants = leader->variants();
  for (const Timing& timing : timings_) {
    std::erase_if(variants, [&](const Candidate& variant) {
      return variant.recipe == timing.built.plan->recipe();
    });
  }
  return variants;
}

}  // namespace faltung
