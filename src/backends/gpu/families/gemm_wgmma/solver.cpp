// The solver `wgmma`: dense and grouped layers on sm_90a, as an implicit GEMM whose operands both
// stay in shared memory. config.hpp says how a convolution becomes a product.
//
// Blocks are persistent. A producer warpgroup has the TMA copy channels-last boxes, or transposes
// channels-first ones through its registers, and consumer warpgroups multiply. Wide layers are
// bound by the tensor cores, and pointwise and narrow ones by global memory.
#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>

#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu {
namespace wgmma {
namespace {

template <class Kind>
ProgramOffer offer(const Layer& layer, const Hardware& hardware, const Recipe& wanted) {
  std::vector<Kind> schedules;
  double best = std::numeric_limits<double>::infinity();
  for_each_schedule(layer, hardware, wanted, [&](const Kind& schedule) {
    if (wanted.is_open()) best = std::min(best, schedule.seconds);
    if (schedule.seconds <= hopeless_ratio(wanted) * best) schedules.push_back(schedule);
  });
  return shortlist(std::move(schedules), wanted,
                   [&](const Kind& schedule) { return program_of(layer, schedule); });
}

}  // namespace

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

}  // namespace wgmma

ProgramOffer offer_gemm_wgmma(const Problem& problem, const Hardware& hardware,
                              const Recipe& wanted) {
  using namespace wgmma;
  if (hardware.capability != 90) return ProgramOffer::decline("it needs sm_90a");
  const Layer layer(with_merged_axes(problem));
  const std::string reason = layer.refusal();
  if (problem.pass != Pass::weight) {
    return reason.empty() ? offer<ForwardSchedule>(layer, hardware, wanted)
                          : ProgramOffer::decline(reason);
  }
  ProgramOffer offered =
      reason.empty() ? offer<GradSchedule>(layer, hardware, wanted) : ProgramOffer::decline(reason);
  std::ranges::move(flat_programs(layer, hardware, wanted), std::back_inserter(offered.programs));
  std::ranges::stable_sort(offered.programs, {}, &Program::cost);
  return offered;
}

}  // namespace faltung::gpu
