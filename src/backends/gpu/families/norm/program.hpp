#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "problem/norm.hpp"

namespace faltung::gpu {

/// Its kernels are portable, and take NormPointers. Throws UnsupportedError.
Program norm_program(const Norm& norm, const Hardware& hardware);

/// Ends a program whose kernel leaves `parts` partials of the moments, or of daffine, for each
/// channel. It adds their workspace, the launch that merges them, and its cost.
void add_layer_merge(Program& program, const Problem& problem, const Hardware& hardware);

}  // namespace faltung::gpu
