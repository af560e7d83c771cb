// The ways to cut a problem into the banded kernels' trays, and to share those among warps.
#pragma once

#include <functional>

#include "backends/gpu/depthwise/tilings.hpp"
#include "backends/gpu/kernels/bands.hpp"

namespace faltung::gpu::depthwise {

/// Whether a tray can be filled from this operand: its channels or its columns are adjacent.
bool fills_trays(const Problem& problem, Operand operand);

/// Calls `visit` with each shape that might suit a problem of stride one.
void for_each_bands(const Problem& problem,
                    const std::function<void(const kernels::Bands&)>& visit);

}  // namespace faltung::gpu::depthwise
