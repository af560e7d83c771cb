// Choosing by measurement: which candidates are built and timed, and when.
//
// Compiling a kernel takes far longer than timing one. So where the estimates are close, the
// vendors' ready kernels run in a first round, and the others are compiled for a second round only
// if their estimates can match the time that was measured.
//
// Estimates only choose what is timed first. If the best time is far above the estimate of a
// candidate that was left out, one of them was wrong, and that candidate is timed too.
#pragma once

#include <future>
#include <span>
#include <string>
#include <vector>

#include "planner/key.hpp"
#include "planner/tuning/timing.hpp"

namespace faltung {

class Autotuner {
 public:
  /// Builds the first round's candidates, in parallel. Nothing runs on the device yet.
  /// Candidates come cheapest first.
  Autotuner(std::span<const Candidate> candidates, const PlanKey& key, Interrupt& interrupt);

  /// Leaves the second round's candidates building in the background.
  void run_first_round(const Context& context);
  /// No winner if there is no candidate, or no memory to time them in.
  Outcome run_second_round(const Context& context);

 private:
  using Builds = std::vector<std::future<BuiltCandidate>>;

  [[nodiscard]] Builds start(std::span<const Candidate> candidates) const;
  [[nodiscard]] std::vector<BuiltCandidate> await(Builds builds) const;
  void time_built(const Context& context);
  [[nodiscard]] std::vector<Candidate> challengers() const;

  PlanKey key_;
  Interrupt& interrupt_;
  std::vector<Candidate> candidates_;
  std::string fallback_;  // By estimate, if no vendor is close enough to be timed.
  std::vector<Candidate> deferred_;
  Builds builds_;
  std::vector<BuiltCandidate> built_;  // Built, and not yet timed.
  std::vector<Timing> timings_;
};

}  // namespace faltung
