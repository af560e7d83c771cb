// The schedules of the forward and data passes.
#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "backends/gpu/families/gemm_planar/cuts.hpp"
#include "backends/gpu/families/gemm_planar/panels.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::planar {
namespace {

using kernels::kStepBytes;
using kernels::PlanarConfig;
using kernels::RowRoute;
using kernels::ThreadAxis;

constexpr int kMostMatrices = 9;
/// A k-tile's products are unrolled.
constexpr int kMostProducts = 200;
/// A group of products has at most so many left operands.
constexpr int kMostOperands = 6;

/// What a thread does for one step.
struct StepWork {
  int rows = 0;              ///< Of the window, that it loads.
  int row_uses = 0;          ///< Rows of cells by rows of taps that meet.
  int operands = 0;          ///< In each row, as are the loads.
  int loads = 0;             ///< For one channel.
  double cleared_share = 0;  ///< Of the operands.
  int held_words = 0;        ///< Of one channel, at a time.

  StepWork(const PlanarConfig& config, int element_bytes) {
    const auto meetings = [](const ThreadAxis& axis, int scale, int& places) {
      std::array<bool, 4 * kLongestReach> is_met{};
      int count = 0;
      for (int i = 0; i < axis.cells * axis.taps; ++i) {
        const int place = axis.met(i / axis.taps, i % axis.taps);
        if (place < 0) continue;
        ++count;
        places += std::exchange(is_met.at(place / scale), true) ? 0 : 1;
      }
      return count;
    };
    const int access = config.source.access_bytes / element_bytes;
    row_uses = meetings(config.height, 1, rows);
    operands = meetings(config.width, access, loads) / 2;
    const int word_bytes = std::min(config.source.access_bytes, 4);
    const int words = config.source.access_bytes / word_bytes;
    held_words =
        std::min(loads * words, config.width.advance() * element_bytes / word_bytes + words + 1);
    const kernels::RowTile& tile = config.source;
    int inner_rows = 0;
    for (int row = 0; row < config.height.reach(); ++row)
      inner_rows += tile.row_edges.reach(row, row) ? 0 : 1;
    int inner_places = 0;
    for (int i = 0; i < config.width.cells * config.width.taps; ++i) {
      const int place = config.width.met(i / config.width.taps, i % config.width.taps);
      inner_places += place >= 0 && !tile.column_edges.reach(place, place) ? 1 : 0;
    }
    cleared_share = config.ragged ? 1
                                  : 1 - 1.0 * inner_rows / config.height.reach() * inner_places /
                                            std::max(2 * operands, 1);
  }

