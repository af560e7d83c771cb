// Tuning without the wait: a stopgap serves at once, and a job finds the winner meanwhile.
#pragma once

#include <memory>
#include <span>

#include "planner/background/backlog.hpp"
#include "support/lru_cache.hpp"

namespace faltung {

using PlanCache = LruCache<PlanKey, PlanPointer, PlanKeyHash>;

/// Thread-safe.
class Background {
 public:
  /// It puts each winner into `winners`, and keeps up to `capacity` stopgaps.
  Background(std::span<const Solver> solvers, TuningStore& store, PlanCache& winners,
             std::size_t capacity);

  /// The winner if it is known and ready. Otherwise a stopgap, and tuning is under way.
  PlanPointer plan(const PlanKey& key, const Context& context);
  /// Lets the jobs use the caller's thread for a short while.
  void take_turn(Device device, const Context& context);
  /// Returns once each problem that has a stopgap has its winner.
  void finish(Device device, const Context& context);

  /// For a caller who waits: the job that is under way, or else a new one for that caller alone.
  std::shared_ptr<Job> job_for(const PlanKey& key, const Context& context);
  /// Takes over the plan of a job that is done. If the job has failed, its stopgap stays for good.
  void retire(const Job& job);

  Backlog& backlog() { return backlog_; }
  void clear();

 private:
  /// The flag of the job that will bring the winner, or the result to borrow.
  Backlog::Flag start_tuning(const PlanKey& key, const Recollection& known,
                             const std::optional<TuningRecord>& similar, const Context& context);

  std::span<const Solver> solvers_;
  TuningStore& store_;
  PlanCache& winners_;
  PlanCache stopgaps_;
  /// Each layer's first stopgap, in memory alone. Other sizes borrow its recipe, which spares them
  /// a vendor's search, and wait for its tuning.
  TuningStore first_stopgaps_;
  Backlog backlog_;
};

}  // namespace faltung
