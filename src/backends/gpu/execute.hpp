// From programs, which are data, to candidates that run on a GPU.
#pragma once

#include "backends/gpu/backend.hpp"
#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/solvers.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Compiles and loads a program's kernels.
Executable executable(Gpu& gpu, const Program& program);

/// What a solver offers, if the hardware has the instructions that its kernels use.
ProgramOffer programs_of(const OwnSolver& solver, const Problem& problem, const Hardware& hardware);

/// Answers a request with what the solver offers for the request's GPU.
Offer offer_candidates(const OwnSolver& solver, const Request& request);

}  // namespace faltung::gpu
