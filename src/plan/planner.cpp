// The planner: from the solvers' candidates to one plan, by estimate, memory or measurement.
#include "faltung/planner.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <map>

#include "core/backend.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "plan/accuracy.hpp"
#include "plan/answer.hpp"
#include "plan/lru_cache.hpp"
#include "plan/offers.hpp"
#include "plan/race.hpp"
#include "plan/store.hpp"

namespace faltung {
namespace {

using PlanPointer = std::shared_ptr<const Plan>;

/// How far a search goes.
struct Effort {
  double cost_ratio;  ///< Candidates estimated at more than this times the best are not timed.
  /// The same among a GPU's own kernels, whose estimates are closer, and which each take a
  /// compilation.
  double compiled_ratio;
  int per_route;   ///< Candidates timed for each chain of adapters and solver.
  double seconds;  ///< No timing starts after this.
};
constexpr Effort kMeasure{.cost_ratio = 4, .compiled_ratio = 1.5, .per_route = 10, .seconds = 1};
constexpr Effort kExhaustive{
    .cost_ratio = 100, .compiled_ratio = 100, .per_route = 64, .seconds = 60};
/// A relative's recipe is kept while its estimate is within this of the best on the same route.
constexpr double kBorrowedCostRatio = 1.5;
/// A borrowed plan that takes this many seconds to build is a stall, as when it compiles. After a
/// few, sizes evidently keep changing, and the standby recipes are borrowed instead.
constexpr double kStallSeconds = 0.1;
constexpr int kMostStalls = 4;
/// What the reference may spend on checking one plan, which is about a second.
constexpr double kCheckedMultiplyAdds = 2e8;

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

/// A recipe's chain of adapters and its solver, without the solver's options.
std::string route_of(const std::string& recipe) { return recipe.substr(0, recipe.find('[')); }

/// The candidates worth timing: each route's best first, so that a tight budget still sees all.
std::vector<Candidate> short_list(const std::vector<Candidate>& candidates, const Effort& effort,
                                  Device device) {
  const auto own =
      std::ranges::find(candidates, false, [](const Candidate& c) { return c.traits.vendor; });
  const bool compiles = device.kind != Device::Kind::cpu;
  std::multimap<int, const Candidate*> by_rank;
  std::map<std::string, int> taken;
  std::map<std::string, std::string> best_route;
  for (const Candidate& candidate : candidates) {
    if (candidate.cost > effort.cost_ratio * candidates.front().cost) break;
    if (compiles && !candidate.traits.vendor && candidate.cost > effort.compiled_ratio * own->cost)
      continue;
    const std::string route = route_of(candidate.recipe);
    // An own solver's estimates can tell whether a copy would pay. Nothing tells that of a vendor.
    const bool is_best = best_route.try_emplace(candidate.solver, route).first->second == route;
    if (!is_best && !candidate.traits.vendor) continue;
    if (const int rank = taken[route]++; rank < effort.per_route) by_rank.emplace(rank, &candidate);
  }
  std::vector<Candidate> list;
  for (const auto& [rank, candidate] : by_rank) list.push_back(*candidate);
  return list;
}

std::vector<Entrant> build_in_parallel(const std::vector<Candidate>& candidates, const Key& key) {
  std::vector<std::future<PlanPointer>> builds;
  builds.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    builds.push_back(std::async([&] { return try_build(candidate, key); }));
  }
  std::vector<Entrant> entrants;
  for (std::size_t i = 0; i < builds.size(); ++i) {
    if (PlanPointer plan = builds[i].get()) entrants.push_back({plan, candidates[i].solver});
  }
  return entrants;
}

/// No winner if none could be built, or if there was no memory to time them in.
Outcome choose_by_measurement(const std::vector<Candidate>& candidates, const Key& key,
                              const Context& context) {
  const Effort& effort = key.policy.search == Search::exhaustive ? kExhaustive : kMeasure;
  const Stopwatch stopwatch;
  const std::vector<Entrant> entrants =
      build_in_parallel(short_list(candidates, effort, key.device), key);
  log(concat("#   built ", entrants.size(), " in ", 1e3 * stopwatch.seconds(), " ms"));
  if (entrants.empty()) return {};
  if (entrants.size() == 1) return {entrants.front().plan, entrants.front().plan->recipe()};
  try {
    return race(entrants, effort.seconds, context);
  } catch (const OutOfMemoryError& error) {
    log(concat("#   not timed: ", error.what()));
    return {};
  }
}

/// A stored result is only a hint: it is followed just as far as the solvers offer it again now.
/// Only those that it names are asked, which is what makes a warm start and a new size quick.
PlanPointer choose_as_before(const Tuning& tuning, std::vector<Solver> solvers, const Key& key) {
  const std::string route = route_of(tuning.recipe);
  std::erase_if(solvers, [&](const Solver& solver) {
    return solver.kind != Solver::Kind::empty && route.find(solver.name) == std::string::npos;
  });
  auto candidates = ranked(gather_offers(solvers, key.problem, key.device, key.policy));
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return route_of(candidate.recipe) != route; });
  const auto same = std::find_if(candidates.begin(), candidates.end(), [&](const auto& candidate) {
    return candidate.recipe == tuning.recipe;
  });
  if (tuning.problem == key.problem) {
    return same != candidates.end() ? try_build(*same, key) : nullptr;
  }

  // A relative's tile may not be offered at this size, or not suit it. Its route still does.
  if (same != candidates.end() && same->cost <= kBorrowedCostRatio * candidates.front().cost) {
    std::rotate(candidates.begin(), same, same + 1);
  }
  return choose_by_estimate(candidates, key);
}

