// On hardware where the tests have not run, a plan is used only once it has matched the reference.
#pragma once

#include <span>

#include "plan/choose.hpp"
#include "plan/interrupt.hpp"

namespace faltung {

/// How much of the result is compared.
enum class Scrutiny : std::uint8_t {
  full,
  brief,  ///< For another size of a tuned layer. A program may meet new sizes in every step.
};

/// The favourite if it agrees with the reference, or else the cheapest of the other routes' best
/// that does. Throws Error if none does, and UnsupportedError if nothing can be run now.
PlanPointer choose_by_proof(const PlanPointer& favourite, std::span<const Solver> solvers,
                            const Key& key, Scrutiny scrutiny, const Context& context,
                            Interrupt& interrupt);

}  // namespace faltung
