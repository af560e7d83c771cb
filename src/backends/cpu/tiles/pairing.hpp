// Stencils for the bf16 dot product, which multiplies two pairs of bf16 and adds both products to
// an f32. A pair is as wide as a sum, so tiles and kernels take it for one element, and the loop
// that is summed over gets half as long.
#pragma once

#include "backends/cpu/tiles/stencil.hpp"

namespace faltung::cpu {

/// For the forward and data passes. The source channels must be even.
Stencil with_paired_channels(Stencil stencil, const Problem& problem);

/// For the weight pass. The batch must be even.
Stencil with_paired_samples(Stencil stencil, const Problem& problem);

}  // namespace faltung::cpu
