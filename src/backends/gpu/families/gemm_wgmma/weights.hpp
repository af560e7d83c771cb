// The launches of weights.cuh.
#pragma once

#include "backends/gpu/families/gemm_wgmma/layer.hpp"

namespace faltung::gpu::wgmma {

Launch packing(const Layer& layer);

/// The partial sums in one split of a weight pass: those of the weights by filter, tap and channel,
/// and then the bias's.
int64_t split_size(const Problem& problem);
/// Adds them up. cuda.planar leaves its own in the same order.
Launch reduction(const Problem& problem, int64_t splits);

}  // namespace faltung::gpu::wgmma
