// The solver for kernel.cuh.
#include "backends/gpu/families/gemm_simt/config.hpp"

#include <algorithm>
#include <numeric>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(SimtConfig, weight_pass, reversed, rows, columns, source_channels_last,
                right_along_sum, lanes_along_columns)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::kSimtSide;
using kernels::SimtConfig;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/gemm_simt/hopper_costs.inc"
};

constexpr int kThreads = kSimtSide * kSimtSide;
constexpr int64_t kMaxPosition = kernels::Coordinate::kNowhere / 4;
constexpr int64_t kMaxOffset = 1 << 30;

struct Schedule {
  SimtConfig config;
  kernels::SimtArguments arguments;
  Workload workload;
  double seconds = 0;

  [[nodiscard]] std::pair<int, int> kind() const { return {config.rows, config.columns}; }
};

std::string refusal(const Problem& problem) {
  if (problem.pass != Pass::weight && most_terms(problem) > kMaxPlainTerms) {
    return "it sums up to 2^15 products for each result";
  }
  for (const Operand operand : kFactors) {
    const View shape = view(problem, operand);
    if (std::max(shape.elements(), shape.max_offset() - shape.min_offset()) > kMaxOffset) {
      return "it counts elements up to 2^30";
    }
  }
  double padded_x = static_cast<double>(problem.batch);
  for (const Axis& axis : problem.axes) {
    if (std::max({axis.in, axis.out * axis.stride, span(axis), axis.pad}) > kMaxPosition) {
      return "it counts positions up to 2^27";
    }
    padded_x *= static_cast<double>(round_up(axis.in, axis.stride));
  }
  return padded_x > kMaxOffset ? "it counts elements up to 2^30" : "";
}

/// All but what depends on the tile.
kernels::SimtArguments arguments_of(const Problem& problem) {
  const bool reversed = problem.pass == Pass::data;
  const Layout& w = problem.w;
  const bool weight_pass = problem.pass == Pass::weight;
  const int64_t out_stride = weight_pass ? problem.y.channel : w.outer;
  Problem partials = problem;
  if (weight_pass) partials.w = dense_layout(problem, Operand::w, Channels::first);
  kernels::SimtArguments arguments{
      .problem = device_problem(problem),
      .source = tensor_ref(problem, source_of(problem)),
      .target = tensor_ref(problem, target_of(problem)),
      .w = tensor_ref(partials, Operand::w).strides,
      .right_group_stride = problem.out_channels * out_stride,
      .right_column_stride = reversed ? w.channel : out_stride,
      .source_channels = reversed ? problem.out_channels : problem.in_channels,
      .target_channels = static_cast<int>(reversed ? problem.in_channels : problem.out_channels),
      .groups = problem.groups,
      .sites = static_cast<int>(problem.batch)};
  if (reversed) arguments.w.channel = w.outer;

  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    const auto stride = static_cast<int>(axis.stride);
    const auto dilation = static_cast<int>(axis.dilation);
    const int common = std::gcd(stride, dilation);
    arguments.axes[a] = reversed ? kernels::SimtAxis{stride, ceil_div(axis.in, stride), 1,
                                                     -dilation / common, stride / common}
                                 : kernels::SimtAxis{1, axis.out, stride, dilation, 1};
    arguments.sites *= arguments.axes[a].sites.value;
    arguments.parts = int64_t{arguments.parts.value} * arguments.axes[a].phases.value;
  }
  return arguments;
}

Schedule schedule_of(const Problem& problem, const Hardware& hardware, const SimtConfig& config) {
  Schedule schedule{.config = config, .arguments = arguments_of(problem)};
  kernels::SimtArguments& arguments = schedule.arguments;
  const int size = sum_size(problem.dtype);
  const int sides = config.rows + config.columns;
  Workload& workload = schedule.workload;
  workload = {
      .costs = &kCosts,
      .threads = kThreads,
      .shared_bytes = kSimtSide * (config.rows * static_cast<int>(sizeof(kernels::Coordinate)) +
                                   (kSimtSide * sides + 8) * size),
      .resident_threads =
          resident_threads(size / 4 * (config.rows * config.columns + 2 * sides) + 32)};
  workload.count_bytes(problem);

  const int64_t terms = arguments.source_channels.value * taps(problem);
  arguments.column_blocks =
      ceil_div(arguments.target_channels, int64_t{kSimtSide} * config.columns);
  workload.blocks =
      ceil_div(config.weight_pass ? terms : arguments.sites, int64_t{kSimtSide} * config.rows) *
      arguments.column_blocks.value * problem.groups;
  int64_t length = ceil_div(terms, arguments.parts.value);
  if (config.weight_pass) {
    const int64_t at_once =
        int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
    length = ceil_div(arguments.sites, std::max<int64_t>(2 * at_once / workload.blocks, 1));
    length = std::min(round_up(length, kSimtSide), kMaxPlainTerms);
    arguments.sites_per_split = static_cast<int>(length);
    arguments.parts = ceil_div(arguments.sites, length);
  }
  workload.blocks *= arguments.parts.value;

  const double sums = config.rows * config.columns;
  workload.jobs = static_cast<double>(ceil_div(length, kSimtSide));
  workload.fixed_instructions = 300 + 12 * sums;
  workload.multiply_adds = kSimtSide * size / 4.0 * sums;
  workload.instructions = kSimtSide * size / 16.0 * sides;
  workload.copying_instructions = 12 * sides + 100;
  workload.shared_cycles = sides * (2.0 * size + 6);
  workload.waits = 0.5;
  if (config.weight_pass) workload.partial_bytes = split_k_bytes(problem, arguments.parts.value);
  schedule.seconds = workload.seconds(hardware);
  return schedule;
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const auto& [config, arguments, workload, seconds] = schedule;
  const std::string template_arguments = literal(config);
  Program program = workload.program(concat("tile=", config.rows, 'x', config.columns), hardware,
                                     {"families/gemm_simt/kernel.cuh", "gemm_simt", "SimtArguments",
                                      problem.dtype, template_arguments},
                                     as_bytes(arguments));
  if (config.weight_pass) add_split_k_reduction(program, problem, arguments.parts.value);
  return program;
}

}  // namespace

ProgramOffer offer_gemm_simt(const Problem& problem, const Hardware& hardware,
                             const Recipe& wanted) {
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);
  const auto last = [&](Operand operand) {
    return nearest_order(problem, operand) == Channels::last;
  };
  const bool weight_pass = problem.pass == Pass::weight;
  const bool reversed = problem.pass == Pass::data;
  SimtConfig config{.weight_pass = weight_pass,
                    .reversed = reversed,
                    .source_channels_last = last(source_of(problem)),
                    .right_along_sum = weight_pass ? !last(Operand::y) : !reversed,
                    .lanes_along_columns = !weight_pass && last(written(problem))};
  std::vector<Schedule> schedules;
  for (const int rows : {2, 4, 8}) {
    for (const int columns : {1, 2, 4, 8}) {
      config.rows = rows;
      config.columns = columns;
      const Schedule schedule = schedule_of(problem, hardware, config);
      if (schedule.workload.blocks <= kMaxBlocks) schedules.push_back(schedule);
    }
  }
  return shortlist(std::move(schedules), wanted, [&](const Schedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
