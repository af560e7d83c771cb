// The schedules and programs of the forward and data passes.
#include <algorithm>
#include <numeric>
#include <set>

#include "backends/gpu/codegen/wgmma_text.hpp"
#include "backends/gpu/families/gemm_planar/schedules.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/workload.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(ThreadAxis, cells, taps, cell_step, tap_step, period, start)
FALTUNG_LITERAL(PlanarConfig, reversed, pipeline, height, width, strip_tiles, columns, steps, source,
                taps_at_once, result_vector, accumulate)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;
using kernels::kStepBytes;
using kernels::PlanarConfig;
using kernels::RowRoute;
using kernels::ThreadAxis;

constexpr int kMostMatrices = 8;
/// A k-tile's products are unrolled.
constexpr int kMostProducts = 200;
constexpr int kMostPartTaps = 48;
/// The source's elements that a part's taps may span along an axis.
constexpr int kLongestReach = 128;
/// A group of products has at most so many left operands.
constexpr int kMostOperands = 6;

int64_t source_channels(const Problem& problem) {
  return problem.pass == Pass::data ? problem.out_channels : problem.in_channels;
}
int64_t target_channels(const Problem& problem) {
  return problem.pass == Pass::data ? problem.in_channels : problem.out_channels;
}
int64_t target_extent(const Problem& problem, int a) {
  return problem.pass == Pass::data ? problem.axes.at(a).in : problem.axes.at(a).out;
}
int period_of(const Problem& problem, int a) {
  return problem.pass == Pass::data ? static_cast<int>(problem.axes.at(a).stride) : 1;
}

/// How an axis is cut into threads' cells and k-tiles' taps.
struct Cut {
  ThreadAxis thread;
  kernels::PartAxis parts;
  int gap = 1;  ///< Rows that no window meets are not loaded.
};

Cut cut_of(const Problem& problem, int a, int cells, int taps) {
  const Axis& axis = problem.axes.at(a);
  const auto stride = static_cast<int>(axis.stride);
  const int dilation = taps > 1 ? static_cast<int>(axis.dilation) : 0;
  const auto parts = static_cast<int>(axis.kernel / taps);
  const int part_step = parts > 1 ? static_cast<int>(taps * axis.dilation) : 0;
  if (problem.pass == Pass::forward) {
    const int gap = a == kHeight ? std::gcd(stride, dilation) : 1;
    return {{.cells = cells, .taps = taps, .cell_step = stride / gap, .tap_step = dilation / gap},
            {parts, static_cast<int>(-axis.pad), part_step},
            gap};
  }
  const int64_t first = ceil_div(axis.pad - int64_t{taps - 1} * dilation, stride);
  return {{.cells = cells,
           .taps = taps,
           .tap_step = -dilation,
           .period = stride,
           .start = static_cast<int>(axis.pad - first * stride)},
          {parts, static_cast<int>(first), -part_step / stride}};
}

/// A thread has whole periods of cells. A part has the longest runs of taps that divide the filter,
/// or one, and all parts meet the phases alike.
std::vector<Cut> cuts_of(const Problem& problem, int a) {
  const Axis& axis = problem.axes.at(a);
  const int period = period_of(problem, a);
  std::vector<Cut> cuts;
  int runs = 0;
  for (auto taps = static_cast<int>(std::min<int64_t>(axis.kernel, kMostPartTaps)); taps > 0; --taps) {
    if (axis.kernel % taps != 0 || (taps - 1) * axis.dilation > kLongestReach ||
        (taps < axis.kernel && taps * axis.dilation % period != 0) || ++runs > 3) {
      continue;
    }
    const int fewest = (a == kWidth ? 2 : 1) * period;
    for (int cells = fewest; cells <= std::max(a == kWidth ? 8 : 4, fewest); cells *= 2) {
      if (cells == fewest || cells < 2 * target_extent(problem, a))
        cuts.push_back(cut_of(problem, a, cells, taps));
    }
  }
  return cuts;
}

/// A strip is a whole row if that is short, or else an even share of it that starts aligned.
std::set<int> strip_sizes(const Problem& problem, const ThreadAxis& width) {
  const int size = size_of(problem.dtype);
  const int64_t tiles = ceil_div(target_extent(problem, kWidth), width.cells);
  const int aligned = kChunkBytes / std::gcd(kChunkBytes, width.advance() * size);
  const int most = (TensorMapping::kLongestBox - width.reach()) / width.advance() - aligned;
  std::set<int> sizes;
  for (const int share : even_sizes(tiles, {16, 32, most})) {
    if (share < tiles && share * width.advance() * size < kCacheLineBytes / 2) continue;
    sizes.insert(share < tiles ? static_cast<int>(round_up(share, aligned)) : share);
  }
  return sizes;
}

