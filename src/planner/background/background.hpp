// Tuning without the wait: a stopgap serves at once, and a job finds the winner meanwhile.
#pragma once

#include <array>
#include <memory>

#include "planner/background/backlog.hpp"
#include "support/lru_cache.hpp"

namespace faltung {

using PlanCache = LruCache<PlanKey, PlanPointer, PlanKeyHash>;

/// Thread-safe.
class Background {
 public:
  /// It puts each winner into `winners`, and keeps up to `capacity` stopgaps.
  Background(SolverList solvers, TuningStore& store, PlanCache& winners, std::size_t capacity);

  /// The winner if it is known and ready. Otherwise a stopgap, and tuning is under way.
  PlanPointer plan(const PlanKey& key, const Context& context) { return serve(key, context).plan; }
  /// Lets the jobs use the caller's thread for a short while.
  void take_turn(Device device, const Context& context);
  /// Returns once each problem that has a stopgap has its winner.
  void finish(Device device, const Context& context);

  /// For a caller who waits: the job that is under way, or else a new one for that caller alone. If
  /// the key races its passes, those should have their winners.
  std::shared_ptr<Job> job_for(const PlanKey& key, const Context& context);
  /// Takes over the plan of a job that is done. If the job has failed, its stopgap stays for good.
  void retire(const Job& job);

  Backlog& backlog() { return backlog_; }
  void clear();

 private:
  struct Served {
    PlanPointer plan;
    Backlog::Flag is_outdated;  ///< Null for a winner.
  };

  Served serve(const PlanKey& key, const Context& context);
  /// The same for a key that has no winner, and no `stopgap` but an outdated one or null.
  Served serve_anew(const PlanKey& key, PlanPointer stopgap, const SolverList& solvers,
                    const Context& context);
  /// Keeps a plan as a stopgap until the flag is set.
  Served keep(const PlanKey& key, const Plan& plan, const Backlog::Flag& is_outdated);
  /// The flag of the job that will bring the winner, or the result to borrow.
  Backlog::Flag start_tuning(const PlanKey& key, const Recollection& known,
                             const std::optional<TuningRecord>& similar, const SolverList& solvers,
                             const Context& context);
  [[nodiscard]] SolverList solvers_for(const std::array<PlanPointer, 2>& passes) const;

  SolverList solvers_;
  TuningStore& store_;
  PlanCache& winners_;
  LruCache<PlanKey, Served, PlanKeyHash> stopgaps_;
  /// Each layer's first stopgap, in memory alone. Other sizes borrow its recipe, which spares them
  /// a vendor's search, and wait for its tuning.
  TuningStore first_stopgaps_;
  Backlog backlog_;
};

}  // namespace faltung
