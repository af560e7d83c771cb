#pragma once

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// Ends a weight-pass program whose kernel splits its sums `splits` ways (see SplitKArguments). It
/// adds their workspace and the launch that reduces them. If the problem has a dw, the sums go
/// there and to its db.
void add_split_k_reduction(Program& program, const Problem& whole, int64_t splits);

/// How a weight pass on tensor cores shares out its jobs, with one block in each multiprocessor.
struct SplitK {
  int64_t waves;
  int64_t most_jobs;  ///< In one split.
  int64_t splits;

  /// It fills as few waves as keep the sums accurate. Each split has `across` blocks, and each job
  /// takes so many `steps` of the tensor cores.
  SplitK(int64_t jobs, int steps, int64_t across, const Hardware& hardware);
};

/// How many threads share each of `sums` sums in the reduction. It is a power of two.
int split_k_lanes(int64_t sums, int64_t splits);

/// Of all splits' partial sums.
double split_k_bytes(const Problem& problem, int64_t splits);

}  // namespace faltung::gpu
