#pragma once

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// Ends a weight-pass program whose kernel splits its sums `splits` ways (see SplitKArguments). It
/// adds their workspace, the launch that reduces them, and its cost. If the problem has a dw, the
/// sums go there and to its db.
void add_split_k_reduction(Program& program, const Problem& whole, int64_t splits,
                           const Hardware& hardware);

/// How many threads share each of `sums` sums in the reduction. It is a power of two.
int split_k_lanes(int64_t sums, int64_t splits);

/// The seconds that the reduction adds to a program's cost.
double split_k_seconds(const Problem& problem, int64_t splits, const Hardware& hardware);

}  // namespace faltung::gpu
