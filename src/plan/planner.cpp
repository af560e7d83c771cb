// The planner: from the solvers' candidates to one plan, by estimate or by measurement.
#include "faltung/planner.hpp"

#include <algorithm>
#include <chrono>
#include <future>
#include <limits>
#include <map>
#include <mutex>

#include "core/backend.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "plan/lru_cache.hpp"
#include "plan/measure.hpp"
#include "plan/offers.hpp"

namespace faltung {
namespace {

using PlanPointer = std::shared_ptr<const Plan>;

/// How far a search goes.
struct Effort {
  double cost_ratio;  ///< Candidates estimated at more than this times the best are not timed.
  int per_route;      ///< Candidates timed for each chain of adapters and solver.
  double seconds;     ///< No timing starts after this.
};
constexpr Effort kMeasure{.cost_ratio = 4, .per_route = 4, .seconds = 1};
constexpr Effort kExhaustive{.cost_ratio = 100, .per_route = 64, .seconds = 60};

struct Key {
  Problem problem;
  Device device;
  Policy policy;
  int threads = 0;

  bool operator==(const Key&) const = default;
};

/// Hashes what most often differs. Equality, which the compiler writes, decides.
struct KeyHash {
  std::size_t operator()(const Key& key) const {
    const Problem& problem = key.problem;
    auto hash = static_cast<std::size_t>(problem.pass);
    const auto mix = [&](auto... values) {
      ((hash = hash * 0x9e3779b97f4a7c15 + static_cast<std::size_t>(values)), ...);
    };
    mix(problem.dtype, problem.batch, problem.groups, problem.in_channels, problem.out_channels);
    for (const Axis& axis : problem.axes) mix(axis.in, axis.out, axis.kernel, axis.pad);
    mix(problem.x.channel, problem.x.outer, problem.y.channel, problem.y.outer);
    return hash;
  }
};

/// Null if the candidate cannot run, or needs more workspace than the policy gives.
PlanPointer try_build(const Candidate& candidate, const Key& key) {
  try {
    std::optional<Executable> executable = candidate.build();
    if (!executable || executable->workspace_size > key.policy.max_workspace) return nullptr;
    return std::make_shared<const Plan>(key.problem, key.device, candidate, std::move(*executable));
  } catch (const Error& error) {
    warn(
        concat("skipping ", candidate.recipe, " for ", to_string(key.problem), ": ", error.what()));
    return nullptr;
  }
}

PlanPointer choose_by_estimate(const std::vector<Candidate>& candidates, const Key& key) {
  for (const Candidate& candidate : candidates) {
    if (PlanPointer plan = try_build(candidate, key)) return plan;
  }
  return nullptr;
}

/// The candidates worth timing: each route's best first, so that a tight budget still sees all.
std::vector<Candidate> short_list(const std::vector<Candidate>& candidates, const Effort& effort) {
  std::multimap<int, const Candidate*> by_rank;
  std::map<std::string, int> taken;
  std::map<std::string, std::string> best_route;
  for (const Candidate& candidate : candidates) {
    if (candidate.cost > effort.cost_ratio * candidates.front().cost) break;
    const std::string route = candidate.recipe.substr(0, candidate.recipe.find('['));
    // An own solver's estimates can tell whether a copy would pay. Nothing tells that of a vendor.
    const bool is_best = best_route.try_emplace(candidate.solver, route).first->second == route;
    if (!is_best && !candidate.traits.vendor) continue;
    if (const int rank = taken[route]++; rank < effort.per_route) by_rank.emplace(rank, &candidate);
  }
  std::vector<Candidate> list;
  for (const auto& [rank, candidate] : by_rank) list.push_back(*candidate);
  return list;
}

std::vector<PlanPointer> build_in_parallel(const std::vector<Candidate>& candidates,
                                           const Key& key) {
  std::vector<std::future<PlanPointer>> builds;
  builds.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    builds.push_back(std::async([&] { return try_build(candidate, key); }));
  }
  std::vector<PlanPointer> plans;
  for (auto& build : builds) {
    if (PlanPointer plan = build.get()) plans.push_back(std::move(plan));
  }
  return plans;
}

/// Null if none could be timed.
PlanPointer fastest(const std::vector<PlanPointer>& plans, const Effort& effort,
                    const Context& context) {
  static std::mutex one_at_a_time;  // Two timings at once would spoil each other.
  const std::scoped_lock lock(one_at_a_time);
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(effort.seconds);

  Testbed testbed(plans.front()->problem(), plans.front()->device(), context);
  PlanPointer best;
  double best_seconds = std::numeric_limits<double>::infinity();
  for (const PlanPointer& plan : plans) {
    if (best && Clock::now() > deadline) break;
    try {
      const double seconds = testbed.time(*plan, best_seconds);
      log(concat("#   ", seconds * 1e6, " us  ", plan->recipe()));
      if (seconds < best_seconds) {
        best = plan;
        best_seconds = seconds;
      }
    } catch (const Error& error) {
      log(concat("#   skipped  ", plan->recipe(), ": ", error.what()));
    }
  }
  return best;
}

PlanPointer choose_by_measurement(const std::vector<Candidate>& candidates, const Key& key,
                                  const Context& context) {
  const Effort& effort = key.policy.search == Search::exhaustive ? kExhaustive : kMeasure;
  const std::vector<PlanPointer> plans = build_in_parallel(short_list(candidates, effort), key);
  if (plans.size() == 1) return plans.front();
  try {
    if (PlanPointer best = plans.empty() ? nullptr : fastest(plans, effort, context)) return best;
  } catch (const OutOfMemoryError& error) {
    log(concat("#   not timed: ", error.what()));
  }
  return choose_by_estimate(candidates, key);
}

[[noreturn]] void fail(const Key& key, const std::vector<Explanation>& offers) {
  std::string message =
      concat("no solver can run \"", to_string(key.problem), "\" on ", to_string(key.device), ':');
  for (const auto& [solver, offer] : offers) {
    message += concat("\n  ", solver, ": ",
                      offer.candidates.empty()
                          ? offer.refusal
                          : concat("no candidate could be built within a workspace of ",
                                   key.policy.max_workspace, " bytes"));
  }
  throw Error(message);
}

}  // namespace

