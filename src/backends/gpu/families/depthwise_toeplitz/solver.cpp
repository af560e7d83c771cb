// The solver for kernel.cuh: depthwise problems with large filters.
#include <algorithm>
#include <span>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/depthwise_limits.hpp"
#include "backends/gpu/families/depthwise_toeplitz/boxes.hpp"
#include "backends/gpu/families/depthwise_toeplitz/schedules.hpp"
#include "backends/gpu/families/depthwise_toeplitz/tilings.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(SmemPlanes, extent, stride, skew, adjacent, unit_across, unit_columns, threads,
                async)
FALTUNG_LITERAL(ToeplitzAxis, kernel, dilation, pad, haloed, lead)
FALTUNG_LITERAL(ToeplitzConfig, axes, weight_pass, accumulate, element_bytes, source, target,
                stages, tma, rows, chunks, tile_warps, tap_warps, slices, pairs)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace toeplitz {
namespace {

using enum kernels::BoxAxis;
using kernels::ToeplitzConfig;

/// With fewer, plain multiply-adds keep up with memory, unless the layout changes on the way. An
/// f32 takes four times the products, and only twice the bytes.
constexpr int64_t kMinTaps = 20;
constexpr int64_t kMinTapsInF32 = 49;

std::array<int64_t, 3> boxes_of(const View& target, const ToeplitzConfig& config) {
  std::array<int64_t, 3> boxes{};
  for (int a = 0; a < 3; ++a)
    boxes.at(a) = ceil_div(target.sizes.at(kDepthAxis + a), config.target.extent[kDepthAxis + a]);
  return boxes;
}

kernels::ToeplitzArguments arguments_of(const Schedule& schedule, const Problem& problem) {
  const auto boxes = boxes_of(view(problem, target_of(problem)), schedule.config);
  kernels::ToeplitzArguments arguments{
      .problem = device_problem(problem),
      .source = tensor_ref(problem, source_of(problem)),
      .target = tensor_ref(problem, target_of(problem)),
      .w = tensor_ref(problem, Operand::w).strides,
      .batch = static_cast<int>(problem.batch),
      .channels = static_cast<int>(problem.groups),
      .channel_groups = ceil_div(problem.groups, schedule.config.channels()),
      .boxes = {boxes[0], boxes[1], boxes[2]},
      .jobs = static_cast<int>(schedule.jobs),
      .splits = schedule.splits()};
  for (int a = 0; a < 3 && problem.pass == Pass::data; ++a) {
    arguments.w_first += (problem.axes.at(a).kernel - 1) * arguments.w.spatial[a];
    arguments.w.spatial[a] *= -1;
  }
  return arguments;
}

std::string options_of(const Schedule& schedule, const Problem& problem) {
  const ToeplitzConfig& config = schedule.config;
  return concat("box=", config.target.extent[kSampleAxis], 'x',
                join(std::span(config.target.extent).last(spatial_rank(problem)), "x"),
                ",lead=", std::abs(config.axes[kWidth].lead), ",line=", config.rows, 'x',
                config.chunks,
                config.weight_pass ? concat(",taps=", config.slices, 'x', config.pairs) : "",
                ",warps=", join(Dims{config.channels(), config.tap_warps, config.tile_warps}, "x"),
                ",stages=", config.stages, config.tma ? ",tma=1" : "",
                schedule.is_turned ? ",turned=1" : "", ",splits=", schedule.splits());
}

bool can_load_planes(const Problem& problem) {
  return adjacent_axis(problem, Operand::x) && adjacent_axis(problem, Operand::y);
}

/// A product takes eight columns of a filter row at once, so a tall filter is better on its side.
bool is_worth_turning(const Problem& problem) {
  const auto& [depth, height, width] = problem.axes;
  return height.kernel >= std::max<int64_t>(2 * width.kernel, 15) &&
         std::min(width.in, width.out) > 1 && !has_padding_modes(problem);
}

Problem turned(Problem problem) {
  std::swap(problem.axes[kHeight], problem.axes[kWidth]);
  for (Layout* layout : {&problem.x, &problem.w, &problem.y})
    std::swap(layout->spatial[kHeight], layout->spatial[kWidth]);
  return problem;
}

std::string refusal(const Problem& problem) {
  if (std::string reason = depthwise_refusal(problem); !reason.empty()) return reason;
  if (std::string reason = refusal_of_folds(problem); !reason.empty()) return reason;
  if (problem.dtype == DType::f64) return "it takes no f64";
  if (problem.out_channels != 1) return "it takes no channel multiplier";
  if (problem.pass == Pass::weight && problem.bias == Bias::x)
    return "it sums a bias gradient only over y";
  const bool mixed = nearest_order(problem, Operand::x) != nearest_order(problem, Operand::y);
  if (problem.dtype == DType::f32 ? taps(problem) < kMinTapsInF32
                                  : taps(problem) < kMinTaps && !mixed) {
    return "the filter is too small to gain";
  }
  if (std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.stride > 1; }))
    return "it takes only a stride of one";
  if (!can_load_planes(problem))
    return "neither the channels, the rows nor the columns of x or y are adjacent";
  return {};
}