/// How the target falls into panels and tiles.
struct Panels {
  int64_t tile_rows, strips, count, tiles;

  Panels(const Problem& problem, const PlanarConfig& config)
      : tile_rows(ceil_div(target_extent(problem, kHeight), config.height.cells)),
        strips(ceil_div(target_extent(problem, kWidth),
                        int64_t{config.strip_tiles} * config.width.cells)),
        count(problem.batch * target_extent(problem, kDepth) * strips),
        tiles(count * tile_rows * config.strip_tiles) {}

  /// Of the source.
  [[nodiscard]] int64_t rows(const ThreadAxis& height) const {
    return (tile_rows - 1) * height.advance() + height.reach();
  }

  /// The most rows of the source that a job reads.
  [[nodiscard]] int64_t job_rows(const PlanarConfig& config) const {
    const int64_t job = config.job_tiles();
    const auto runs_met = [&](int64_t run) { return ceil_div(job + run - std::gcd(job, run), run); };
    const int advance = config.height.advance();
    const int halo = config.height.reach() - advance;
    return runs_met(config.strip_tiles) * advance +
           (halo > 0 ? runs_met(tile_rows * config.strip_tiles) : 1) * halo;
  }
};

int64_t channel_blocks(const Problem& problem, const PlanarConfig& config) {
  return ceil_div(source_channels(problem), config.source.channels);
}
int64_t k_tiles(const Problem& problem, const PlanarConfig& config) {
  return taps(problem) / config.height.taps / config.width.taps * channel_blocks(problem, config);
}
int64_t column_blocks(const Problem& problem, const PlanarConfig& config) {
  return ceil_div(target_channels(problem), config.columns);
}
int64_t packed_bytes(const Problem& problem, const PlanarConfig& config) {
  return problem.groups * column_blocks(problem, config) * k_tiles(problem, config) *
         config.weight_bytes();
}

/// What a thread does for one step.
struct StepWork {
  int rows = 0;          ///< Of the window, that it loads.
  int row_uses = 0;      ///< Rows of cells by rows of taps that meet.
  int operands = 0;      ///< In each row, as are the loads.
  int loads = 0;         ///< For one channel.
  int held_words = 0;    ///< Of one channel, at a time.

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
    const int words = config.source.access_bytes / 4;
    held_words = std::min(loads * words, config.width.advance() * element_bytes / 4 + words + 1);
  }

  [[nodiscard]] int products() const { return row_uses * operands; }
};

/// Returns false if the registers do not hold the sums and the operands of one tap twice.
bool share_registers(PlanarConfig& config, const StepWork& work, int element_bytes) {
  const int room = consumer_registers(config.pipeline) - kSpareRegisters -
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
  const int64_t room = bytes - kernels::kWgmmaSpareBytes;
  const int64_t beside_all = (room - all_k_tiles * config.weight_bytes()) / config.source.bytes();
  const int64_t in_turn = room / (config.source.bytes() + config.weight_bytes());
  const bool resident = has_many_jobs && beside_all >= std::min<int64_t>(in_turn, 3);
  pipeline.resident_k_tiles = resident ? static_cast<int>(all_k_tiles) : 0;
  pipeline.stages =
      static_cast<int>(std::min<int64_t>(resident ? beside_all : in_turn, kernels::kMaxStages));
  return pipeline.stages >= 2;
}

void count(const Problem& problem, const Source& source, const PlanarConfig& config,
           const StepWork& work, Counts& counts) {
  const kernels::PipelineConfig& pipeline = config.pipeline;
  const int size = size_of(problem.dtype);
  counts.consumers = pipeline.consumers;
  counts.columns = config.columns;
  counts.k_tiles = static_cast<double>(k_tiles(problem, config));
  if (counts.jobs > 1) counts.k_tiles /= period_of(problem, kDepth);
  const double rows = counts.k_tiles * config.steps * work.rows;
  counts.products = counts.k_tiles * config.steps * work.products();
  counts.groups = rows * ceil_div(config.width.taps, config.taps_at_once);
  counts.operands = rows * work.operands;
  counts.loads = rows * work.loads * kStepBytes / size / 4;
  // Lanes that are served together meet in the banks if they lie in two rows.
  const int tile_bytes = config.width.advance() * size;
  const int together = std::max(kStepBytes / tile_bytes, 1);
  const double conflicts =
      config.strip_tiles % together == 0 ? 0 : std::min(1.0 * together / config.strip_tiles, 1.0);
  counts.load_cycles = counts.loads * std::min(tile_bytes, 2 * kChunkBytes) / 4 * (1 + conflicts);

  const double sums = pipeline.matrices * config.columns / 2.0;
  const int passes = problem.accumulate || problem.residual ? 2 : 1;
  const int run = 8 * (config.trades_sums() ? config.width.cells / 4 * 4 : config.width.cells) * size;
  const bool is_aligned = target_extent(problem, kWidth) * size % kSectorBytes == 0;
  counts.stores = passes * sums / config.result_vector;
  counts.stored_sectors = counts.stores * (config.trades_sums() ? 1 : 4) *
                          (1.0 * run / kSectorBytes + (is_aligned ? 0 : 1));
  counts.shuffles = config.trades_sums() ? sums : 0;

  source.count(counts.k_tiles, config.source, pipeline.held_words, counts);
  const double weight_bytes =
      counts.k_tiles * config.weight_bytes() / (pipeline.resident_k_tiles > 0 ? counts.jobs : 1);
  counts.cached_bytes += weight_bytes;
  counts.filled_bytes += weight_bytes;
  counts.waits = counts.k_tiles / (pipeline.stages - 1);
  counts.first_bytes = config.source.bytes() + config.weight_bytes();
  counts.packed_bytes = static_cast<double>(packed_bytes(problem, config));
}