struct Planner::State {
  State(std::vector<Solver> solvers, std::size_t capacity)
      : solvers(std::move(solvers)), plans(capacity) {}

  const std::vector<Solver> solvers;
  LruCache<Key, PlanPointer, KeyHash> plans;
};

Planner::Planner(std::vector<Solver> solvers, std::size_t capacity)
    : state_(std::make_unique<State>(std::move(solvers), capacity)) {}

Planner::~Planner() = default;

Planner& Planner::global() {
  // Never destroyed: at exit, the GPU libraries that its plans refer to may be gone already.
  static auto* const planner = new Planner();
  return *planner;
}

PlanPointer Planner::plan(const Problem& problem, Device device, const Policy& policy,
                          const Context& context) {
  Key key{canonical(problem), device, policy};
  if (policy.deterministic) key.policy.search = Search::estimate;
  if (key.policy.search != Search::estimate && device.kind == Device::Kind::cpu) {
    key.threads = context.threads;
  }
  if (auto cached = state_->plans.find(key)) return *cached;

  const bool measure = key.policy.search != Search::estimate;
  if (const Backend& backend = backend_of(device); measure && !backend.can_time(context)) {
    key.policy.search = Search::estimate;
    return plan(problem, device, key.policy, context);
  }

  const auto offers = gather_offers(state_->solvers, key.problem, device, policy);
  const std::vector<Candidate> candidates = ranked(offers);
  const PlanPointer chosen = measure ? choose_by_measurement(candidates, key, context)
                                     : choose_by_estimate(candidates, key);
  if (!chosen) fail(key, offers);
  if (logging()) log(concat(to_string(key.problem), "  # ", chosen->recipe()));
  return state_->plans.insert(key, chosen);
}

std::vector<Explanation> Planner::explain(const Problem& problem, Device device,
                                          const Policy& policy) const {
  return gather_offers(state_->solvers, canonical(problem), device, policy);
}

std::size_t Planner::cached_plans() const { return state_->plans.size(); }

void Planner::clear() { state_->plans.clear(); }

}  // namespace faltung
