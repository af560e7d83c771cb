// The kernels read zeros beyond the ends of y. In the data pass, a non-finite weight would turn
// those into NaN, in parts of x that it does not touch.
#pragma once

#include "backends/cpu/tiles/stencil.hpp"
#include "faltung/solver.hpp"

namespace faltung::cpu {

/// If a kernel with this stencil reads such zeros, the candidate first looks at the weights. Where
/// one is not finite, it takes the borders of that channel of x from the reference.
Candidate with_weight_guard(Candidate candidate, const Problem& problem, const Stencil& stencil);

}  // namespace faltung::cpu
