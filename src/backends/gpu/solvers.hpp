// The GPU's own solvers.
#pragma once

#include <array>

#include "backends/gpu/program.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

Proposal propose_depthwise_planes(const Problem& problem, const Hardware& hardware);
Proposal propose_depthwise_pixels(const Problem& problem, const Hardware& hardware);
Proposal propose_depthwise_bands(const Problem& problem, const Hardware& hardware);
Proposal propose_gemm(const Problem& problem, const Hardware& hardware);
Proposal propose_pointwise(const Problem& problem, const Hardware& hardware);
Proposal propose_tiled(const Problem& problem, const Hardware& hardware);
Proposal propose_direct(const Problem& problem, const Hardware& hardware);
Proposal propose_empty(const Problem& problem, const Hardware& hardware);

struct OwnSolver {
  const char* name;
  Proposal (*propose)(const Problem&, const Hardware&);
  Solver::Kind kind = Solver::Kind::own;
  /// Its kernels use only what amdgcn.cuh has too, so they run on AMD's GPUs, and on NVIDIA's
  /// before sm_80.
  bool portable = false;
};

inline constexpr bool kPortable = true;

/// A row here is all that tests, benchmarks and tuning need.
inline constexpr std::array kOwnSolvers{
    OwnSolver{"cuda.depthwise_planes", propose_depthwise_planes, Solver::Kind::own, kPortable},
    OwnSolver{"cuda.depthwise_pixels", propose_depthwise_pixels, Solver::Kind::own, kPortable},
    OwnSolver{"cuda.depthwise_bands", propose_depthwise_bands},
    OwnSolver{"cuda.gemm", propose_gemm},
    OwnSolver{"cuda.pointwise", propose_pointwise},
    OwnSolver{"cuda.tiled", propose_tiled, Solver::Kind::own, kPortable},
    OwnSolver{"cuda.direct", propose_direct, Solver::Kind::own, kPortable},
    OwnSolver{"cuda.empty", propose_empty, Solver::Kind::empty, kPortable},
};

}  // namespace faltung::gpu
