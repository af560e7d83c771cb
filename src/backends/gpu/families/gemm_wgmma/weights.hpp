// The launches of weights.cuh.
#pragma once

#include "backends/gpu/families/gemm_wgmma/layer.hpp"

namespace faltung::gpu::wgmma {

Launch packing(const Layer& layer);

/// The partial sums in one split of a weight pass: those of the weights by filter, tap and channel,
/// and then the bias's.
int64_t split_size(const Problem& problem);
/// Whether the channels of both sides come in the runs that the reduction takes.
bool has_runs(const Problem& problem);
/// Adds them up, for any family that leaves its own in that order.
Launch reduction(const Problem& problem, int64_t splits);

}  // namespace faltung::gpu::wgmma
