#include "backends/gpu/slabs.hpp"

#include <algorithm>
#include <bit>

namespace faltung::gpu {
namespace {

constexpr int kThreads = kernels::kSlabThreads;
/// Leaves a block 32 adjacent bytes of each slab.
constexpr int64_t kMostLanes = 32;
constexpr int64_t kSplitsPerLane = 4;
constexpr int64_t kEnoughThreads = 64 << 10;

int64_t sums_of(const Problem& problem) {
  return view(problem, Operand::w).elements() + bias_view(problem).elements();
}

}  // namespace

double slab_seconds(const Problem& problem, int64_t splits, const Hardware& hardware) {
  const auto bytes = static_cast<double>(splits * sums_of(problem) * sum_size(problem.dtype));
  return kLaunchSeconds + 2 * bytes / hardware.bandwidth;
}

int slab_lanes(int64_t sums, int64_t splits) {
  const int64_t wanted =
      std::min({ceil_div(splits, kSplitsPerLane), ceil_div(kEnoughThreads, sums), kMostLanes});
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
}

void finish_with_slabs(Program& program, const Problem& problem, int64_t splits,
                       const Hardware& hardware) {
  const int lanes = slab_lanes(sums_of(problem), splits);
  const kernels::SlabArguments arguments{.geometry = geometry_of(problem),
                                         .biases = bias_view(problem).elements(),
                                         .splits = static_cast<int>(splits),
                                         .lanes = lanes};
  program.launches.push_back(
      {.source = instantiate({"slabs.cuh", "add_slabs", "SlabArguments", problem.dtype}),
       .blocks = ceil_div(sums_of(problem), kThreads / lanes),
       .threads = kThreads,
       .shared_bytes = kernels::kSettlingBytes + kThreads * sum_size(problem.dtype),
       .arguments = as_bytes(arguments),
       .eager = true});
  program.workspace_size = splits * sums_of(problem) * sum_size(problem.dtype);
  program.cost += slab_seconds(problem, splits, hardware);
}

}  // namespace faltung::gpu
