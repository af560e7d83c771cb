// The GPU's own solvers.
#pragma once

#include <array>

#include "backends/gpu/codegen/program.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

ProgramOffer offer_depthwise_planes(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_depthwise_pixels(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_depthwise_toeplitz(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_gemm_mma(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_pointwise(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_gemm_simt(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_direct(const Problem& problem, const Hardware& hardware);
ProgramOffer offer_elementwise(const Problem& problem, const Hardware& hardware);

/// A solver whose candidates are programs. Each is listed as `cuda.NAME`, and as `hip.NAME`.
struct OwnSolver {
  const char* name;
  ProgramOffer (*offer)(const Problem&, const Hardware&);
  Solver::Kind kind = Solver::Kind::own;
  /// Its kernels use only what device/amdgcn.cuh has too, so they run on AMD's GPUs, and on
  /// NVIDIA's before sm_80.
  bool portable = false;
  int revision = 1;  ///< As in Solver.
};

/// A row here is all that tests, benchmarks and tuning need.
inline constexpr std::array kOwnSolvers{
    OwnSolver{.name = "depthwise_planes", .offer = offer_depthwise_planes, .portable = true},
    OwnSolver{.name = "depthwise_pixels", .offer = offer_depthwise_pixels, .portable = true},
    OwnSolver{.name = "depthwise_bands", .offer = offer_depthwise_toeplitz},
    OwnSolver{.name = "gemm", .offer = offer_gemm_mma},
    OwnSolver{.name = "pointwise", .offer = offer_pointwise},
    OwnSolver{.name = "tiled", .offer = offer_gemm_simt, .portable = true},
    OwnSolver{.name = "direct", .offer = offer_direct, .portable = true},
    OwnSolver{
        .name = "empty", .offer = offer_elementwise, .kind = Solver::Kind::empty, .portable = true},
};

}  // namespace faltung::gpu
