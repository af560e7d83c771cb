// A lowering cut into jobs, k-tiles and blocks of columns.
#pragma once

#include <functional>

#include "backends/gpu/codegen/recipe.hpp"
#include "backends/gpu/families/gemm_mma/lowering.hpp"
#include "backends/gpu/runtime/hardware.hpp"

namespace faltung::gpu::gemm {

struct Tiling {
  const Problem* problem = nullptr;
  const Lowering* lowering = nullptr;
  kernels::GemmConfig gemm;
  int resident_blocks = 1;  ///< In one multiprocessor.

  [[nodiscard]] bool weight_pass() const { return problem->pass == Pass::weight; }
  [[nodiscard]] int64_t boxes(int a) const {
    return ceil_div(lowering->axes.at(a).cells, gemm.box[a]);
  }
  [[nodiscard]] int64_t jobs() const {
    return ceil_div(problem->batch, gemm.samples) * boxes(0) * boxes(1) * boxes(2);
  }
  [[nodiscard]] int64_t parts(int a) const {
    return ceil_div(lowering->axes.at(a).window, gemm.part[a]);
  }
  [[nodiscard]] int64_t plane_blocks() const {
    return ceil_div(lowering->source_channels, int64_t{gemm.source.planes} * gemm.source.width);
  }
  [[nodiscard]] int64_t k_tiles() const { return parts(0) * parts(1) * parts(2) * plane_blocks(); }
  [[nodiscard]] int64_t bundles() const { return ceil_div(problem->groups, lowering->bundle); }
  [[nodiscard]] int64_t column_blocks() const {
    return ceil_div(lowering->target_channels, gemm.columns.channels);
  }
  [[nodiscard]] int64_t blocks_per_split() const {
    return bundles() * column_blocks() * (weight_pass() ? k_tiles() : 1);
  }
  /// The tensor-core steps in one iteration of the pipeline.
  [[nodiscard]] int steps() const {
    const int cells_per_step = 2 * chunk_size(problem->dtype);
    return weight_pass() ? static_cast<int>(ceil_div(gemm.cells(), cells_per_step)) : gemm.steps();
  }
};

/// Calls `visit` with each tiling that is worth an estimate and fits the hardware.
void for_each_tiling(const Problem& problem, const Lowering& lowering, const Hardware& hardware,
                     const Recipe& wanted, const std::function<void(const Tiling&)>& visit);

}  // namespace faltung::gpu::gemm
