#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/gemm_mma/tiling.hpp"

namespace faltung::gpu::gemm {

/// The product's launch, after one that packs the weights or before the split-K reduction.
Program program_of(const Tiling& tiling, int64_t splits);

}  // namespace faltung::gpu::gemm
