#include "planner/background/background.hpp"

#include "planner/apart.hpp"
#include "planner/background/stopgap.hpp"
#include "planner/offers/offers.hpp"
#include "planner/store/validity.hpp"

namespace faltung {
namespace {

// In seconds: how long a turn lasts, and the rest between two.
constexpr double kTurn = 0.04;
constexpr double kRest = 0.02;
/// What a turn is charged for going to another job.
constexpr double kSwitch = 1e-3;

}  // namespace

Background::Background(SolverList solvers, TuningStore& store, PlanCache& winners,
                       std::size_t capacity)
    : solvers_(std::move(solvers)),
      store_(store),
      winners_(winners),
      stopgaps_(capacity),
      first_stopgaps_({}, capacity) {}

Background::Served Background::serve(const PlanKey& key, const Context& context) {
  if (auto winner = winners_.find(key)) return {*winner};
  Served stopgap = stopgaps_.find(key).value_or(Served{});
  if (stopgap.plan && !stopgap.plan->is_outdated()) return stopgap;
  if (!races_its_passes(key)) return serve_anew(key, stopgap.plan, solvers_, context);

  // Its race has to wait for theirs.
  const std::array<PlanKey, 2> keys = keys_of_passes(key);
  const Served data = serve(keys[0], context);
  const Served weight = serve(keys[1], context);
  const std::array passes{data.plan, weight.plan};
  if (const Backlog::Flag flag = data.is_outdated ? data.is_outdated : weight.is_outdated)
    return keep(key, *plan_apart(key, passes), flag);
  return serve_anew(key, nullptr, solvers_for(passes), context);
}

Background::Served Background::serve_anew(const PlanKey& key, PlanPointer stopgap,
                                          const SolverList& solvers, const Context& context) {
  const Stopwatch stopwatch;
  Interrupt interrupt(context);
  const TuningKey tuning_key = tuning_key_of(*solvers, key, context);
  const Recollection known = recall(store_, tuning_key, *solvers, key, /*in_haste=*/true);
  PlanPointer ready = first_ready(known.candidates, key);
  if (ready && !known.is_hasty && !known.candidates.front().compiles) {
    const CheckDepth depth = known.is_borrowed ? CheckDepth::brief : CheckDepth::full;
    ready = first_verified(ready, *solvers, key, depth, context, interrupt);
    log_plan(*ready, "planned", stopwatch.seconds());
    stopgaps_.erase(key);
    return {winners_.insert(key, ready)};
  }

  const auto similar = first_stopgaps_.find(tuning_key, key.problem, {.search = Search::estimate});
  if (!stopgap) {
    if (!ready && similar)
      ready = first_ready(candidates_like(similar->recipe, *solvers, key), key);
    if (!ready) ready = find_stopgap(*solvers, key);
    stopgap = first_verified(ready, *solvers, key, CheckDepth::brief, context, interrupt);
    log_plan(*stopgap, "a stopgap, planned", stopwatch.seconds());
  }
  if (!similar) {
    first_stopgaps_.remember({tuning_key, Search::estimate, key.problem, stopgap->recipe()});
    if (!races_its_passes(key)) backlog_.give_way();
  }
  return keep(key, *stopgap, start_tuning(key, known, similar, solvers, context));
}

Background::Served Background::keep(const PlanKey& key, const Plan& plan,
                                    const Backlog::Flag& is_outdated) {
  Served stopgap{std::make_shared<const Plan>(plan.until(is_outdated)), is_outdated};
  stopgaps_.assign(key, stopgap);
  return stopgap;
}

SolverList Background::solvers_for(const std::array<PlanPointer, 2>& passes) const {
  return std::make_shared<const std::vector<Solver>>(solvers_against(*solvers_, passes));
}

Backlog::Flag Background::start_tuning(const PlanKey& key, const Recollection& known,
                                       const std::optional<TuningRecord>& similar,
                                       const SolverList& solvers, const Context& context) {
  std::optional<Backlog::Entry> begun = backlog_.find(key);
  if (!begun && similar && known.candidates.empty() && !known.is_hasty) {
    PlanKey other = key;
    other.problem = similar->problem;
    begun = backlog_.find(other);
  }
  if (begun) return begun->is_over;
  // A new layer comes before another size of a tuned one, which may never come again.
  const double priority = known.is_borrowed ? 0 : Job::kFirst;
  return backlog_.add([&] {
    return std::make_shared<Job>(key, Search::background, solvers, store_, context, priority);
  });
}

void Background::take_turn(Device device, const Context& context) {
  Interrupt interrupt(context);
  for (Turn turn{context, interrupt, kTurn}; turn.seconds > 0; turn.seconds -= kSwitch) {
    const std::shared_ptr<Job> job = backlog_.next_on(device);
    if (!job) break;
    job->advance(turn);
    if (job->is_done()) retire(*job);
  }
  backlog_.rest(kRest);
}

void Background::finish(Device device, const Context& context) {
  const auto finish_all = [&](const std::vector<std::shared_ptr<Job>>& jobs) {
    if (!wait_for(jobs, context)) return;
    for (const auto& job : jobs) retire(*job);
  };
  finish_all(backlog_.jobs_on(device));
  // The other sizes of those layers have had no job, and can now borrow. Last come the problems
  // that race their passes.
  for (const bool are_races : {false, true}) {
    std::vector<std::shared_ptr<Job>> others;
    for (const PlanKey& key : stopgaps_.keys()) {
      if (key.device != device || races_its_passes(key) != are_races || winners_.find(key))
        continue;
      Context as_called = context;
      as_called.threads = key.threads;
      others.push_back(job_for(key, as_called));
    }
    finish_all(others);
  }
}

std::shared_ptr<Job> Background::job_for(const PlanKey& key, const Context& context) {
  if (const std::optional<Backlog::Entry> begun = backlog_.find(key)) return begun->job;
  SolverList solvers = solvers_;
  if (races_its_passes(key)) {
    // If the cache has dropped either, the `passes` adapter stands in for both.
    const std::array<PlanKey, 2> keys = keys_of_passes(key);
    const auto data = winners_.find(keys[0]);
    const auto weight = winners_.find(keys[1]);
    if (data && weight) solvers = solvers_for({*data, *weight});
  }
  return std::make_shared<Job>(key, key.policy.search, solvers, store_, context, Job::kFirst);
}

void Background::retire(const Job& job) {
  const PlanKey& key = job.key();
  try {
    winners_.insert(key, job.plan());
  } catch (const Error& error) {
    report_failure("the tuning", key.problem, error);
    if (const auto stopgap = stopgaps_.find(key)) {
      winners_.insert(key, std::make_shared<const Plan>(stopgap->plan->until(nullptr)));
    }
  }
  stopgaps_.erase(key);
  backlog_.remove(job);
}

void Background::clear() {
  backlog_.clear();
  stopgaps_.clear();
  first_stopgaps_.clear();
}

}  // namespace faltung
