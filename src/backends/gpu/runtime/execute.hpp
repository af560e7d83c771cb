// From programs, which are data, to candidates that run on a GPU.
#pragma once

#include "backends/gpu/program.hpp"
#include "backends/gpu/runtime/device.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Compiles and loads a program's kernels.
Executable executable(Gpu& gpu, const Program& program);

using Propose = Proposal (*)(const Problem&, const Hardware&);

/// Answers a request with what `propose` proposes for the request's GPU.
Offer offer_programs(Propose propose, const Request& request);

}  // namespace faltung::gpu
