// The solver for kernel.cuh: 16-bit depthwise problems with large filters.
#include <algorithm>
#include <cmath>
#include <span>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/depthwise_limits.hpp"
#include "backends/gpu/families/depthwise_toeplitz/tilings.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(SmemPlanes, channels, samples, extent, pitch, channels_last, unit_channels,
                unit_columns)
FALTUNG_LITERAL(ToeplitzAxis, kernel, dilation, pad, haloed)
FALTUNG_LITERAL(ToeplitzConfig, axes, reversed, accumulate, source, target, chunks, tile_warps,
                tap_warps, matrices, pairs)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace toeplitz {
namespace {

using kernels::kMatrixRows;
using kernels::SmemPlanes;
using kernels::ToeplitzConfig;

/// With fewer, plain multiply-adds keep up with memory, unless the layout changes on the way.
constexpr int64_t kMinTaps = 20;
constexpr int kSpareRegisters = 36;
constexpr int kUnitInstructions = 22;
constexpr int kJobInstructions = 60;

struct Schedule {
  ToeplitzConfig config;
  int64_t jobs = 0;
  int64_t jobs_per_split = 0;
  Workload workload;
  double seconds = 0;

  [[nodiscard]] std::array<int, 5> kind() const {
    return {config.target.channels, config.matrix_rows(), config.chunks, config.threads(),
            config.matrices * config.pairs};
  }
  [[nodiscard]] int64_t splits() const { return ceil_div(jobs, jobs_per_split); }
};

int rounds(const SmemPlanes& planes, const ToeplitzConfig& config) {
  return static_cast<int>(ceil_div(planes.units(), config.threads()));
}

int64_t boxes_along(const Problem& problem, const ToeplitzConfig& config, int a) {
  return ceil_div(view(problem, target_of(problem)).sizes.at(2 + a), config.target.extent[a]);
}

/// Whether every offset within a box fits 32 bits. A border may repeat any part of its axis.
bool is_compact(const SmemPlanes& planes, const Problem& problem, Operand operand) {
  const Layout& layout = member(problem, operand);
  const auto reach = [](int64_t count, int64_t stride) {
    return static_cast<double>(count) * std::abs(static_cast<double>(stride));
  };
  double total = reach(planes.samples - 1, layout.outer) + reach(planes.channels, layout.channel);
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    const int64_t repeated = axis.padding_mode == PaddingMode::zeros ? 0 : axis.in;
    total += reach(planes.extent[a] + repeated, layout.spatial.at(a));
  }
  return total < static_cast<double>(kMaxBlocks);
}

int registers(const Problem& problem, const ToeplitzConfig& config) {
  int count = kSpareRegisters + rounds(config.source, config) * config.source.unit_words();
  if (problem.pass == Pass::weight || config.accumulate) {
    count += rounds(config.target, config) * config.target.unit_words();
  }
  if (problem.pass == Pass::weight)
    return count + 4 * config.pairs * config.offsets() + 2 * config.chunks + 4;
  return count + config.matrices * (4 * config.chunks + 3) + config.offsets() +
         2 * std::min(config.window(), 8);
}

int shared_bytes(const Problem& problem, const ToeplitzConfig& config) {
  const int planes = 2 * config.tables_start();
  if (problem.pass == Pass::weight)
    return std::max(planes, 4 * config.exchange_size() * config.threads() / kWarp);
  return planes + 4 * config.target.channels * config.filter_rows() * config.table_size();
}

/// Adds one trip of a box between global and shared memory.
void count_copy(Workload& job, const SmemPlanes& planes, const ToeplitzConfig& config,
                const Problem& problem) {
  const double units = 1.0 * planes.units() / config.threads();
  const int packs = planes.channels_last ? 2 : planes.unit_channels;
  const int shuffles = planes.channels_last ? 2 * planes.unit_channels : planes.unit_channels;
  job.instructions += rounds(planes, config) * (kUnitInstructions + 5 * packs + shuffles);

  // Channels-last, each pixel's piece is in a line of its own unless the box has all channels.
  const double warp_bytes = 2.0 * kWarp * planes.unit_channels * planes.unit_columns;
  const double pieces = planes.channels_last ? warp_bytes / (2 * planes.channels) : 0;
  const double lines = std::min(pieces, pieces * static_cast<double>(problem.groups) / 64);
  job.shared_cycles += units * (std::max({lines, warp_bytes / 128, 1.0 * packs}) +
                                std::max(warp_bytes / 128, 1.0 * planes.unit_channels));
}

/// What one warp does for one job.
Workload count_job(const Problem& problem, const ToeplitzConfig& config) {
  Workload job{.instructions = kJobInstructions};
  count_copy(job, config.source, config, problem);
  count_copy(job, config.target, config, problem);

  int blocks = 0;  // Of the band, that meet the window.
  for (int chunk = 0; chunk < config.chunks; ++chunk) {
    blocks += std::clamp(config.window() - config.met(chunk, 0), 0, config.offsets()) -
              std::clamp(-config.met(chunk, 0), 0, config.offsets());
  }
  if (problem.pass == Pass::weight) {
    const auto tiles = static_cast<double>(
        ceil_div(config.matrix_rows(), int64_t{kMatrixRows} * config.tile_warps));
    job.matrix_products = tiles * config.pairs * blocks;
    job.shared_cycles += tiles * (2 * config.chunks + 4 * config.pairs * config.window());
    job.instructions +=
        tiles * (40 + config.chunks + config.pairs * (10 + config.window() + blocks));
    return job;
  }
  const auto tiles = static_cast<double>(
      ceil_div(config.matrix_rows(), int64_t{kMatrixRows} * config.tile_warps * config.matrices));
  const double steps = tiles * config.filter_rows();
  job.matrix_products = steps * config.matrices * blocks / 2;
  job.shared_cycles += steps * (config.offsets() + 2 * config.matrices * config.window()) +
                       2 * tiles * config.matrices * config.chunks;
  job.instructions += steps * (2 * config.offsets() +
                               config.matrices * (4 + config.window() / 2.0 + 0.7 * blocks)) +
                      tiles * config.matrices * (50 + 12 * config.chunks);
  return job;
}

/// The bytes that come from the L2 cache again: halos, half-used sectors, and other blocks of taps.
double reread_bytes(const Problem& problem, const Schedule& schedule) {
  const ToeplitzConfig& config = schedule.config;
  double staged = 0;
  for (const SmemPlanes& planes : {config.source, config.target}) {
    const double piece = 2.0 * planes.channels;
    const bool partial = planes.channels_last && planes.channels < problem.groups;
    const double waste = partial ? std::max(64 / piece, 1.0) : 1;
    staged += 2.0 * waste * planes.rows() * planes.extent[kWidth];
  }
  staged *= static_cast<double>(schedule.jobs * problem.groups * config.tap_groups());
  return std::max(staged - bytes_moved(problem), 0.0);
}

void add_schedules(const Problem& problem, const Hardware& hardware, const ToeplitzConfig& config,
                   std::vector<Schedule>& schedules) {
  Schedule schedule{.config = config, .jobs = ceil_div(problem.batch, config.target.samples)};
  for (int a = 0; a < 3; ++a) schedule.jobs *= boxes_along(problem, config, a);
  Workload& workload = schedule.workload;
  workload = {.threads = config.threads(),
              .shared_bytes = shared_bytes(problem, config),
              .resident_threads = resident_threads(registers(problem, config))};
  const int64_t at_once =
      int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
  if (at_once == 0 || schedule.jobs > kMaxBlocks / 2 ||
      !is_compact(config.source, problem, source_of(problem)) ||
      !is_compact(config.target, problem, target_of(problem))) {
    return;
  }

  const bool weight_pass = problem.pass == Pass::weight;
  const Workload job = count_job(problem, config);
  const int64_t groups = ceil_div(problem.groups, config.target.channels) * config.tap_groups();
  const int64_t chain =
      ceil_div(config.matrix_rows(), int64_t{kMatrixRows} * config.tile_warps) * config.chunks;
  const double setup =
      weight_pass ? config.pairs * (60 + 4.0 * config.offsets())
                  : 40.0 * config.filter_rows() * config.table_size() / (kWarp * config.tile_warps);
  workload.bytes = bytes_moved(problem);
  workload.reread_bytes = reread_bytes(problem, schedule);
  for (const int64_t waves : {1, 2, 3, 4, 8}) {
    int64_t length = ceil_div(schedule.jobs, std::max<int64_t>(waves * at_once / groups, 1));
    if (weight_pass) length = std::min(length, ceil_div(kMaxTensorCoreSteps / 2, chain));
    if (length == schedule.jobs_per_split) continue;
    schedule.jobs_per_split = length;
    const auto jobs = static_cast<double>(length);
    workload.blocks = groups * schedule.splits();
    workload.instructions = 100 + setup + jobs * job.instructions;
    workload.shared_cycles = jobs * job.shared_cycles;
    workload.matrix_products = jobs * job.matrix_products;
    workload.waits = 3 + jobs;
    schedule.seconds = workload.seconds(hardware);
    if (weight_pass)
      schedule.seconds += split_k_seconds(problem, schedule.splits() * config.tile_warps, hardware);
    schedules.push_back(schedule);
  }
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const ToeplitzConfig& config = schedule.config;
  const Workload& workload = schedule.workload;
  const bool weight_pass = problem.pass == Pass::weight;
  const kernels::ToeplitzArguments arguments{
      .problem = device_problem(problem),
      .source = tensor_ref(problem, source_of(problem)),
      .target = tensor_ref(problem, target_of(problem)),
      .w = tensor_ref(problem, Operand::w).strides,
      .batch = static_cast<int>(problem.batch),
      .channels = static_cast<int>(problem.groups),
      .channel_groups = ceil_div(problem.groups, config.target.channels),
      .boxes = {boxes_along(problem, config, 0), boxes_along(problem, config, 1),
                boxes_along(problem, config, 2)},
      .jobs = static_cast<int>(schedule.jobs),
      .jobs_per_split = static_cast<int>(schedule.jobs_per_split)};

  const std::string options = concat(
      "box=", config.target.samples, 'x',
      join(std::span(config.target.extent).last(spatial_rank(problem)), "x"),
      ",tile=", weight_pass ? config.pairs : config.matrices, 'x', config.chunks,
      ",warps=", join(Dims{config.target.channels, config.tap_warps, config.tile_warps}, "x"),
      ",splits=", schedule.splits());
  const std::string template_arguments =
      literal(config) + (weight_pass ? ", ToeplitzWeightGrad" : ", ToeplitzForward");
  Program program = workload.program(options, hardware,
                                     {"families/depthwise_toeplitz/kernel.cuh", "depthwise_bands",
                                      "ToeplitzArguments", problem.dtype, template_arguments},
                                     as_bytes(arguments));
  if (weight_pass)
    add_split_k_reduction(program, problem, schedule.splits() * config.tile_warps, hardware);
  return program;
}

}  // namespace
}  // namespace toeplitz

