#include "backends/gpu/codegen/split_k.hpp"

#include <algorithm>
#include <bit>

#include "backends/gpu/codegen/literal.hpp"
#include "problem/accuracy.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu {
namespace {

constexpr int kThreads = kernels::kSplitKThreads;
/// With this many lanes, a block still reads 32 adjacent bytes of each split's partial sums.
constexpr int64_t kMaxLanes = 32;
constexpr int64_t kSplitsPerLane = 4;
constexpr int64_t kEnoughThreads = 64 << 10;

int64_t sums_of(const Problem& problem) {
  return view(problem, Operand::w).elements() + view(problem, Operand::bias).elements();
}

}  // namespace

double split_k_bytes(const Problem& problem, int64_t splits) {
  return static_cast<double>(splits * sums_of(problem) * sum_size(problem.dtype));
}

SplitK::SplitK(int64_t jobs, int steps, int64_t across, const Hardware& hardware)
    : waves(
          ceil_div(across * ceil_div(jobs, kMaxTensorCoreSteps / steps), hardware.multiprocessors)),
      most_jobs(ceil_div(jobs, waves * hardware.multiprocessors / across)),
      splits(ceil_div(jobs, most_jobs)) {}

int split_k_lanes(int64_t sums, int64_t splits) {
  const int64_t wanted =
      std::min({ceil_div(splits, kSplitsPerLane), ceil_div(kEnoughThreads, sums), kMaxLanes});
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
}

void add_split_k_reduction(Program& program, const Problem& whole, int64_t splits) {
  const bool backward = whole.dw.has_value();
  const Problem problem = backward ? weight_pass_of(whole) : whole;
  const int lanes = split_k_lanes(sums_of(problem), splits);
  const kernels::SplitKArguments arguments{.problem = device_problem(problem),
                                           .biases = view(problem, Operand::bias).elements(),
                                           .splits = static_cast<int>(splits),
                                           .lanes = lanes,
                                           .backward = backward,
                                           .dense = is_dense(problem, Operand::w, Channels::first)};
  program.launches.push_back(
      {.source = instantiate({"device/split_k.cuh", "reduce_split_k", "SplitKArguments",
                              problem.dtype, kernels::literal(has_elements(problem, Operand::w))}),
       .blocks = ceil_div(sums_of(problem), kThreads / lanes),
       .threads = kThreads,
       .shared_bytes = kernels::kResolverBytes + kThreads * sum_size(problem.dtype),
       .arguments = as_bytes(arguments),
       .waits_itself = true});
  program.workspace_size = splits * sums_of(problem) * sum_size(problem.dtype);
}

}  // namespace faltung::gpu
