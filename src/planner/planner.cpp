// The planner: which way of choosing serves a problem now, and what is kept of the choice.
#include "faltung/planner.hpp"

#include <atomic>
#include <future>

#include "backends/backend.hpp"
#include "planner/offers/offers.hpp"
#include "planner/stand_in.hpp"
#include "planner/store/compile_budget.hpp"
#include "planner/store/recall.hpp"
#include "planner/store/store.hpp"
#include "planner/store/validity.hpp"
#include "planner/tuning/autotuner.hpp"
#include "planner/verify/first_verified.hpp"
#include "support/log.hpp"
#include "support/lru_cache.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// A problem on its way to a plan. It has either the plan, or an autotuner that finds it.
struct PendingPlan {
  PlanKey key;
  std::optional<TuningKey> tuning_key;  ///< Nothing if its plan is chosen by estimate.
  PlanPointer plan;
  CheckDepth depth = CheckDepth::full;
  std::vector<Explanation> offers;
  std::optional<Autotuner> autotuner;
  Stopwatch stopwatch;
};

[[noreturn]] void fail(const PlanKey& key, const std::vector<Explanation>& offers) {
  std::string message =
      concat("no solver can run \"", to_string(key.problem), "\" on ", to_string(key.device), ':');
  for (const auto& [solver, offer] : offers) {
    message += concat("\n  ", solver, ": ",
                      offer.candidates.empty()
                          ? offer.refusal
                          : concat("no candidate could be built within a workspace of ",
                                   key.policy.max_workspace, " bytes"));
  }
  throw UnsupportedError(message);
}

}  // namespace

struct Planner::State {
  [[nodiscard]] PendingPlan begin(const PlanKey& key, const Context& context) const {
    PendingPlan pending{.key = key};
    if (key.measures()) pending.tuning_key = tuning_key_of(solvers, key, context);
    return pending;
  }

  /// Does all that leaves the device and the caller's context alone, and so may run on any thread.
  void build(PendingPlan& pending, Interrupt& interrupt) {
    const PlanKey& key = pending.key;
    if (pending.tuning_key) recall(pending, *pending.tuning_key);
    if (pending.plan) return;
    pending.offers = gather_offers(solvers, key.problem, key.device, key.policy);
    if (!pending.tuning_key) {
      pending.plan = first_buildable(ranked(pending.offers), key);
      return;
    }
    PlanKey timed = key;
    timed.problem = stand_in_for(key.problem);
    pending.autotuner.emplace(
        ranked(timed == key ? pending.offers
                            : gather_offers(solvers, timed.problem, key.device, key.policy)),
        timed, interrupt);
  }

  /// Finishes the tuning, if there is any, and keeps the result.
  PlanPointer finish(PendingPlan& pending, const Context& context, Interrupt& interrupt) {
    auto& [key, tuning_key, plan, depth, offers, autotuner, stopwatch] = pending;
    std::optional<TuningRecord> record;
    if (autotuner && tuning_key) {
      const auto [winner, fallback] = autotuner->run_second_round(context);
      if (winner) {
        record = {*tuning_key, key.policy.search, key.problem, winner->recipe(), fallback};
        plan = winner->problem() == key.problem
                   ? winner
                   : borrow(*record, solvers, key, /*no_compile=*/false);
      }
      if (!plan) plan = first_buildable(ranked(offers), key);
    }
    if (!plan) fail(key, offers);
    if (!backend_of(key.device).is_tested()) {
      plan = first_verified(plan, solvers, key, depth, context, interrupt);
    }
    if (record) {
      record->recipe = plan->recipe();
      store.add(*record);
    }
    if (logging()) {
      log(concat(to_string(key.problem), "  # ", plan->recipe(), ", planned in ",
                 1e3 * stopwatch.seconds(), " ms"));
    }
    return plans.insert(key, plan);
  }

  /// Sets the plan from a stored result, if there is one for this problem or a similar one.
  void recall(PendingPlan& pending, const TuningKey& tuning_key) {
    const PlanKey& key = pending.key;
    std::optional<TuningRecord> record = store.find(tuning_key, key.problem, key.policy.search);
    if (record && record->problem == key.problem) {
      pending.plan = rebuild(record->recipe, solvers, key);
    } else if (auto stored = as_on_disk(key, tuning_key)) {
      pending.plan = stored->first;
      stored->second.tuning_key = tuning_key;
      store.remember(stored->second);  // For other sizes to borrow.
    } else if (record) {
      const Stopwatch stopwatch;
      const bool no_compile = !compile_budget.charge_borrower(record->problem);
      pending.plan = borrow(*record, solvers, key, no_compile);
      if (pending.plan) pending.depth = CheckDepth::brief;
      compile_budget.spend(stopwatch.seconds());
    }
  }

