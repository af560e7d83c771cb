#include "planner/background/background.hpp"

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

Background::Background(std::span<const Solver> solvers, TuningStore& store, PlanCache& winners,
                       std::size_t capacity)
    : solvers_(solvers),
      store_(store),
      winners_(winners),
      stopgaps_(capacity),
      first_stopgaps_({}, capacity) {}

PlanPointer Background::plan(const PlanKey& key, const Context& context) {
  if (auto winner = winners_.find(key)) return *winner;
  PlanPointer stopgap = stopgaps_.find(key).value_or(nullptr);
  if (stopgap && !stopgap->is_outdated()) return stopgap;

  const Stopwatch stopwatch;
  Interrupt interrupt(context);
  const TuningKey tuning_key = tuning_key_of(solvers_, key, context);
  const Recollection known = recall(store_, tuning_key, solvers_, key, /*in_haste=*/true);
  PlanPointer ready = first_ready(known.candidates, key);
  if (ready && !known.is_hasty && !known.candidates.front().compiles) {
    const CheckDepth depth = known.is_borrowed ? CheckDepth::brief : CheckDepth::full;
    ready = first_verified(ready, solvers_, key, depth, context, interrupt);
    log_plan(*ready, "planned", stopwatch.seconds());
    stopgaps_.erase(key);
    return winners_.insert(key, ready);
  }

  const auto similar = first_stopgaps_.find(tuning_key, key.problem, {.search = Search::estimate});
  if (!stopgap) {
    if (!ready && similar)
      ready = first_ready(candidates_like(similar->recipe, solvers_, key), key);
    if (!ready) ready = find_stopgap(solvers_, key);
    stopgap = first_verified(ready, solvers_, key, CheckDepth::brief, context, interrupt);
    log_plan(*stopgap, "a stopgap, planned", stopwatch.seconds());
  }
  if (!similar) {
    first_stopgaps_.remember({tuning_key, Search::estimate, key.problem, stopgap->recipe()});
    backlog_.give_way();
  }
  stopgap =
      std::make_shared<const Plan>(stopgap->until(start_tuning(key, known, similar, context)));
  stopgaps_.assign(key, stopgap);
  return stopgap;
}

Backlog::Flag Background::start_tuning(const PlanKey& key, const Recollection& known,
                                       const std::optional<TuningRecord>& similar,
                                       const Context& context) {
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
    return std::make_shared<Job>(key, Search::background, solvers_, store_, context, priority);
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
  // The other sizes of those layers have had no job, and can now borrow.
  std::vector<std::shared_ptr<Job>> others;
  for (const PlanKey& key : stopgaps_.keys()) {
    if (key.device == device && !winners_.find(key)) others.push_back(job_for(key, context));
  }
  finish_all(others);
}

std::shared_ptr<Job> Background::job_for(const PlanKey& key, const Context& context) {
  if (const std::optional<Backlog::Entry> begun = backlog_.find(key)) return begun->job;
  return std::make_shared<Job>(key, key.policy.search, solvers_, store_, context, Job::kFirst);
}

void Background::retire(const Job& job) {
  const PlanKey& key = job.key();
  try {
    winners_.insert(key, job.plan());
  } catch (const Error& error) {
    report_failure("the tuning", key.problem, error);
    if (const auto stopgap = stopgaps_.find(key)) {
      winners_.insert(key, std::make_shared<const Plan>((*stopgap)->until(nullptr)));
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