void add_schedules(const Problem& problem, bool is_turned, const Hardware& hardware,
                   const Recipe& wanted, const std::function<void(const Schedule&)>& visit) {
  const View target = view(problem, target_of(problem));
  const auto split_bytes = static_cast<double>(4 * view(problem, Operand::w).elements());
  for_each_config(problem, hardware, wanted, [&](const ToeplitzConfig& config) {
    Schedule schedule{.config = config,
                      .is_turned = is_turned,
                      .jobs = ceil_div(problem.batch, config.target.extent[kSampleAxis]),
                      .counts = count(config, problem, hardware)};
    Counts& counts = schedule.counts;
    for (const int64_t boxes : boxes_of(target, config)) schedule.jobs *= boxes;
    if (counts.resident_blocks == 0 || schedule.jobs > kMaxBlocks / 2 ||
        !is_compact(config, problem)) {
      return;
    }

    const int64_t at_once = int64_t{counts.resident_blocks} * hardware.multiprocessors;
    const int64_t groups = ceil_div(problem.groups, config.channels()) * config.tap_groups();
    const int64_t chain =
        ceil_div(config.matrices(), config.tile_warps) * config.rows * config.chunks;
    for (const int64_t waves : {1, 2, 3, 4, 8}) {
      int64_t length = ceil_div(schedule.jobs, std::max<int64_t>(waves * at_once / groups, 1));
      if (config.weight_pass) length = std::min(length, ceil_div(kMaxTensorCoreSteps / 2, chain));
      if (std::exchange(schedule.jobs_per_split, length) == length) continue;
      counts.blocks = static_cast<double>(groups * schedule.splits());
      counts.jobs = static_cast<double>(length);
      if (config.weight_pass)
        counts.partial_bytes =
            split_bytes * static_cast<double>(schedule.splits() * config.tile_warps);
      schedule.seconds = seconds(counts, hardware);
      visit(schedule);
    }
  });
}

}  // namespace

void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const std::function<void(const Schedule&)>& visit) {
  if (wanted.allows("turned", 0)) add_schedules(problem, false, hardware, wanted, visit);
  if (is_worth_turning(problem) && can_load_planes(turned(problem)))
    add_schedules(turned(problem), true, hardware, wanted, visit);
}

Program program_of(const Schedule& schedule, const Problem& stated) {
  const Problem problem = schedule.is_turned ? turned(stated) : stated;
  const ToeplitzConfig& config = schedule.config;
  Instantiation kernel{"families/depthwise_toeplitz/kernel.cuh",
                       "depthwise_bands",
                       "ToeplitzArguments",
                       problem.dtype,
                       literal(config),
                       schedule.counts.resident_threads};
  const kernels::ToeplitzArguments arguments = arguments_of(schedule, problem);
  Launch launch{.blocks = static_cast<int64_t>(schedule.counts.blocks),
                .threads = config.threads(),
                .shared_bytes = schedule.counts.shared_bytes,
                .arguments = as_bytes(arguments)};
  if (config.tma) {
    kernel.file = "families/depthwise_toeplitz/tma_kernel.cuh";
    kernel.function = "depthwise_bands_tma";
    kernel.arguments = "__grid_constant__ ToeplitzTmaArguments";
    launch.arguments = as_bytes(kernels::ToeplitzTmaArguments{.rest = arguments});
    launch.mappings = {mapping_of(config.source, problem, source_of(problem)),
                       mapping_of(config.target, problem, target_of(problem))};
  }
  launch.source = instantiate(kernel);
  Program program{.options = options_of(schedule, problem), .launches = {launch}};
  if (config.weight_pass)
    add_split_k_reduction(program, problem, schedule.splits() * config.tile_warps);
  program.cost = schedule.seconds;
  program.estimate = estimate_of<Costs>(schedule.counts);
  return program;
}

}  // namespace toeplitz

ProgramOffer offer_depthwise_toeplitz(const Problem& problem, const Hardware& hardware,
                                      const Recipe& wanted) {
  using namespace toeplitz;
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);
  return shortlist_among<Schedule>(
      [&](const auto& visit) { for_each_schedule(problem, hardware, wanted, visit); }, wanted,
      [&](const Schedule& schedule) { return program_of(schedule, problem); });
}

}  // namespace faltung::gpu