  /// A result in the folder that holds for this very problem, and its plan.
  std::optional<std::pair<PlanPointer, TuningRecord>> as_on_disk(const PlanKey& key,
                                                                 const TuningKey& tuning_key) {
    for (const TuningKey& each : related_keys(tuning_key, store.solver_lists(tuning_key.device))) {
      const std::optional<TuningRecord> record =
          store.on_disk(each, key.problem, key.policy.search);
      if (!record || has_new_rival(*record, solvers, key)) continue;
      if (PlanPointer plan = rebuild(record->recipe, solvers, key)) return {{plan, *record}};
    }
    return std::nullopt;
  }

  /// While a graph is being captured nothing can be timed, and a vendor's first call can break the
  /// capture. So this takes an own kernel, stored or estimated, unless the policy is deterministic
  /// or leaves none. The plan is not kept under the caller's key, so that a later call tunes.
  PlanPointer plan_in_capture(const PlanKey& asked, const Context& context, Interrupt& interrupt) {
    PlanKey key = asked;
    if (key.policy.vendor && !key.policy.deterministic) {
      key.policy.vendor = false;
      key.policy.vendor =
          ranked(gather_offers(solvers, key.problem, key.device, key.policy)).empty();
    }
    if (asked.measures() && backend_of(key.device).is_tested()) {
      PendingPlan stored{.key = key};
      recall(stored, tuning_key_of(solvers, asked, context));
      if (stored.plan) return stored.plan;
    }
    key.policy.search = Search::estimate;
    if (auto cached = plans.find(key)) return *cached;
    PendingPlan pending = begin(key, context);
    build(pending, interrupt);
    return finish(pending, context, interrupt);
  }

  const std::vector<Solver> solvers;
  LruCache<PlanKey, PlanPointer, PlanKeyHash> plans;
  TuningStore store;
  CompileBudget compile_budget;
  std::atomic<int> generation = 0;
};

Planner::Planner(std::vector<Solver> solvers, std::size_t capacity,
                 const std::filesystem::path& folder)
    : state_(new State{std::move(solvers),
                       decltype(State::plans)(capacity),
                       {folder, capacity},
                       CompileBudget(capacity)}) {}

Planner::~Planner() = default;

PlanPointer Planner::plan(const Problem& problem, Device device, const Policy& policy,
                          const Context& context) {
  return plan(std::span(&problem, 1), device, policy, context).front();
}

std::vector<PlanPointer> Planner::plan(std::span<const Problem> problems, Device device,
                                       const Policy& policy, const Context& context) {
  std::vector<PlanPointer> plans;
  std::optional<Interrupt> interrupt;  // Made only if a plan is missing.
  std::vector<PendingPlan> pending_plans;
  for (const Problem& problem : problems) {
    const PlanKey key = PlanKey::of(problem, device, policy, context.threads);
    if (auto cached = state_->plans.find(key)) {
      plans.push_back(*std::move(cached));
      continue;
    }
    if (!interrupt) interrupt.emplace(context);
    if (!backend_of(device).can_time(context)) {
      plans.push_back(state_->plan_in_capture(key, context, *interrupt));
    } else {
      plans.emplace_back();
      pending_plans.push_back(state_->begin(key, context));
    }
  }
  if (!interrupt) return plans;

  std::vector<std::future<void>> builds;
  for (PendingPlan& pending : pending_plans) {
    const auto where = builds.empty() ? std::launch::deferred : std::launch::async;
    builds.push_back(
        std::async(where, &State::build, state_.get(), std::ref(pending), std::ref(*interrupt)));
  }
  for (std::future<void>& build : builds) interrupt->await(build);
  for (PendingPlan& pending : pending_plans) {
    if (pending.autotuner) pending.autotuner->run_first_round(context);
  }

  auto pending = pending_plans.begin();
  for (PlanPointer& plan : plans) {
    if (!plan) plan = state_->finish(*pending++, context, *interrupt);
  }
  return plans;
}

std::vector<Explanation> Planner::explain(const Problem& problem, Device device,
                                          const Policy& policy) const {
  return gather_offers(state_->solvers, canonical(problem), device, policy);
}

bool Planner::has_stored(const Problem& problem, Device device, const Policy& policy,
                         const Context& context) const {
  const PlanKey key = PlanKey::of(problem, device, policy, context.threads);
  return key.measures() && state_->as_on_disk(key, tuning_key_of(state_->solvers, key, context));
}

std::size_t Planner::cached_plans() const { return state_->plans.size(); }

void Planner::clear() {
  state_->plans.clear();
  state_->store.clear();
  state_->compile_budget.clear();
  ++state_->generation;
}

int Planner::generation() const { return state_->generation; }

}  // namespace faltung
