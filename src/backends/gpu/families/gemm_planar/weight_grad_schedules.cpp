// The schedules and programs of the weight pass.
#include <algorithm>
#include <numeric>
#include <set>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/codegen/wgmma_text.hpp"
#include "backends/gpu/families/gemm_planar/schedules.hpp"
#include "backends/gpu/families/gemm_planar/target.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "backends/gpu/model/cost_model.hpp"
#include "backends/gpu/model/even_sizes.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(PlanarGradConfig, pipeline, columns, height, width, flat, line_bytes, lines, steps,
                source, row_gap, row_stride, row_dilation, stride, dilation, lead, filter_rows,
                parts, taps_at_once, bias)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::planar {
namespace {

using kernels::kLongestLine;
using kernels::kStepBytes;
using kernels::PlanarGradConfig;
using kernels::RowRoute;

constexpr int kWarpChannels = PlanarGradConfig::kWarpChannels;
constexpr int kFewestSteps = 3;
/// The elements of x that a block's taps may span along an axis.
constexpr int kLongestReach = 128;

/// The boxes of y that are whole steps.
std::vector<PlanarGradConfig> boxes_of(const Problem& problem, const Target& target) {
  const int size = size_of(problem.dtype);
  const int64_t height = problem.axes[kHeight].out;
  const int64_t row_bytes = target.width() * size;
  std::vector<PlanarGradConfig> boxes;
  const auto add = [&](int64_t box_bytes, bool flat, int line_bytes) {
    const auto fewest = kStepBytes / std::gcd<int64_t>(box_bytes, kStepBytes);
    const int64_t room = kMostSteps * kStepBytes / box_bytes;
    std::set<int64_t> heights;
    for (const int share : even_sizes(height, {1, 2, 3, 4, 6, 8, 16}))
      heights.insert(round_up(share, fewest));
    for (const int64_t rows : heights) {
      const auto steps = static_cast<int>(rows * box_bytes / kStepBytes);
      if (rows > room || (steps < kFewestSteps && (rows < height || box_bytes < row_bytes)) ||
          (line_bytes < kLongestLine && steps * kStepBytes % (2 * line_bytes) == 0 && flat)) {
        continue;
      }
      boxes.push_back({.height = static_cast<int>(rows),
                       .width = static_cast<int>(box_bytes / size),
                       .flat = flat,
                       .line_bytes = line_bytes,
                       .lines = static_cast<int>(ceil_div(rows * box_bytes, line_bytes)),
                       .steps = steps});
    }
  };
  const bool is_flat = target.mapping(/*flat=*/true).has_value();
  if (is_flat) add(row_bytes, true, kLongestLine), add(row_bytes, true, kLongestLine / 2);
  if (!target.mapping(/*flat=*/false)) return boxes;
  for (const int bytes : {32, 64, 128, 192, 256, 384, 512}) {
    if (bytes < row_bytes || (!is_flat && bytes < 2 * row_bytes) || (!is_flat && bytes == 32))
      add(bytes, false, dividing_power_of_two(bytes, kLongestLine));
  }
  return boxes;
}

/// The blocks that share one split, and the k-tiles of all splits.
struct Grid {
  std::array<int64_t, 3> parts, boxes;
  int64_t channel_blocks, column_blocks, across, k_tiles;

  Grid(const Problem& problem, const PlanarGradConfig& config)
      : parts{problem.axes[kDepth].kernel, problem.axes[kHeight].kernel / config.filter_rows,
              ceil_div(problem.axes[kWidth].kernel,
                       int64_t{config.parts} * config.pipeline.matrices)},
        boxes{problem.axes[kDepth].out, ceil_div(problem.axes[kHeight].out, config.height),
              ceil_div(problem.axes[kWidth].out, config.width)},
        channel_blocks(ceil_div(problem.in_channels, config.source.channels)),
        column_blocks(ceil_div(problem.out_channels, config.columns)),
        across(problem.groups * channel_blocks * column_blocks * parts[0] * parts[1] * parts[2]),
        k_tiles(problem.batch * boxes[0] * boxes[1] * boxes[2]) {}
};

/// How a block's warps share out the filter and the channels.
struct Team {
  int consumers, taps, parts, filter_rows, channels;
};

std::vector<Team> teams_of(const Problem& problem) {
  const auto& [depth, height, width] = problem.axes;
  std::vector<Team> teams;
  for (const int consumers : {1, 2, 3}) {
    for (const int taps : even_sizes(width.kernel, {1, 2, 3, 4, 6})) {
      for (const int parts : even_sizes(ceil_div(width.kernel, taps), {1, 2, 3, 4, 12})) {
        for (const int64_t rows : std::set<int64_t>{1, height.kernel}) {
          const int64_t most = 4 * consumers / parts / rows;
          if (most == 0 || (parts * taps - 1) * width.dilation > kLongestReach ||
              (rows - 1) * height.dilation > kLongestReach) {
            continue;
          }
          const int share =
              *even_sizes(ceil_div(problem.in_channels, kWarpChannels), {static_cast<int>(most)})
                   .begin();
          if (share * parts * rows > 4 * (consumers - 1))
            teams.push_back(
                {consumers, taps, parts, static_cast<int>(rows), share * kWarpChannels});
        }
      }
    }
  }
  return teams;
}

void take_team(const Problem& problem, const Team& team, PlanarGradConfig& config) {
  const auto& [depth, height, width] = problem.axes;
  config.pipeline = pipeline_for(team.consumers);
  config.pipeline.matrices = team.taps;
  config.filter_rows = team.filter_rows;
  config.parts = team.parts;
  // Rows of x that no window meets are not loaded, unless they come by runs.
  const int64_t row_dilation = team.filter_rows > 1 ? height.dilation : 0;
  config.row_gap = static_cast<int>(std::gcd(height.stride, row_dilation));
  config.row_stride = static_cast<int>(height.stride / config.row_gap);
  config.row_dilation = static_cast<int>(row_dilation / config.row_gap);
  config.stride = static_cast<int>(width.stride);
  config.dilation = team.parts * team.taps > 1 ? static_cast<int>(width.dilation) : 0;
}

/// The rows and the columns of the source that a box meets, and as a run the elements.
int met_rows(const PlanarGradConfig& config) {
  return (config.height - 1) * config.row_stride + (config.filter_rows - 1) * config.row_dilation +
         1;
}
int met_columns(const PlanarGradConfig& config) {
  return (config.width - 1) * config.stride +
         (config.parts * config.pipeline.matrices - 1) * config.dilation + 1;
}
int64_t met_elements(const Source& source, const PlanarGradConfig& config) {
  return int64_t{met_rows(config) - 1} * config.row_gap * source.width() + met_columns(config);
}

/// A box has so many positions along the axis, and a block so many taps.
Starts starts_of(const Axis& axis, int positions, int taps) {
  const int64_t box_step = positions < axis.out ? positions * axis.stride : 0;
  const int64_t part_step = taps < axis.kernel ? taps * axis.dilation : 0;
  return {.first = -axis.pad,
          .least = -axis.pad,
          .most = (ceil_div(axis.out, positions) - 1) * box_step +
                  (ceil_div(axis.kernel, taps) - 1) * part_step - axis.pad,
          .bits = box_step | part_step};
}

std::optional<SourceTile> source_tile(const Problem& problem, const Source& source, RowRoute route,
                                      int channels, const PlanarGradConfig& config) {
  const auto& [depth, height, width] = problem.axes;
  const int taps = config.pipeline.matrices;
  const RowDemand demand{
      .channels = channels,
      .lanes = {.channels_first = false,
                .step_bytes = 4 * config.stride,
                .other_bytes =
                    config.parts > 1 ? taps * config.dilation * size_of(problem.dtype) : 0},
      .heights = starts_of(height, config.height, config.filter_rows),
      .widths = starts_of(width, config.width, config.parts * taps),
      .row_gap = config.row_gap,
      .may_pass_group = true};
  return route == RowRoute::rows
             ? source.by_rows(demand, met_rows(config), met_columns(config),
                              ceil_div(width.out, config.width))
             : source.by_runs(demand, met_elements(source, config), 1, met_rows(config) == 1);
}

/// The accesses to one of a lane's four windows in a step.
int window_loads(const PlanarGradConfig& config, int element_bytes) {
  const int per_word = 4 / element_bytes;
  std::set<int> accesses;
  for (int i = 0; i < config.pipeline.matrices * per_word; ++i) {
    const int place = config.lead + i / per_word * config.dilation + i % per_word * config.stride;
    accesses.insert(place * element_bytes / config.source.access_bytes);
  }
  return static_cast<int>(accesses.size());
}

/// Splits the k-tiles among as many blocks as run at once, or more if the sums would be too long.
/// Returns false if the partial sums are too many.
bool split_k_tiles(const Problem& problem, const Hardware& hardware, GradSchedule& schedule) {
  const Grid grid(problem, schedule.config);
  const auto [waves, most_jobs, splits] =
      SplitK(grid.k_tiles, schedule.config.steps, grid.across, hardware);
  schedule.splits = splits;
  Counts& counts = schedule.counts;
  counts.waves = static_cast<double>(waves);
  counts.blocks = static_cast<double>(grid.across * schedule.splits) / counts.waves;
  counts.jobs = static_cast<double>(most_jobs);
  counts.partial_bytes *= static_cast<double>(schedule.splits);
  return counts.partial_bytes <= 16.0 * kMaxCount;
}

void count(const SourceTile& source, const PlanarGradConfig& config, int loads, Counts& counts) {
  const kernels::PipelineConfig& pipeline = config.pipeline;
  counts.consumers = pipeline.consumers;
  counts.columns = config.columns;
  counts.stages = pipeline.stages;
  counts.operands = counts.products = config.steps * pipeline.matrices;
  counts.cleared_operands = config.source.route == RowRoute::runs ? counts.operands : 0;
  counts.groups = 1.0 * config.steps * ceil_div(pipeline.matrices, config.taps_at_once);
  counts.loads = 4.0 * config.steps * loads;
  counts.load_cycles = counts.loads * source.load_cycles;
  Fill& fill = counts.fill = source.fill;
  fill.cached_bytes += config.target_bytes();
  fill.shared_bytes += config.target_bytes();
  fill.boxes += config.lines;
  fill.lines += config.lines * config.columns;
  counts.first_bytes = config.stage_bytes(config.source.pitches);
}

/// Completes a schedule whose box, team and source are laid out, with each number of columns that
/// is worth an estimate.
void for_each_columns(const Problem& problem, const SourceTile& source, const Hardware& hardware,
                      const Recipe& wanted, GradSchedule& schedule,
                      const Visit<GradSchedule>& visit) {
  PlanarGradConfig& config = schedule.config;
  const int taps = config.pipeline.matrices;
  const int loads = window_loads(config, size_of(problem.dtype));
  const int room = free_registers(config.pipeline, config.source.route) -
                   std::min(loads * std::max(config.source.access_bytes, 4), 16) -
                   (config.bias ? 4 : 0);
  const int most = std::min((room - 2 * 4) / taps / 4 * 8, most_columns(config.pipeline.consumers));
  const auto weights = static_cast<double>(view(problem, Operand::w).elements());
  for (const int share : even_sizes(problem.out_channels, {most, 3 * most / 4, most / 2})) {
    config.columns = static_cast<int>(round_up(share, 8));
    const int operands = (room - taps * config.columns / 2) / (2 * 4);
    config.pipeline.stages = 0;
    config.pipeline.stages = std::min(
        (hardware.shared_bytes - config.shared_bytes()) / config.stage_bytes(config.source.pitches),
        kernels::kMaxStages);
    schedule.counts = {.memory_bytes = schedule.counts.memory_bytes,
                       .packed_bytes = schedule.counts.packed_bytes,
                       .partial_bytes = weights * sizeof(float),
                       .scattered_weights = problem.w.channel == 1 ? 0 : weights};
    if (operands < 1 || config.pipeline.stages < 2 || !wanted.allows("tile", config.columns) ||
        !split_k_tiles(problem, hardware, schedule)) {
      continue;
    }
    config.taps_at_once = *even_sizes(taps, {operands}).begin();
    count(source, config, loads, schedule.counts);
    schedule.seconds = seconds(schedule.counts, hardware);
    visit(schedule);
  }
}

}  // namespace

std::string weight_grad_refusal(const Problem& problem) {
  if (problem.in_channels % kernels::WeightRunsArguments::kRun != 0)
    return "its weight pass needs channels in fours";
  // TF32 would round the terms of a bias gradient.
  if (problem.bias != Bias::none &&
      (problem.bias == Bias::x || problem.dtype == DType::f32 ||
       problem.out_channels % kernels::WeightRunsArguments::kRun != 0)) {
    return "for a bias it sums only y, in 16 bits and with filters in fours";
  }
  if (Target(problem).copied_bytes() > 4 * kMaxCount)
    return "it would have to copy over 1 GiB of y";
  return {};
}

void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const Visit<GradSchedule>& visit) {
  const Source source(problem);
  const int size = size_of(problem.dtype);
  const std::vector<Team> teams = teams_of(problem);
  const Target target(problem);
  GradSchedule schedule{.counts = {.memory_bytes = bytes_moved(problem),
                                   .packed_bytes = static_cast<double>(target.copied_bytes())}};
  PlanarGradConfig& config = schedule.config;
  for (const PlanarGradConfig& box : boxes_of(problem, target)) {
    if (!wanted.allows("box", box.width) || !wanted.allows("box", box.height, 1) ||
        !wanted.allows("line", box.line_bytes / size)) {
      continue;
    }
    config = box;
    config.bias = problem.bias != Bias::none;
    for (const Team& team : teams) {
      if (!wanted.allows("part", team.channels) || !wanted.allows("part", team.filter_rows, 2) ||
          !wanted.allows("consumers", team.consumers)) {
        continue;
      }
      take_team(problem, team, config);
      for (const RowRoute route : {RowRoute::rows, RowRoute::runs}) {
        const auto laid = source_tile(problem, source, route, team.channels, config);
        if (!laid) continue;
        config.source = laid->tile;
        config.lead = laid->lead;
        for_each_columns(problem, *laid, hardware, wanted, schedule, visit);
      }
    }
  }
}

