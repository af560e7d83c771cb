// Choosing by measurement: which candidates are built and timed, and when.
//
// Compiling a kernel takes far longer than timing one. So the kernels that are ready are timed
// first, and another is compiled only if its estimate can match the vendors' best time. In the
// background, only each solver's favourite is, and then a few runners-up of those that did well.
//
// Estimates only choose what is timed first. If the best time is far above the estimate of a
// candidate that was left out, one of them was wrong, and that candidate is timed too.
//
// Last come the leader's variants, which launch or tile its kernels in other ways.
#pragma once

#include <deque>
#include <future>
#include <vector>

#include "planner/key.hpp"
#include "planner/tuning/timing.hpp"
#include "support/tasks.hpp"

namespace faltung {

struct Effort;

class Autotuner {
 public:
  /// The candidates come cheapest first. They are built by `tasks`, whose priority it sets to the
  /// time of the best that is ready: the slower a stopgap is, the sooner it is replaced.
  Autotuner(std::vector<Candidate> candidates, PlanKey key, Search search, TaskGroup& tasks);

  /// False while it waits for the builds.
  [[nodiscard]] bool can_advance() const;
  /// Times what has been built, and starts the next builds. Returns true once there are none.
  /// Throws OutOfMemoryError, and may then be called again.
  bool advance(Turn& turn);
  /// The fastest so far whose result is not outvoted. Null if none has run.
  [[nodiscard]] std::shared_ptr<const Plan> winner();

 private:
  /// Returns false if no candidate is left that is worth it.
  bool start_builds();
  [[nodiscard]] std::vector<Candidate> take_runners_up();
  [[nodiscard]] std::vector<Candidate> challengers() const;
  [[nodiscard]] std::vector<Candidate> variants_of_leader() const;

  PlanKey key_;
  const Effort& effort_;
  TaskGroup& tasks_;
  std::vector<Candidate> candidates_;
  std::vector<Candidate> untried_;     // What is left of the short list.
  std::vector<Candidate> runners_up_;  // Its part that waits for the favourites' times.
  bool challenged_ = false;
  bool varied_ = false;
  std::vector<std::future<BuiltCandidate>> builds_;
  std::deque<BuiltCandidate> built_;  // Not yet timed.
  std::vector<Timing> timings_;
};

}  // namespace faltung
