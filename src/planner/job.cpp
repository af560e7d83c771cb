#include "planner/job.hpp"

#include <algorithm>

#include "backends/backend.hpp"
#include "planner/offers/offers.hpp"
#include "planner/stand_in.hpp"
#include "planner/store/validity.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// A step's use of memory rises and falls. So a job that nobody waits for tries this often to find
/// room for its scratch tensors.
constexpr int kMaxShortages = 4;

/// Sets a flag for its lifetime, unless that was set already.
class Claim {
 public:
  explicit Claim(std::atomic<bool>& flag) : flag_(flag.exchange(true) ? nullptr : &flag) {}
  ~Claim() {
    if (flag_ != nullptr) *flag_ = false;
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  explicit operator bool() const { return flag_ != nullptr; }

 private:
  std::atomic<bool>* flag_;
};

}  // namespace

Job::Job(const PlanKey& key, Search search, SolverList solvers, TuningStore& store,
         const Context& context, double priority)
    : key_(key),
      search_(search),
      solvers_(std::move(solvers)),
      tuning_key_(key.measures() ? std::optional(tuning_key_of(*solvers_, key, context))
                                 : std::nullopt),
      threads_(context.threads),

      store_(store) {
  tasks_.set_priority(priority);
  task_ = tasks_.run([this] { return begin(); });
}

PlanPointer Job::begin() {
  if (tuning_key_) {
    const Recollection known = recall(store_, *tuning_key_, *solvers_, key_);
    if (PlanPointer plan = first_buildable(known.candidates, key_)) {
      if (known.is_borrowed) depth_ = CheckDepth::brief;
      return plan;
    }
  }
  offers_ = gather_offers(*solvers_, key_.problem, key_.device, key_.policy);
  if (!tuning_key_) return without_timing();
  PlanKey timed = key_;
  timed.problem = stand_in_for(key_.problem);
  autotuner_.emplace(
      ranked(timed == key_ ? offers_
                           : gather_offers(*solvers_, timed.problem, key_.device, key_.policy)),
      timed, search_, tasks_);
  return nullptr;
}

/// Follows the winner for a stand-in, if there is one, and else the estimates.
PlanPointer Job::without_timing() const {
  const PlanPointer plan =
      result_ ? first_buildable(candidates_like(result_->recipe, *solvers_, key_), key_) : nullptr;
  return plan ? plan : first_buildable(ranked(offers_), key_);
}

bool Job::is_waiting() const {
  return task_.valid() ? !is_ready(task_) : autotuner_ && !autotuner_->can_advance();
}

bool Job::can_advance() {
  const Claim claim(busy_);
  return claim && !done_ && !is_waiting();
}

void Job::advance(Turn& turn) {
  const Claim claim(busy_);
  if (!claim || done_ || is_waiting()) return;
  // The turn may come from a call that has another number of threads.
  turn.context.threads = threads_;
  try {
    done_ = step(turn);
  } catch (const Error&) {
    failure_ = std::current_exception();
    done_ = true;
  }
}

bool Job::step(Turn& turn) {
  if (task_.valid()) plan_ = task_.get();
  if (autotuner_ && (is_waiting() || !tune(*autotuner_, turn))) return false;
  if (!plan_) refuse(key_, offers_);
  plan_ = first_verified(plan_, *solvers_, key_, depth_, turn.context, turn.interrupt);
  if (result_ && !is_cut_short_) {
    result_->recipe = result_->standby = plan_->recipe();
    store_.add(*result_);
  }
  log_plan(*plan_, "planned", stopwatch_.seconds());
  return true;
}

bool Job::tune(Autotuner& autotuner, Turn& turn) {
  try {
    if (!autotuner.advance(turn)) return false;
  } catch (const OutOfMemoryError& error) {
    log(concat("#   not timed: ", error.what()));
    if (!tasks_.is_hurried() && ++shortages_ < kMaxShortages) {
      turn.seconds = 0;
      return false;
    }
    is_cut_short_ = true;
  }
  plan_ = autotuner.winner();
  autotuner_.reset();
  if (plan_ && tuning_key_) {
    result_ = {*tuning_key_, key_.policy.search, key_.problem, plan_->recipe()};
  }
  if (plan_ && plan_->problem() == key_.problem) return true;
  task_ = tasks_.run([this] { return without_timing(); });
  return false;
}

PlanPointer Job::plan() const {
  if (failure_) std::rethrow_exception(failure_);
  return plan_;
}

bool wait_for(std::span<const std::shared_ptr<Job>> jobs, const Context& context,
              const std::function<void(const Context&)>& meanwhile) {
  if (jobs.empty()) return true;
  for (const auto& job : jobs) job->hurry();
  const auto is_over = [](const auto& job) { return job->is_done() || job->is_stopped(); };
  backend_of(jobs.front()->key().device).outside_capture(context, [&](const Context& outside) {
    Progress progress(jobs.size());
    Interrupt interrupt(outside, &progress);
    Turn turn{outside, interrupt, std::numeric_limits<double>::infinity()};
    while (true) {
      std::size_t done = 0;
      for (const auto& job : jobs) {
        job->advance(turn);
        if (job->is_done()) progress.set_done(++done);
      }
      if (std::ranges::all_of(jobs, is_over)) return;
      if (meanwhile) meanwhile(outside);
      interrupt.pause();
    }
  });
  return std::ranges::all_of(jobs, &Job::is_done);
}

}  // namespace faltung
