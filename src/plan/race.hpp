// Finding the fastest of some plans, among those whose results agree.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "faltung/planner.hpp"
#include "plan/interrupt.hpp"
#include "plan/measure.hpp"

namespace faltung {

struct Entrant {
  std::shared_ptr<const Plan> plan;
  std::string solver;
};

struct Finisher {
  Entrant entrant;
  Trial trial;
};

struct Outcome {
  std::shared_ptr<const Plan> winner;  ///< Null if none could be run.
  /// The recipe of the fastest vendor's plan if that can stand by, or else the winner's.
  std::string standby;
};

/// A vendor has nothing to compile for a new size, which saves about a second. That is worth it
/// unless its kernel is both much slower and long.
constexpr bool can_stand_by(double vendors_seconds, double winners_seconds) {
  return vendors_seconds <= std::max(2 * winners_seconds, winners_seconds + 1e-3);
}

/// Times the entrants in order on scratch tensors, and adds them to the finishers of earlier heats.
/// Starts none after `seconds`. Throws OutOfMemoryError if there is no room for the tensors.
void race(std::span<const Entrant> entrants, double seconds, const Context& context,
          Interrupt& interrupt, std::vector<Finisher>& finishers);

/// Infinite if there is no finisher.
double best_time(std::span<const Finisher> finishers);

/// One whose result disagrees with the others' is dropped with a warning.
Outcome judge(std::vector<Finisher> finishers);

}  // namespace faltung