/// Completes a schedule whose threads' tiles and source are laid out, with each number of columns
/// that is worth an estimate.
void for_each_columns(const Problem& problem, const Source& source, const Hardware& hardware,
                      const Recipe& wanted, ForwardSchedule& schedule,
                      const Visit<ForwardSchedule>& visit) {
  PlanarConfig& config = schedule.config;
  const int size = size_of(problem.dtype);
  const StepWork work(config, size);
  if (work.products() == 0 || config.steps * work.products() > kMostProducts) return;
  const int64_t jobs = ceil_div(Panels(problem, config).tiles, config.job_tiles());
  const int64_t filters = target_channels(problem);
  int fitting = 0;
  for (config.columns = static_cast<int>(std::min<int64_t>(round_up(filters, 8), most_columns(config.pipeline.consumers)));
       config.columns > 0 && fitting < (jobs < hardware.multiprocessors ? 5 : 2); config.columns -= 8) {
    const int64_t blocks = column_blocks(problem, config);
    if (config.columns != round_up(ceil_div(filters, blocks), 8) ||
        !share_registers(config, work, size)) {
      continue;
    }
    const int64_t across = problem.groups * blocks;
    const int64_t most_jobs =
        ceil_div(jobs, std::max<int64_t>(hardware.multiprocessors / across, 1));
    if (!share_memory(config, k_tiles(problem, config), most_jobs > 1,
                      shared_room(config.source, size, hardware))) {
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
    count(problem, source, config, work, counts);
    schedule.seconds = seconds(counts, hardware);
    visit(schedule);
  }
}

/// Returns false if the source's rows do not fit.
bool lay_out_source(const Problem& problem, const Source& source, const Cut& width,
                    PlanarConfig& config) {
  const int size = size_of(problem.dtype);
  const Panels panels(problem, config);
  const int advance = width.thread.advance();
  const auto tile = source.tile_for(
      {.channels = config.steps * kStepBytes / size,
       .rows = panels.job_rows(config),
       .first = width.parts.first,
       .starts = (panels.strips > 1 ? config.strip_tiles * advance : 0) | width.parts.step,
       .columns = int64_t{config.strip_tiles - 1} * advance + width.thread.reach(),
       .access_bytes = dividing_power_of_two(int64_t{advance} * size, kChunkBytes),
       .run_bytes = kStepBytes,
       .may_pass_group = false});
  if (!tile || std::max(panels.tiles, panels.count * panels.rows(config.height)) > 2 * kMaxCount)
    return false;
  config.source = *tile;
  config.width.start = width.thread.start +
                       static_cast<int>(floor_mod(width.parts.first, tile->vector)) * width.thread.period;
  return true;
}

kernels::PlanarArguments arguments_of(const Problem& problem, const ForwardSchedule& schedule) {
  const PlanarConfig& config = schedule.config;
  const Panels panels(problem, config);
  const Axis& depth = problem.axes[kDepth];
  const Cut height = cut_of(problem, kHeight, config.height.cells, config.height.taps);
  Cut width = cut_of(problem, kWidth, config.width.cells, config.width.taps);
  width.parts.first -= static_cast<int>(floor_mod(width.parts.first, config.source.vector));
  const int sign = config.reversed ? -1 : 1;
  return {.problem = device_problem(problem),
          .source = tensor_ref(problem, source_of(problem)),
          .target = tensor_ref(problem, target_of(problem)),
          .axes = {{static_cast<int>(depth.kernel), static_cast<int>(-sign * depth.pad),
                    depth.kernel > 1 ? static_cast<int>(sign * depth.dilation) : 0},
                   height.parts,
                   width.parts},
          .depth_step = config.reversed ? 1 : static_cast<int>(depth.stride),
          .depth_period = period_of(problem, kDepth),
          .row_gap = height.gap,
          .tile_rows = panels.tile_rows,
          .panel_rows = panels.rows(config.height),
          .strips = panels.strips,
          .depth = target_extent(problem, kDepth),
          .tiles = static_cast<int>(panels.tiles),
          .source_channels = static_cast<int>(source_channels(problem)),
          .target_channels = static_cast<int>(target_channels(problem)),
          .channel_blocks = static_cast<int>(channel_blocks(problem, config)),
          .column_blocks = column_blocks(problem, config),
          .groups = problem.groups,
          .splits = static_cast<int>(schedule.splits)};
}

Launch packing(const PlanarConfig& config, const Problem& problem,
               const kernels::PlanarArguments& product) {
  const kernels::PlanarPackArguments arguments{
      .problem = product.problem,
      .reversed = config.reversed,
      .height = problem.axes[kHeight].kernel,
      .width = problem.axes[kWidth].kernel,
      .taps = taps(problem),
      .part_height = config.height.taps,
      .part_width = config.width.taps,
      .columns = config.columns,
      .column_blocks = product.column_blocks,
      .groups = product.groups,
      .steps = config.steps,
      .parts = {product.axes[0].parts, product.axes[1].parts, product.axes[2].parts},
      .channel_blocks = product.channel_blocks,
      .chunks = static_cast<int>(packed_bytes(problem, config) / kChunkBytes)};
  const int64_t threads = round_up(ceil_div(arguments.chunks, kernels::kPackingBlocks), kWarp);
  return {.source = instantiate(
              {"families/gemm_planar/pack.cuh", "planar_pack", "PlanarPackArguments", problem.dtype}),
          .blocks = kernels::kPackingBlocks,
          .threads = static_cast<int>(std::min<int64_t>(threads, 640)),
          .arguments = as_bytes(arguments)};
}

}  // namespace