/// For a device that is not proven: the favourite if it agrees with the reference, or else the
/// cheapest candidate that does. Throws Error if none does, or if nothing can be run now.
PlanPointer choose_by_proof(const PlanPointer& favourite, std::span<const Solver> solvers,
                            const Key& key, const Context& context) {
  const std::string text = concat('"', to_string(key.problem), '"');
  if (!backend_of(key.device).can_time(context)) {
    throw Error(concat("a new plan cannot be checked while a graph is being captured: ", text));
  }
  const Answer answer(key.problem, key.device, context, kCheckedMultiplyAdds);
  const auto is_right = [&](const Plan& plan) {
    const double error = answer.error_of(plan);
    if (error <= kBoundsApart * error_bound(key.problem.dtype, plan.traits())) return true;
    warn(concat("dropping ", plan.recipe(), ", which is off the reference by ", error, " on ",
                text));
    return false;
  };
  if (is_right(*favourite)) return favourite;
  for (const auto& other : ranked(gather_offers(solvers, key.problem, key.device, key.policy))) {
    if (other.recipe == favourite->recipe()) continue;
    if (PlanPointer plan = try_build(other, key); plan && is_right(*plan)) return plan;
  }
  throw Error(concat("no plan agrees with the reference on ", text));
}

Setting setting_of(std::span<const Solver> solvers, const Key& key, const Context& context) {
  const auto& [problem, device, policy, threads] = key;
  std::vector<std::string> field;
  for (const Solver& solver : solvers) {
    if (solver.kind == Solver::Kind::adapter) continue;
    if (!reason_not_to_ask(solver, problem, device, policy).empty()) continue;
    try {
      const std::string library = solver.library ? concat(" (", solver.library(), ')') : "";
      field.push_back(concat(solver.name, '/', solver.revision, library));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without its library it takes no part.
    }
  }
  // Frameworks allow TF32 everywhere but in depthwise layers. With it left out where it does
  // nothing, one run of `faltung tune --tf32` serves all their layers.
  const bool depthwise =
      problem.groups > 1 && std::min(problem.in_channels, problem.out_channels) == 1;
  Math math = policy.math;
  math.tf32 = math.tf32 && problem.dtype == DType::f32 && !depthwise;
  return {backend_of(device).description(context), join(field, ", "), math, policy.max_workspace};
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
  /// The plan that an earlier race points to, or null.
  PlanPointer recall(const Setting& setting, const Key& key) {
    std::optional<Tuning> tuning = store.find(setting, key.problem, key.policy.search);
    if (!tuning) return nullptr;
    if (tuning->problem == key.problem) return choose_as_before(*tuning, solvers, key);

    if (stalls >= kMostStalls) tuning->recipe = tuning->standby;
    const Stopwatch stopwatch;
    PlanPointer plan = choose_as_before(*tuning, solvers, key);
    if (stopwatch.seconds() >= kStallSeconds) ++stalls;
    return plan;
  }

  /// Asks every solver. Given a setting, it holds a race and stores the result.
  PlanPointer choose(const std::optional<Setting>& setting, const Key& key,
                     const Context& context) {
    const auto offers = gather_offers(solvers, key.problem, key.device, key.policy);
    const std::vector<Candidate> candidates = ranked(offers);
    auto [plan, standby] = setting ? choose_by_measurement(candidates, key, context) : Outcome{};
    if (plan) store.add({*setting, key.policy.search, key.problem, plan->recipe(), standby});
    if (!plan) plan = choose_by_estimate(candidates, key);
    if (!plan) fail(key, offers);
    return plan;
  }

  const std::vector<Solver> solvers;
  LruCache<Key, PlanPointer, KeyHash> plans;
  TuningStore store;
  std::atomic<int> stalls = 0;
};

