// The activations, in place on a block of sums.
#pragma once

#include "backends/cpu/simd/move.hpp"
#include "faltung/options.hpp"

namespace faltung::cpu {

/// The block's `to` strides say where the sums lie.
using Activate = void (*)(const Activation&, void* sums, const Block&);

/// For the sums of this element type.
Activate activation_for(DType dtype);

}  // namespace faltung::cpu
