#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/weight_runs/config.hpp"

namespace faltung::gpu {

/// For a matrix that has a row for each channel of the pass's target, and so many runs in each tap.
kernels::WeightRunsArguments weight_runs(const Problem& problem, int64_t runs);

/// The partial sums in one split of a weight pass: those of the weights by filter, tap and channel,
/// and then the bias's.
int64_t split_size(const Problem& problem);
/// Whether the channels of both sides come in the runs that their reduction takes.
bool has_runs(const Problem& problem);
/// That reduction. If the problem has a dw, the sums go there and to its db.
Launch reduction_in_runs(const Problem& whole, int64_t splits);

}  // namespace faltung::gpu
