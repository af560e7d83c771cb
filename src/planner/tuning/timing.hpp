// Timing some plans for one problem, and picking the fastest.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "faltung/planner.hpp"
#include "planner/interrupt.hpp"
#include "planner/testbed.hpp"

namespace faltung {

struct BuiltCandidate {
  std::shared_ptr<const Plan> plan;
  std::string solver;
};

struct Timing {
  BuiltCandidate built;
  Measurement measurement;
};

struct Outcome {
  std::shared_ptr<const Plan> winner;  ///< Null if none could be run.
  /// The recipe of the fastest vendor's plan if that can be a fallback, or else the winner's.
  std::string fallback;
};

/// A vendor has nothing to compile for a new size, which saves about a second. That is worth it
/// unless its kernel is both much slower and long.
constexpr bool can_be_fallback(double vendors_seconds, double winners_seconds) {
  return vendors_seconds <= std::max(2 * winners_seconds, winners_seconds + 1e-3);
}

/// Times the candidates in order on scratch tensors, and adds them to the timings of earlier
/// rounds. Starts none after `seconds`. Throws OutOfMemoryError if there is no room for the
/// tensors.
void time_candidates(std::span<const BuiltCandidate> built_candidates, double seconds,
                     const Context& context, Interrupt& interrupt, std::vector<Timing>& timings);

/// Infinite if there is no timing.
double best_time(std::span<const Timing> timings);

Outcome pick_fastest(std::vector<Timing> timings);

}  // namespace faltung
