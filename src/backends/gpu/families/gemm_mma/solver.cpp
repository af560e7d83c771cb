// The solver for kernel.cuh.
#include <algorithm>
#include <limits>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/families/gemm_mma/cost.hpp"
#include "backends/gpu/families/gemm_mma/program.hpp"
#include "backends/gpu/model/cost_model.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu {
namespace gemm {
namespace {

constexpr int64_t kMaxCount = 1 << 29;
constexpr int64_t kMaxStride = 256;
constexpr int64_t kMaxTaps = 1 << 14;

struct Schedule {
  Tiling tiling;
  int64_t splits = 1;
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    const kernels::GemmConfig& g = tiling.gemm;
    return std::tuple(g.columns.positions(), tiling.lowering->bundle, g.source.fold,
                      g.columns.count, g.pipeline.rows(), g.pipeline.ping_pong,
                      tiling.resident_blocks, tiling.weight_pass() ? g.pipeline.consumers : 0);
  }
};

std::string refusal(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take f64";
  if (problem.groups > 1 && has_one_channel_per_group(problem) && problem.out_channels <= 2) {
    return "depthwise layers have better kernels";
  }
  if (std::max(view(problem, Operand::w).elements(), problem.batch) > kMaxCount) {
    return "it counts samples and weights up to 2^29";
  }
  for (const Axis& axis : problem.axes) {
    if (axis.kernel > kMaxTaps) return "it takes up to 2^14 taps along an axis";
    if (axis.stride > kMaxStride) return "it takes strides up to 256";
    if (std::max({axis.in, axis.out * axis.stride, span(axis), axis.pad}) > kMaxCount) {
      return "it counts positions up to 2^29";
    }
  }
  return refusal_of_folds(problem);
}

/// The quickest number of splits, among those that fill the GPU a whole number of times.
Schedule schedule_of(const Tiling& tiling, const Hardware& hardware, const Recipe& wanted) {
  const JobCounts job = JobCounts::of(tiling);
  Schedule best{.tiling = tiling, .seconds = std::numeric_limits<double>::infinity()};
  const int64_t jobs = tiling.jobs();
  const int64_t at_once = int64_t{tiling.resident_blocks} * hardware.multiprocessors;
  for (const int64_t waves : {1, 2, 3, 5}) {
    int64_t length =
        ceil_div(jobs, std::max<int64_t>(waves * at_once / tiling.blocks_per_split(), 1));
    if (tiling.weight_pass()) length = std::min(length, kMaxTensorCoreSteps / tiling.steps());
    const int64_t splits = ceil_div(jobs, length);
    if (!wanted.allows("splits", splits) || jobs > kMaxCount ||
        length * tiling.k_tiles() > kMaxCount ||
        workspace_bytes(tiling, splits) / kernels::kChunkBytes > kMaxCount) {
      continue;
    }
    const double time = seconds(Counts::of(tiling, job, splits), hardware);
    if (time >= best.seconds) continue;
    best.splits = splits;
    best.seconds = time;
  }
  return best;
}

}  // namespace
}  // namespace gemm

ProgramOffer offer_gemm_mma(const Problem& problem, const Hardware& hardware,
                            const Recipe& wanted) {
  using namespace gemm;
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);

  const Problem merged = with_merged_axes(problem);
  const std::vector<Lowering> lowerings = lowerings_of(merged);
  std::vector<Schedule> schedules;
  const double hopeless = hopeless_ratio(wanted);
  double best = std::numeric_limits<double>::infinity();
  for (const Lowering& lowering : lowerings) {
    if (!wanted.allows("bundle", lowering.bundle) || !wanted.allows("fold", lowering.fold))
      continue;
    for_each_tiling(merged, lowering, hardware, wanted, [&](const Tiling& tiling) {
      const Schedule schedule = schedule_of(tiling, hardware, wanted);
      if (wanted.is_open()) best = std::min(best, schedule.seconds);
      if (schedule.seconds < hopeless * best) schedules.push_back(schedule);
    });
    std::erase_if(schedules, [&](const Schedule& s) { return s.seconds > hopeless * best; });
  }
  return shortlist(std::move(schedules), wanted, [](const Schedule& schedule) {
    const auto& [tiling, splits, seconds] = schedule;
    Program program = program_of(tiling, splits);
    program.cost = seconds;
    program.estimate = estimate_of<Costs>(Counts::of(tiling, JobCounts::of(tiling), splits));
    return program;
  });
}

}  // namespace faltung::gpu
