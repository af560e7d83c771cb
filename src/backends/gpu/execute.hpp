// From programs, which are data, to candidates that run on a GPU.
#pragma once

#include "backends/gpu/backend.hpp"
#include "backends/gpu/codegen/program.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Compiles and loads a program's kernels.
Executable executable(Gpu& gpu, const Program& program);

DecodeFunction decoder(Gpu& gpu, const Program& program);
NormCandidate norm_candidate(Gpu& gpu, const Norm& norm);

}  // namespace faltung::gpu
