#pragma once

#include "backends/gpu/program.hpp"

namespace faltung::gpu {

/// Ends a weight-pass program whose kernel leaves `splits` slabs (see SlabArguments): adds their
/// workspace, the launch that sums them, and its cost.
void finish_with_slabs(Program& program, const Problem& problem, int64_t splits,
                       const Hardware& hardware);

/// The threads that share each of `sums` sums over `splits` slabs: a power of two.
int slab_lanes(int64_t sums, int64_t splits);

/// What that adds to the cost.
double slab_seconds(const Problem& problem, int64_t splits, const Hardware& hardware);

}  // namespace faltung::gpu