  [[nodiscard]] int products() const { return row_uses * operands; }
};

/// Returns false if the registers do not hold the sums and the operands of one tap twice.
bool share_registers(PlanarConfig& config, const StepWork& work, int element_bytes) {
  const int room = free_registers(config.pipeline, config.source.route) -
                   config.pipeline.matrices * config.columns / 2 -
                   kStepBytes / element_bytes / 4 * work.held_words;
  const int tap_operands = config.pairs() / config.width.period;
  const int most = std::min(room / (2 * 4), std::max(kMostOperands, tap_operands)) / tap_operands;
  if (most < 1) return false;
  config.taps_at_once = *even_sizes(config.width.taps, {most}).begin();
  return true;
}

/// Returns false if shared memory does not hold two stages.
bool share_memory(PlanarConfig& config, int64_t all_k_tiles, bool has_many_jobs, int bytes) {
  kernels::PipelineConfig& pipeline = config.pipeline;
  pipeline.stages = pipeline.resident_k_tiles = 0;
  const int64_t room = bytes - config.shared_bytes();
  const int64_t beside_all = (room - all_k_tiles * config.weight_bytes()) / config.source.bytes();
  const int64_t in_turn = room / (config.source.bytes() + config.weight_bytes());
  const bool resident = has_many_jobs && beside_all >= std::min<int64_t>(in_turn, 3);
  pipeline.resident_k_tiles = resident ? static_cast<int>(all_k_tiles) : 0;
  pipeline.stages =
      static_cast<int>(std::min<int64_t>(resident ? beside_all : in_turn, kernels::kMaxStages));
  return pipeline.stages >= 2;
}

void count(const Problem& problem, const SourceTile& source, const StepWork& work,
           ForwardSchedule& schedule) {
  const PlanarConfig& config = schedule.config;
  const kernels::PipelineConfig& pipeline = config.pipeline;
  const int size = size_of(problem.dtype);
  Counts& counts = schedule.counts;
  counts.consumers = pipeline.consumers;
  counts.columns = config.columns;
  counts.stages = pipeline.stages;
  counts.k_tiles = static_cast<double>(k_tiles(problem, config));
  if (counts.jobs > 1) counts.k_tiles /= period_of(problem, kDepth);
  counts.parts = counts.k_tiles / channel_blocks(problem, config);
  const double rows = config.steps * work.rows;
  counts.products = config.steps * work.products();
  counts.groups = rows * ceil_div(config.width.taps, config.taps_at_once);
  counts.operands = rows * work.operands;
  counts.cleared_operands = counts.operands * work.cleared_share;
  counts.loads = rows * work.loads * kStepBytes / size / 4;
  // Lanes that are served together may meet in the banks if they lie in two rows.
  const int together = std::max(kStepBytes / (config.width.advance() * size), 1);
  const double row_ends = schedule.strip_tiles % together == 0
                              ? 0
                              : std::min(1.0 * together / schedule.strip_tiles, 1.0);
  counts.load_cycles =
      counts.loads * (source.load_cycles + row_ends * std::max(config.source.access_bytes / 4, 1));

  const double sums = pipeline.matrices * config.columns / 2.0;
  const int64_t row_bytes = target_extent(problem, kWidth) * size;
  const int lanes = config.trading_lanes();
  const int run = 8 * config.width.cells * size;
  // A run may be cut by the end of a row, and by that of a line or a sector.
  const double pieces =
      1 +
      (config.height.cells > 1 && schedule.strip_tiles % 8 != 0 ? 8.0 / schedule.strip_tiles : 0);
  const auto units = [&](int unit) {
    const int aligned = dividing_power_of_two(row_bytes | run, unit);
    return 4.0 / lanes * (1.0 * run / unit + pieces * (1 - 1.0 * aligned / unit));
  };
  counts.stores = (problem.accumulate || problem.residual ? 2 : 1) * sums / config.result_vector;
  counts.stored_lines = counts.stores * units(kCacheLineBytes);
  counts.stored_sectors = counts.stores * units(kSectorBytes);
  counts.shuffles = sums * std::log2(lanes) / 2;

  counts.fill = source.fill;
  const double weight_bytes =
      config.weight_bytes() / (pipeline.resident_k_tiles > 0 ? counts.jobs : 1);
  counts.fill.cached_bytes += weight_bytes;
  counts.fill.shared_bytes += weight_bytes;
  counts.first_bytes = config.source.bytes() + config.weight_bytes();
  counts.packed_bytes = static_cast<double>(packed_bytes(problem, config));
}

/// Completes a schedule whose threads' tiles and source are laid out, with each number of columns
/// that is worth an estimate.
void for_each_columns(const Problem& problem, const SourceTile& source, const Hardware& hardware,
                      const Recipe& wanted, ForwardSchedule& schedule,
                      const Visit<ForwardSchedule>& visit) {
  PlanarConfig& config = schedule.config;
  const int size = size_of(problem.dtype);
  const StepWork work(config, size);
  if (work.products() == 0 || config.steps * work.products() > kMostProducts) return;
  const int64_t jobs = ceil_div(Panels(problem, schedule).tiles, config.job_tiles());
  const int64_t filters = target_channels(problem);
  int fitting = 0;
  for (config.columns = static_cast<int>(
           std::min<int64_t>(round_up(filters, 8), most_columns(config.pipeline.consumers)));
       config.columns > 0 && fitting < (jobs < hardware.multiprocessors ? 5 : 2);
       config.columns -= 8) {
    const int64_t blocks = column_blocks(problem, config);
    if (config.columns != round_up(ceil_div(filters, blocks), 8) ||
        !share_registers(config, work, size)) {
      continue;
    }
    const int64_t across = problem.groups * blocks;
    const int64_t most_jobs =
        ceil_div(jobs, std::max<int64_t>(hardware.multiprocessors / across, 1));
    if (!share_memory(config, k_tiles(problem, config), most_jobs > 1, hardware.shared_bytes)) {
      continue;
    }
    ++fitting;
    if (!wanted.allows("tile", config.columns) || packed_bytes(problem, config) > 4 * kMaxCount)
      continue;
    schedule.splits = ceil_div(jobs, most_jobs);
    Counts& counts = schedule.counts = {.memory_bytes = schedule.counts.memory_bytes};
    counts.waves = static_cast<double>(ceil_div(across, hardware.multiprocessors));
    counts.blocks = static_cast<double>(across * schedule.splits) / counts.waves;
    counts.jobs = static_cast<double>(most_jobs);
    count(problem, source, work, schedule);
    schedule.seconds = seconds(counts, hardware);
    visit(schedule);
  }
}

/// `tiles` windows lie `step` apart in each part.
Starts starts_of(const Cut& cut, int64_t tiles, int64_t step) {
  const kernels::PartAxis& parts = cut.parts;
  const int64_t last_part = int64_t{parts.parts.value - 1} * parts.step;
  return {.first = parts.first,
          .least = parts.first + std::min<int64_t>(last_part, 0),
          .most = parts.first + std::max<int64_t>(last_part, 0) + (tiles - 1) * step,
          .bits = parts.step};
}

std::optional<SourceTile> source_tile(const Problem& problem, const Source& source, RowRoute route,
                                      const std::array<Cut, 2>& cuts,
                                      const ForwardSchedule& schedule) {
  const auto& [height, width] = cuts;
  const int size = size_of(problem.dtype);
  const Panels panels(problem, schedule);
  const int advance = width.thread.advance();
  const int64_t strip = panels.strip_tiles * advance;
  const bool by_rows = route == RowRoute::rows;
  RowDemand demand{
      .channels = schedule.config.steps * kStepBytes / size,
      .lanes = {.channels_first = true, .step_bytes = advance * size},
      .heights = starts_of(height, panels.tile_rows, int64_t{height.thread.advance()} * height.gap),
      .widths = by_rows ? starts_of(width, panels.strips, strip)
                        : starts_of(width, panels.strip_tiles, advance),
      .row_gap = height.gap,
      .may_pass_group = false};
  if (std::max(panels.tiles, panels.count * panels.rows()) > 2 * kMaxCount) return {};
  if (by_rows) {
    demand.widths.bits |= panels.strips > 1 ? strip : 0;
    return source.by_rows(demand, panels.job_rows(), strip - advance + width.thread.reach(),
                          panels.strips);
  }
  if (!panels.has_ordered_tiles(source)) return {};
  return source.by_runs(demand, panels.job_length(source, size), panels.job_panels(),
                        height.thread.reach() == 1);
}

/// Lays out the source for a schedule whose threads' tiles and strips are chosen, in each way.
void for_each_source(const Problem& problem, const Source& source, RowRoute route,
                     const std::array<Cut, 2>& cuts, const Hardware& hardware, const Recipe& wanted,
                     ForwardSchedule& schedule, const Visit<ForwardSchedule>& visit) {
  PlanarConfig& config = schedule.config;
  const int size = size_of(problem.dtype);
  const int matrices = config.height.cells * config.pairs();
  for (const int steps :
       even_sizes(ceil_div(source_channels(problem) * size, kStepBytes), {1, 2, 4})) {
    for (const int consumers : {2, 3}) {
      config.width = cuts[1].thread;
      config.steps = steps;
      config.pipeline = pipeline_for(consumers);
      config.pipeline.matrices = matrices;
      if (!wanted.allows("part", steps * kStepBytes / size) ||
          !wanted.allows("tile", config.pipeline.rows(), 1))
        continue;
      const std::optional<SourceTile> laid = source_tile(problem, source, route, cuts, schedule);
      if (!laid) continue;
      config.source = laid->tile;
      config.width.start += laid->lead * config.width.period;
      config.ragged =
          route == RowRoute::runs && source_channels(problem) % config.source.channels != 0;
      for_each_columns(problem, *laid, hardware, wanted, schedule, visit);
    }
  }
}

}  // namespace

