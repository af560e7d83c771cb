#pragma once

#include "backends/gpu/gemm/tiling.hpp"
#include "backends/gpu/program.hpp"

namespace faltung::gpu::gemm {

/// As part of a kernel's config.
std::string literal(const kernels::Crew& crew);

/// The product's launch, after the one that packs the weights or before the one that sums slabs.
Program program_of(const Tiling& tiling, int64_t splits);

}  // namespace faltung::gpu::gemm