std::string forward_refusal(const Problem& problem) {
  const int64_t steps = ceil_div(source_channels(problem) * size_of(problem.dtype), kStepBytes);
  return steps * taps(problem) > kMaxTensorCoreSteps ? "its sums would be too long to be accurate" : "";
}

void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const Visit<ForwardSchedule>& visit) {
  const Source source(problem);
  const int size = size_of(problem.dtype);
  const int64_t all_steps = ceil_div(source_channels(problem) * size, kStepBytes);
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
      for (const int strip : strips) {
        config.strip_tiles = strip;
        for (const int steps : even_sizes(all_steps, {1, 2, 4})) {
          config.steps = steps;
          for (const int consumers : {2, 3}) {
            config.pipeline.consumers = consumers;
            if (!wanted.allows("strip", int64_t{strip} * config.width.cells) ||
                !wanted.allows("part", steps * kStepBytes / size) ||
                !wanted.allows("tile", int64_t{consumers} * matrices * kernels::kWarpgroupRows, 1) ||
                !lay_out_source(problem, source, width, config)) {
              continue;
            }
            config.pipeline = pipeline_for(consumers, config.source.route);
            config.pipeline.matrices = matrices;
            for_each_columns(problem, source, hardware, wanted, schedule, visit);
          }
        }
      }
    }
  }
}

Program program_of(const Problem& problem, const ForwardSchedule& schedule) {
  const PlanarConfig& config = schedule.config;
  const kernels::PlanarArguments arguments = arguments_of(problem, schedule);
  Launch product{.source = instantiate({"families/gemm_planar/forward.cuh", "planar_forward",
                                        "__grid_constant__ PlanarArguments", problem.dtype,
                                        literal(config), config.pipeline.threads()}),
                 .blocks = schedule.splits * problem.groups * arguments.column_blocks.value,
                 .threads = config.pipeline.threads(),
                 .shared_bytes = config.shared_bytes(),
                 .arguments = as_bytes(arguments),
                 .waits_itself = true};
  product.source.text.insert(0, product_from_registers(problem.dtype, config.columns));
  if (config.source.route == RowRoute::tma) product.mappings = {Source(problem).mapping(config.source)};
  return {.options = concat("cells=", config.height.cells, 'x', config.width.cells,
                            ",strip=", config.strip_tiles * config.width.cells,
                            ",part=", config.height.taps, 'x', config.width.taps, 'x',
                            config.source.channels, ",tile=", config.pipeline.rows(), 'x', config.columns),
          .cost = schedule.seconds,
          .launches = {packing(config, problem, arguments), product},
          .workspace_size =
              static_cast<std::size_t>(kernels::kPackingBlocks + packed_bytes(problem, config)),
          .tf32 = problem.dtype == DType::f32};
}

}  // namespace faltung::gpu::planar