Program program_of(const Problem& problem, const GradSchedule& schedule) {
  const PlanarGradConfig& config = schedule.config;
  const Grid grid(problem, config);
  const Source source(problem);
  const bool by_rows = config.source.route == RowRoute::rows;
  const kernels::PlanarGradArguments arguments{
      .problem = device_problem(problem),
      .source = tensor_ref(problem, Operand::x),
      .window_bytes = by_rows ? 0
                              : static_cast<int>((config.lead + met_elements(source, config)) *
                                                 size_of(problem.dtype)),
      .pitches = config.source.pitches,
      .boxes = {grid.boxes[0], grid.boxes[1], grid.boxes[2]},
      .parts = {grid.parts[0], grid.parts[1], grid.parts[2]},
      .channel_blocks = grid.channel_blocks,
      .column_blocks = grid.column_blocks,
      .groups = problem.groups,
      .k_tiles = static_cast<int>(grid.k_tiles),
      .splits = static_cast<int>(schedule.splits),
      .split_size = split_size(problem)};
  const Target target(problem);
  const int64_t partial_bytes =
      round_up(schedule.splits * arguments.split_size * int64_t{sizeof(float)}, kCacheLineBytes);
  const int line = config.line_bytes / size_of(problem.dtype);
  TensorMapping boxes = target.mapping(config.flat).value();
  boxes.box = {static_cast<std::uint32_t>(line), 1, 1, static_cast<std::uint32_t>(config.columns),
               1};
  boxes.rounds_to_tf32 = true;
  boxes.offset = target.copied_bytes() > 0 ? partial_bytes : 0;
  Launch product{
      .source = instantiate({"families/gemm_planar/weight_grad.cuh", "planar_weight_grad",
                             "__grid_constant__ PlanarGradArguments", problem.dtype,
                             compiled_literal(config), config.pipeline.threads()}),
      .blocks = schedule.splits * grid.across,
      .threads = config.pipeline.threads(),
      .shared_bytes = config.shared_bytes(),
      .arguments = as_bytes(arguments),
      .mappings = {boxes}};
  product.source.text.insert(0, product_from_registers(problem.dtype, config.columns));
  if (config.bias)
    product.source.text.insert(
        0, product_in_shared_memory(problem.dtype, kernels::kGroupLines, false, false));
  if (by_rows) product.mappings.push_back(source.mapping(config.source));
  std::vector launches{product, reduction_in_runs(problem, schedule.splits)};
  if (target.copied_bytes() > 0) launches.insert(launches.begin(), target.copying(partial_bytes));
  return {.options = concat("box=", config.height, 'x', config.width, ",line=", line,
                            by_rows ? "" : ",runs", ",part=", config.filter_rows, 'x',
                            config.parts * config.pipeline.matrices, 'x', config.source.channels,
                            ",tile=", config.pipeline.rows(), 'x', config.columns,
                            ",consumers=", config.pipeline.consumers),
          .cost = schedule.seconds,
          .estimate = estimate_of<Costs>(schedule.counts),
          .launches = std::move(launches),
          .workspace_size = static_cast<std::size_t>(partial_bytes + target.copied_bytes()),
          .tf32 = problem.dtype == DType::f32};
}

}  // namespace faltung::gpu::planar
