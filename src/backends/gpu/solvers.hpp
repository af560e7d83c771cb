// The GPU's own solvers.
#pragma once

#include <vector>

#include "backends/gpu/codegen/program.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Unless `wanted` is open, a family may offer only the program with those options.
using Family = ProgramOffer(const Problem&, const Hardware&, const Recipe& wanted);

Family offer_depthwise_planes;
Family offer_depthwise_pixels;
Family offer_depthwise_toeplitz;
Family offer_causal_runs;
Family offer_causal_bands;
Family offer_gemm_mma;
Family offer_gemm_wgmma;
Family offer_gemm_planar;
Family offer_gemm_col2im;
Family offer_pointwise;
Family offer_thin;
Family offer_grouped_planes;
Family offer_grouped_pixels;
Family offer_gemm_simt;
Family offer_direct;
Family offer_elementwise;

/// The `offer` of a solver whose candidates are a family's programs.
struct Programs {
  Family* family;
  /// Its kernels use only what device/amdgcn.cuh has too, so they run on AMD's GPUs, and on
  /// NVIDIA's before sm_80.
  bool portable = false;
  /// A few kernels serve all its problems, so that compiling them hardly counts.
  bool general = false;
  /// The options of its recipes that can change a launch and keep its kernel, with commas between.
  std::string_view launch_options;
  /// Its blocks fill the GPU once, and share the jobs out evenly beforehand.
  bool persistent = false;

  /// What the family offers, if the hardware has the instructions that its kernels use.
  [[nodiscard]] ProgramOffer on(const Hardware& hardware, const Problem& problem,
                                const Recipe& wanted = Recipe()) const;
  /// A few other programs with the same kernels.
  [[nodiscard]] std::vector<Program> variants_of(const Program& program, const Hardware& hardware,
                                                 const Problem& problem) const;
  Offer operator()(const Request& request) const;
};

/// They are named `cuda.NAME` or `hip.NAME`.
std::vector<Solver> own_solvers(Device::Kind device);

}  // namespace faltung::gpu