Planner::Planner(std::vector<Solver> solvers, std::size_t capacity,
                 const std::filesystem::path& folder)
    : state_(new State{std::move(solvers), decltype(State::plans)(capacity), {folder, capacity}}) {}

Planner::~Planner() = default;

Planner& Planner::global() {
  // Never destroyed: at exit, the GPU libraries that its plans refer to may be gone already.
  static auto* const planner = new Planner(default_solvers(), kDefaultCapacity, cache_folder());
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

  const Backend& backend = backend_of(device);
  const Stopwatch stopwatch;
  const bool capturing = !backend.can_time(context);
  std::optional<Setting> setting;
  if (key.policy.search != Search::estimate) setting = setting_of(state_->solvers, key, context);
  if (capturing && policy.vendor && !policy.deterministic) {
    // A vendor's first call can break a graph's capture. This plan is not kept under the key, so
    // that a later call tunes.
    Key own = key;
    own.policy.vendor = false;
    if (PlanPointer stored = setting ? state_->recall(*setting, own) : nullptr) return stored;
    try {
      return plan(problem, device, own.policy, context);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the policy may allow only a vendor.
    }
  }
  PlanPointer chosen = setting ? state_->recall(*setting, key) : nullptr;
  if (!chosen && setting && capturing) {
    // Nor is a guess kept under this key.
    key.policy.search = Search::estimate;
    return plan(problem, device, key.policy, context);
  }
  if (!chosen) chosen = state_->choose(setting, key, context);
  if (!backend.proven()) chosen = choose_by_proof(chosen, state_->solvers, key, context);
  if (logging()) {
    log(concat(to_string(key.problem), "  # ", chosen->recipe(), ", planned in ",
               1e3 * stopwatch.seconds(), " ms"));
  }
  return state_->plans.insert(key, chosen);
}

std::vector<Explanation> Planner::explain(const Problem& problem, Device device,
                                          const Policy& policy) const {
  return gather_offers(state_->solvers, canonical(problem), device, policy);
}

std::size_t Planner::cached_plans() const { return state_->plans.size(); }

void Planner::clear() {
  state_->plans.clear();
  state_->store.clear();
  state_->stalls = 0;
}

}  // namespace faltung
