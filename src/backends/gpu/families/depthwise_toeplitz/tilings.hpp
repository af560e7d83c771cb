// The ways to cut a problem into the Toeplitz kernels' boxes, and to share those among warps.
#pragma once

#include <functional>

#include "backends/gpu/codegen/recipe.hpp"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu::toeplitz {

/// The blocks of the band that meet the source, over all the chunks of a line.
int band_blocks(const kernels::ToeplitzConfig& config);

/// Calls `visit` with each shape that might suit a problem of stride one.
void for_each_config(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                     const std::function<void(const kernels::ToeplitzConfig&)>& visit);

}  // namespace faltung::gpu::toeplitz
