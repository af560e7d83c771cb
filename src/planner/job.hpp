// One problem on its way to a plan.
//
// Whatever leaves the device alone happens on the pool's threads: looking in the store, asking the
// solvers, and compiling. Timing and checking need the caller's stream and memory, so they happen
// in the turns that callers give the job. A caller who waits gives it one after another.
#pragma once

#include <atomic>
#include <future>
#include <limits>
#include <optional>

#include "planner/store/store.hpp"
#include "planner/tuning/autotuner.hpp"
#include "planner/verify/first_verified.hpp"

namespace faltung {

/// A job may have a list of its own, which then has to last as long as it does.
using SolverList = std::shared_ptr<const std::vector<Solver>>;

/// Any thread may give it a turn.
class Job {
 public:
  static constexpr double kFirst = std::numeric_limits<double>::infinity();

  /// Starts at once. The priority is that of its first task, and the autotuner sets the later
  /// ones'. `search` is the key's, or Search::background, which no key tells from `measure`.
  Job(const PlanKey& key, Search search, SolverList solvers, TuningStore& store,
      const Context& context, double priority);

  [[nodiscard]] const PlanKey& key() const { return key_; }
  [[nodiscard]] double priority() const { return tasks_.priority(); }
  /// Somebody waits for it.
  void hurry() { tasks_.hurry(); }
  /// Whether it can never finish, since the process has forked or begun to exit.
  [[nodiscard]] bool is_stopped() const { return tasks_.is_stopped(); }

  /// False while it waits for the pool, or has another thread's turn.
  [[nodiscard]] bool can_advance();
  /// Does nothing unless it can advance. An Error ends the job, and `plan` throws it.
  void advance(Turn& turn);

  [[nodiscard]] bool is_done() const { return done_; }
  /// Once it is done.
  [[nodiscard]] PlanPointer plan() const;

 private:
  /// A plan from the store or by estimate. Failing that, it starts the autotuner.
  [[nodiscard]] PlanPointer begin();
  [[nodiscard]] PlanPointer without_timing() const;
  [[nodiscard]] bool is_waiting() const;
  /// Each returns false if it needs another turn.
  bool step(Turn& turn);
  bool tune(Autotuner& autotuner, Turn& turn);

  const PlanKey key_;
  const Search search_;
  const SolverList solvers_;
  const std::optional<TuningKey> tuning_key_;  // Nothing if the plan is chosen by estimate.
  const int threads_;

  TuningStore& store_;
  const Stopwatch stopwatch_;

  std::atomic<bool> busy_ = false;  // Whoever sets it may use the members below.
  std::future<PlanPointer> task_;   // While it is not ready, they are its task's.
  std::vector<Explanation> offers_;
  std::optional<Autotuner> autotuner_;
  std::optional<TuningRecord> result_;
  CheckDepth depth_ = CheckDepth::full;
  int shortages_ = 0;
  bool is_cut_short_ = false;  // Some candidates were not timed, so the result is not stored.
  PlanPointer plan_;
  std::exception_ptr failure_;

  std::atomic<bool> done_ = false;
  TaskGroup tasks_;  // Last, so that its tasks end before what they use.
};

/// Gives jobs for one device their turns until they are done, and calls `meanwhile` between those.
/// Returns false if one has stopped.
bool wait_for(std::span<const std::shared_ptr<Job>> jobs, const Context& context,
              const std::function<void(const Context&)>& meanwhile = {});

}  // namespace faltung
