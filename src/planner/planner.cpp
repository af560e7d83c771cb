// The planner: which way of choosing serves a problem now, and what is kept of the choice.
#include "faltung/planner.hpp"

#include <algorithm>
#include <atomic>

#include "backends/backend.hpp"
#include "planner/apart.hpp"
#include "planner/background/background.hpp"
#include "planner/offers/offers.hpp"
#include "planner/store/validity.hpp"

namespace faltung {

struct Planner::State {
  /// Waits for the problems' plans, which may be under way in the background.
  std::vector<PlanPointer> plan_now(std::span<const PlanKey> keys, const Context& context) {
    plan_passes_first(keys, context);
    std::vector<PlanPointer> found(keys.size());
    std::vector<std::shared_ptr<Job>> jobs;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      found[i] = plans.find(keys[i]).value_or(nullptr);
      if (!found[i]) jobs.push_back(background.job_for(keys[i], context));
    }
    // Other jobs need a turn before they can compile. Without it, a graph's capture would tune one
    // layer after another.
    const auto help_others = [&](const Context& outside) {
      background.take_turn(keys.front().device, outside);
    };
    if (!wait_for(jobs, context, help_others)) return plan_now(keys, context);
    auto job = jobs.begin();
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (found[i]) continue;
      found[i] = plans.insert(keys[i], (*job)->plan());
      background.retire(**job++);
    }
    return found;
  }

  /// If any of the keys races its passes, this plans those, together with the other keys.
  void plan_passes_first(std::span<const PlanKey> keys, const Context& context) {
    if (std::ranges::none_of(keys, races_its_passes)) return;
    std::vector<PlanKey> first;
    for (const PlanKey& key : keys) {
      if (!races_its_passes(key) || plans.find(key)) continue;
      for (const PlanKey& pass : keys_of_passes(key)) {
        if (std::ranges::count(keys, pass) == 0) first.push_back(pass);
      }
    }
    std::ranges::remove_copy_if(keys, std::back_inserter(first), races_its_passes);
    plan_now(first, context);
  }

  const SolverList solvers;
  PlanCache plans;
  TuningStore store;
  Background background;
  std::atomic<int> generation = 0;

  State(std::vector<Solver> list, std::size_t capacity, const std::filesystem::path& folder)
      : solvers(std::make_shared<const std::vector<Solver>>(std::move(list))),
        plans(capacity),
        store(folder, capacity),
        background(solvers, store, plans, capacity) {}
};

Planner::Planner(std::vector<Solver> solvers, std::size_t capacity,
                 const std::filesystem::path& folder)
    : state_(std::make_unique<State>(std::move(solvers), capacity, folder)) {}

Planner::~Planner() = default;

PlanPointer Planner::plan(const Problem& problem, Device device, const Policy& policy,
                          const Context& context) {
  return plan(std::span(&problem, 1), device, policy, context).front();
}

std::vector<PlanPointer> Planner::plan(std::span<const Problem> problems, Device device,
                                       const Policy& policy, const Context& context) {
  std::vector<PlanKey> keys;
  for (const Problem& problem : problems) {
    keys.push_back(PlanKey::of(problem, device, policy, context.threads));
  }
  // A graph would keep a stopgap for good.
  if (!is_in_background(policy) || backend_of(device).is_capturing(context)) {
    return state_->plan_now(keys, context);
  }
  if (wants_turn(device)) state_->background.take_turn(device, context);
  std::vector<PlanPointer> plans;
  plans.reserve(keys.size());
  for (const PlanKey& key : keys) plans.push_back(state_->background.plan(key, context));
  return plans;
}

bool Planner::wants_turn(Device device) const {
  return state_->background.backlog().wants_turn(device);
}

std::size_t Planner::backlog() const { return state_->background.backlog().size(); }

void Planner::finish_tuning(Device device, const Context& context) {
  state_->background.finish(device, context);
}

std::vector<Explanation> Planner::explain(const Problem& problem, Device device,
                                          const Policy& policy) const {
  return gather_offers(*state_->solvers, canonical(problem), device, policy);
}

bool Planner::has_stored(const Problem& problem, Device device, const Policy& policy,
                         const Context& context) const {
  const PlanKey key = PlanKey::of(problem, device, policy, context.threads);
  if (!key.measures()) return false;
  const std::vector<Solver>& solvers = *state_->solvers;
  const auto stored = [&](const PlanKey& each, std::span<const Solver> among) {
    const TuningKey tuning_key = tuning_key_of(among, each, context);
    return first_buildable(recall_from_disk(state_->store, tuning_key, among, each).candidates,
                           each);
  };
  if (!races_its_passes(key)) return stored(key, solvers) != nullptr;
  const std::array<PlanKey, 2> keys = keys_of_passes(key);
  const std::array passes{stored(keys[0], solvers), stored(keys[1], solvers)};
  return passes[0] && passes[1] && stored(key, solvers_against(solvers, passes));
}

std::size_t Planner::cached_plans() const { return state_->plans.size(); }

void Planner::clear() {
  state_->background.clear();
  state_->plans.clear();
  state_->store.clear();
  ++state_->generation;
}

int Planner::generation() const { return state_->generation; }

}  // namespace faltung
