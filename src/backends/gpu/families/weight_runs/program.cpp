#include "backends/gpu/families/weight_runs/program.hpp"

#include <numeric>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu {
namespace {

constexpr int kRun = kernels::WeightRunsArguments::kRun;

}  // namespace

kernels::WeightRunsArguments weight_runs(const Problem& problem, int64_t runs) {
  const int64_t rows = view(problem, target_of(problem)).sizes[1];
  const int64_t inner_runs =
      problem.w.channel == 1 ? runs : std::gcd(runs, problem.pass == Pass::weight ? 8 : 2);
  return {.problem = device_problem(problem),
          .inner_runs = inner_runs,
          .taps = taps(problem),
          .outer_runs = runs / inner_runs,
          .height = problem.axes[kHeight].kernel,
          .width = problem.axes[kWidth].kernel,
          .reversed = problem.pass == Pass::data,
          .threads = static_cast<int>(rows * taps(problem) * runs),
          .group_rows = rows / problem.groups};
}

int64_t split_size(const Problem& problem) {
  return view(problem, Operand::w).elements() + view(problem, Operand::bias).elements();
}

bool has_runs(const Problem& problem) {
  return (problem.in_channels | problem.out_channels) % kRun == 0;
}

Launch reduction_in_runs(const Problem& whole, int64_t splits) {
  const Problem problem = whole.dw ? weight_pass_of(whole) : whole;
  constexpr int kThreads = kernels::kSplitKThreads;
  const Layout& w = problem.w;
  kernels::WeightRunsArguments arguments = weight_runs(problem, problem.in_channels / kRun);
  arguments.backward = whole.dw.has_value();
  arguments.splits = static_cast<int>(splits);
  arguments.split_size = split_size(problem);
  arguments.lanes = split_k_lanes(arguments.split_size / kRun, splits);
  const int64_t steps =
      w.outer | w.spatial[0] | w.spatial[1] | w.spatial[2] | w.alignment / size_of(problem.dtype);
  const bool in_packs = w.channel == 1 && steps % kRun == 0;
  return {.source = instantiate({"families/weight_runs/kernel.cuh", "reduce_runs",
                                 "WeightRunsArguments", problem.dtype, kernels::literal(in_packs)}),
          .blocks = ceil_div(arguments.split_size / kRun, kThreads / arguments.lanes),
          .threads = kThreads,
          .shared_bytes = kernels::kResolverBytes + kRun * kThreads * sum_size(problem.dtype),
          .arguments = as_bytes(arguments),
          .waits_itself = true};
}

}  // namespace faltung::gpu