ProgramOffer offer_depthwise_toeplitz(const Problem& problem, const Hardware& hardware,
                                      const Recipe& wanted) {
  using namespace toeplitz;
  if (std::string reason = depthwise_refusal(problem); !reason.empty())
    return ProgramOffer::decline(reason);
  if (std::string reason = refusal_of_folds(problem); !reason.empty())
    return ProgramOffer::decline(reason);
  if (size_of(problem.dtype) != 2) return ProgramOffer::decline("it takes only bf16 and f16");
  if (problem.out_channels != 1) return ProgramOffer::decline("it takes no channel multiplier");
  if (problem.pass == Pass::weight && problem.bias == Bias::x)
    return ProgramOffer::decline("it sums a bias gradient only over y");
  const bool mixed = nearest_order(problem, Operand::x) != nearest_order(problem, Operand::y);
  if (taps(problem) < kMinTaps && !mixed)
    return ProgramOffer::decline("the filter is too small to gain");
  if (std::any_of(problem.axes.begin(), problem.axes.end(),
                  [](const Axis& axis) { return axis.stride > 1; })) {
    return ProgramOffer::decline("it takes only a stride of one");
  }
  if (!can_load_planes(problem, Operand::x) || !can_load_planes(problem, Operand::y)) {
    return ProgramOffer::decline("neither the channels nor the columns of x or y are adjacent");
  }

  std::vector<Schedule> schedules;
  for_each_config(problem, wanted, [&](const ToeplitzConfig& config) {
    add_schedules(problem, hardware, config, schedules);
  });
  return shortlist(std::move(schedules), wanted, [&](const Schedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
