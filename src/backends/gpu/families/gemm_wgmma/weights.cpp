#include "backends/gpu/families/gemm_wgmma/weights.hpp"

#include <numeric>

#include "backends/gpu/codegen/split_k.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu::wgmma {
namespace {

using kernels::kChunkBytes;

constexpr int kRun = kernels::WeightRunsArguments::kRun;
constexpr int kPackingThreads = 256;

/// `run` is the channels of one thread.
kernels::WeightRunsArguments weight_runs(const Layer& layer, int run) {
  const Problem& problem = layer.problem;
  // Only the packed matrix has the zeros of a bundle.
  const int64_t runs = ceil_div(
      problem.pass == Pass::weight ? problem.in_channels : layer.channels(layer.source), run);
  const int64_t inner_runs =
      problem.w.channel == 1 ? runs : std::gcd(runs, problem.pass == Pass::weight ? 8 : 2);
  return {.problem = device_problem(problem),
          .inner_runs = inner_runs,
          .taps = taps(problem),
          .outer_runs = runs / inner_runs,
          .height = problem.axes[kHeight].kernel,
          .width = problem.axes[kWidth].kernel,
          .reversed = layer.is_reversed(),
          .threads = static_cast<int>(layer.all_channels(layer.target) * taps(problem) * runs),
          .group_rows = layer.group_channels(layer.target),
          .bundled_groups = layer.bundled_groups()};
}

}  // namespace

Launch packing(const Layer& layer) {
  const kernels::WeightRunsArguments arguments =
      weight_runs(layer, kChunkBytes / layer.element_bytes());
  return {
      .source = instantiate({"families/gemm_wgmma/weights.cuh", "wgmma_pack", "WeightRunsArguments",
                             layer.problem.dtype, kernels::literal(layer.is_grouped())}),
      .blocks = ceil_div(arguments.threads, kPackingThreads),
      .threads = kPackingThreads,
      .arguments = as_bytes(arguments)};
}

int64_t split_size(const Problem& problem) {
  return view(problem, Operand::w).elements() + view(problem, Operand::bias).elements();
}

bool has_runs(const Problem& problem) {
  return (problem.in_channels | problem.out_channels) % kRun == 0;
}

Launch reduction(const Problem& whole, int64_t splits) {
  const Problem problem = whole.dw ? weight_pass_of(whole) : whole;
  const Layer layer(problem);
  constexpr int kThreads = kernels::kSplitKThreads;
  const Layout& w = problem.w;
  kernels::WeightRunsArguments arguments = weight_runs(layer, kRun);
  arguments.backward = whole.dw.has_value();
  arguments.splits = static_cast<int>(splits);
  arguments.split_size = split_size(problem);
  arguments.lanes = split_k_lanes(arguments.split_size / kRun, splits);
  const bool in_packs = w.channel == 1 && (w.outer | w.spatial[0] | w.spatial[1] | w.spatial[2] |
                                           w.alignment / layer.element_bytes()) %
                                                  kRun ==
                                              0;
  return {.source = instantiate({"families/gemm_wgmma/weights.cuh", "wgmma_reduce",
                                 "WeightRunsArguments", problem.dtype, kernels::literal(in_packs)}),
          .blocks = ceil_div(arguments.split_size / kRun, kThreads / arguments.lanes),
          .threads = kThreads,
          .shared_bytes = kernels::kResolverBytes + kRun * kThreads * sum_size(problem.dtype),
          .arguments = as_bytes(arguments),
          .waits_itself = true};
}

}  // namespace faltung::gpu::wgmma
