// Timing some plans for one problem, and picking the fastest.
#pragma once

#include <deque>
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
  double spent = 0;  ///< The seconds that measuring took.
};

/// The caller's thread, lent to the tuner.
struct Turn {
  Context context;
  Interrupt& interrupt;
  double seconds;  ///< What is left of it. No timing starts once that is used up.
};

/// Times candidates from the front of the queue on scratch tensors, and moves them to `timings`.
/// One is dropped if its solver's others have taken `solver_seconds`. Throws OutOfMemoryError if
/// there is no room for the tensors.
void time_candidates(std::deque<BuiltCandidate>& queue, std::vector<Timing>& timings,
                     double solver_seconds, Turn& turn);

/// Infinite if there is no timing.
double best_time(std::span<const Timing> timings);

/// Null if there is no timing.
std::shared_ptr<const Plan> pick_fastest(std::span<const Timing> timings);

}  // namespace faltung
