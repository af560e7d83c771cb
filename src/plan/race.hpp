// Finding the fastest of some plans, among those whose results agree.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "faltung/planner.hpp"

namespace faltung {

struct Entrant {
  std::shared_ptr<const Plan> plan;
  std::string solver;
};

/// Times the entrants in order on scratch tensors, and starts none after `seconds`. One whose
/// result disagrees with the others' is dropped with a warning. Returns null if none could be run,
/// and throws OutOfMemoryError if there is no room for the tensors.
std::shared_ptr<const Plan> race(std::span<const Entrant> entrants, double seconds,
                                 const Context& context);

}  // namespace faltung
