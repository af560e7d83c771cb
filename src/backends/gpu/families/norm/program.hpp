#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "problem/norm.hpp"

namespace faltung::gpu {

/// Its kernels are portable, and take NormPointers. Throws UnsupportedError.
Program norm_program(const Norm& norm, const Hardware& hardware);

}  // namespace faltung::gpu
