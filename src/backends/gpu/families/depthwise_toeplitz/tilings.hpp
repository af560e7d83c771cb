// The ways to cut a problem into the Toeplitz kernels' boxes, and to share those among warps.
#pragma once

#include <functional>

#include "backends/gpu/codegen/recipe.hpp"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu::toeplitz {

/// Whether a box can be filled from this operand: its channels or its columns are adjacent.
bool can_load_planes(const Problem& problem, Operand operand);

/// Calls `visit` with each shape that might suit a problem of stride one.
void for_each_config(const Problem& problem, const Recipe& wanted,
                     const std::function<void(const kernels::ToeplitzConfig&)>& visit);

}  // namespace faltung::gpu::toeplitz
