// On hardware where the tests have not run, a plan is used only once it has matched the reference.
#pragma once

#include <span>

#include "planner/interrupt.hpp"
#include "planner/store/recall.hpp"

namespace faltung {

/// How much of the result is compared.
enum class CheckDepth : std::uint8_t {
  full,
  brief,  ///< For another size of a tuned layer. A program may meet new sizes in every step.
};

/// The chosen plan if the hardware is tested, or the plan agrees with the reference. Otherwise each
/// other solver chain's best is tried, cheapest first. Throws Error if none agrees.
PlanPointer first_verified(const PlanPointer& chosen, std::span<const Solver> solvers,
                           const PlanKey& key, CheckDepth depth, const Context& context,
                           Interrupt& interrupt);

}  // namespace faltung