std::string forward_refusal(const Problem& problem) {
  const int64_t steps = ceil_div(source_channels(problem) * size_of(problem.dtype), kStepBytes);
  return steps * taps(problem) > kMaxTensorCoreSteps ? "its sums would be too long to be accurate"
                                                     : "";
}

void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const Visit<ForwardSchedule>& visit) {
  const Source source(problem);
  ForwardSchedule schedule{
      .config = {.reversed = problem.pass == Pass::data, .accumulate = problem.accumulate},
      .counts = {.memory_bytes = bytes_moved(problem)}};
  PlanarConfig& config = schedule.config;
  const std::vector<Cut> heights = cuts_of(problem, kHeight);
  for (const Cut& width : cuts_of(problem, kWidth)) {
    if (!wanted.allows("cells", width.thread.cells) || !wanted.allows("part", width.thread.taps, 1))
      continue;
    config.width = width.thread;
    config.result_vector =
        dividing_power_of_two(config.width.cells, vector_of(problem, target_of(problem)));
    const std::set<int> strips = strip_sizes(problem, width.thread);
    for (const Cut& height : heights) {
      config.height = height.thread;
      const int matrices = config.height.cells * config.pairs();
      if (matrices > kMostMatrices || !wanted.allows("cells", config.height.cells, 1) ||
          !wanted.allows("part", config.height.taps, 2)) {
        continue;
      }
      config.row_gap = height.gap;
      config.skips_parts = problem.axes[kDepth].kernel * height.parts.parts.value > 1;
      const auto lay_out = [&](RowRoute route, int64_t strip) {
        schedule.strip_tiles = static_cast<int>(strip);
        for_each_source(problem, source, route, {height, width}, hardware, wanted, schedule, visit);
      };
      for (const int strip : strips) {
        if (wanted.allows("strip", int64_t{strip} * config.width.cells))
          lay_out(RowRoute::rows, strip);
      }
      if (wanted.allows("strip", 0)) lay_out(RowRoute::runs, row_tiles(problem, width.thread));
    }
  }
}

}  // namespace faltung::gpu::planar
