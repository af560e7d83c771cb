// The schedules and programs of the forward and data passes.
#include <algorithm>
#include <numeric>

#include "backends/gpu/codegen/wgmma_text.hpp"
#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "backends/gpu/model/cost_model.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(WgmmaConfig, reversed, pipeline, windows, columns, group_pitch, weight_stages,
                resident_taps, weights_transposed, accumulate, gaps, grouped, leaks, steps)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::wgmma {
namespace {

using kernels::Extents;
using kernels::kChunkBytes;
using kernels::kGroupLines;
using kernels::kMaxStages;
using kernels::kWarpgroupRows;
using kernels::WgmmaConfig;

/// A part's taps are unrolled.
constexpr int kMaxPartTaps = 27;
/// Three warpgroups start with 168 registers each. A producer that only gives orders to the TMA
/// hands most of its own over.
constexpr int kMostSumsBesideLoads = 128;
constexpr int kMostSumsBesidePrimal = 160;
constexpr int kMostSums = 192;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;
constexpr int kPackingThreads = 256;

kernels::WeightMatrix weight_matrix(const Layer& layer) {
  const Problem& problem = layer.problem;
  const int chunk = kChunkBytes / layer.element_bytes();
  // In place, the data pass finds the next group's filters where it needs zeros. So its terms must
  // end with a step of their only line, or with a line.
  const int64_t filters = problem.out_channels;
  const bool ends_in_time = !layer.is_reversed() || filters % (filters < 64 ? 16 : 32) == 0;
  const bool is_plain = !layer.is_grouped() || (layer.bundled_groups() == 1 && ends_in_time);
  if (is_plain && problem.in_channels % chunk == 0 &&
      problem.w == dense_layout(problem, Operand::w, Channels::last)) {
    return {.is_packed = false, .pitch = static_cast<int>(problem.in_channels)};
  }
  return {.is_packed = true,
          .pitch = static_cast<int>(round_up(layer.channels(layer.source), chunk))};
}

Launch packing(const Layer& layer) {
  kernels::WeightRunsArguments arguments = weight_runs(
      layer.problem, ceil_div(layer.channels(layer.source) * layer.element_bytes(), kChunkBytes));
  arguments.bundled_groups = layer.bundled_groups();
  return {
      .source = instantiate({"families/gemm_wgmma/pack.cuh", "wgmma_pack", "WeightRunsArguments",
                             layer.problem.dtype, kernels::literal(layer.is_grouped())}),
      .blocks = ceil_div(arguments.threads, kPackingThreads),
      .threads = kPackingThreads,
      .arguments = as_bytes(arguments)};
}

/// Along each axis a part has one tap, or as many as the phases share.
std::vector<Extents> parts_of(const Layer& layer) {
  std::vector<Extents> parts{{}};
  for (int a = 0; a < 3; ++a) {
    int shared = 0;
    for (int phase = 0; phase < layer.period(a); ++phase) {
      shared = std::gcd(shared, layer.taps_of(a, phase).parts);
    }
    int taps = std::min(shared, kMaxPartTaps);
    while (taps > 1 && shared % taps != 0) --taps;
    for (std::size_t i = parts.size(); taps > 1 && i-- > 0;) {
      Extents part = parts[i];
      part.axes[a] = taps;
      if (part.count() <= kMaxPartTaps) parts.push_back(part);
    }
  }
  return parts;
}

bool has_gaps(const Layer& layer) {
  return layer.is_reversed() && std::ranges::any_of(layer.problem.axes, [](const Axis& axis) {
           // The first position of x meets the last tap before y, or the last meets the first
           // after.
           return axis.pad < span(axis) - axis.stride ||
                  axis.in + axis.pad > axis.out * axis.stride;
         });
}

/// Returns false if the cells are not the columns of one instruction.
bool lay_out_columns(WgmmaConfig& config) {
  kernels::Windows& windows = config.windows;
  const int cells = windows.cells.count();
  const int width = windows.cells.axes[kWidth];
  const int pitch = windows.source.box.axes[kWidth];
  const int reach = windows.cell_line(cells - 1) + 1;
  config.columns = static_cast<int>(round_up(cells, kGroupLines));
  config.group_pitch = kGroupLines;
  if (reach > cells) {
    // A box that the TMA stores is dense, so each of its rows must be a group.
    config.group_pitch = pitch;
    if (width != kGroupLines || reach != (cells / width - 1) * pitch + width) return false;
  }
  const int read = (config.columns / kGroupLines - 1) * config.group_pitch + kGroupLines;
  windows.source.lines =
      std::max(windows.source.box.count(), read + windows.tap_line(windows.part.count() - 1));
  return config.columns <= kMaxColumns;
}

/// Whether the steps go on past the last channel of a bundle.
bool passes_bundle(const Layer& layer, const WgmmaConfig& config) {
  const int64_t bytes = layer.channels(layer.source) * layer.element_bytes();
  return config.grouped && bytes % (int64_t{config.steps} * kernels::kStepBytes) != 0;
}

/// A bundle that is shorter than a line leaves out the steps that it does not reach.
void lay_out_terms(const Layer& layer, WgmmaConfig& config) {
  const kernels::LineTile& source = config.windows.source;
  int64_t bytes = source.line_bytes;
  if (config.grouped) bytes = std::min(bytes, layer.channels(layer.source) * layer.element_bytes());
  config.steps = static_cast<int>(ceil_div(bytes, kernels::kStepBytes));
  // The TMA brings whole lines, which may end in the next bundle.
  config.leaks = layer.bundled_groups() > 1 || passes_bundle(layer, config);
}

/// Returns false if so much shared memory does not hold enough stages.
bool share_memory(const Layer& layer, WgmmaConfig& config, int bytes, double tiles) {
  const kernels::LineTile& source = config.windows.source;
  int& stages = config.pipeline.stages;
  stages = config.weight_stages = config.resident_taps = 0;
  const int room = bytes - config.shared_bytes();
  const bool has_halo = config.windows.part.count() > 1;

  const int64_t all_taps = taps(layer.problem) * layer.channel_blocks(source);
  const int64_t beside_all = (room - all_taps * config.tap_bytes()) / source.bytes();
  if (tiles > 1 && beside_all >= (has_halo ? 2 : 3)) {
    config.resident_taps = static_cast<int>(all_taps);
    stages = static_cast<int>(std::min<int64_t>(beside_all, kMaxStages));
  } else {
    const int taps_for_each = has_halo ? 3 : 1;
    stages =
        std::clamp(room / (source.bytes() + taps_for_each * config.tap_bytes()), 2, kMaxStages);
    config.weight_stages =
        std::min((room - stages * source.bytes()) / config.tap_bytes(), kMaxStages);
    if (config.weight_stages < 3) return false;
  }
  return true;
}

int phases_of(const Layer& layer) { return layer.period(0) * layer.period(1) * layer.period(2); }

/// In each slice.
int64_t tiles_of(const Layer& layer, const kernels::Windows& windows) {
  return layer.jobs(windows.cells) / slices_of_sums(layer.problem) * phases_of(layer);
}

/// As few as take no longer than `most` would. If some phases have more taps than others, each
/// block must get all of them in turn.
int64_t splits_for(const Layer& layer, int64_t tiles, int64_t most) {
  const bool is_even = std::ranges::all_of(
      layer.problem.axes, [](const Axis& axis) { return axis.kernel % axis.stride == 0; });
  const auto mixes = [&](int64_t splits) {
    return is_even || std::gcd(splits, phases_of(layer)) == 1;
  };
  if (tiles <= most) return tiles;
  while (!mixes(most)) --most;
  int64_t splits = ceil_div(tiles, ceil_div(tiles, most));
  while (!mixes(splits)) ++splits;
  return splits;
}

/// Of one bundle.
int64_t row_blocks(const Layer& layer, const WgmmaConfig& config) {
  return ceil_div(layer.channels(layer.target), config.pipeline.rows());
}

int64_t packed_bytes(const Layer& layer, const kernels::WeightMatrix& matrix) {
  if (!matrix.is_packed) return 0;
  return layer.all_channels(layer.target) * taps(layer.problem) * matrix.pitch *
         layer.element_bytes();
}

/// Adds what differs between the schedules of one layer.
void count(const Layer& layer, const WgmmaConfig& config, Counts& counts) {
  const kernels::PipelineConfig& pipeline = config.pipeline;
  const kernels::LineTile& source = config.windows.source;
  const auto blocks = static_cast<double>(layer.channel_blocks(source));
  const double all_taps = blocks * static_cast<double>(taps(layer.problem)) / phases_of(layer);
  const double k_tiles = all_taps / config.windows.part.count();
  const double real_bytes = 1.0 * layer.channels(layer.source) * layer.element_bytes() / blocks;

  counts.hides_stores = pipeline.ping_pong;
  counts.add_products(all_taps * config.steps, pipeline.rows() / kWarpgroupRows, config.columns);
  counts.groups = all_taps;
  counts.add_copies(k_tiles, source,
                    layer.cached_bytes(layer.source, source, layer.channel_blocks(source)));
  counts.add_amendments(k_tiles, source, layer.problem, config.amending_warps());
  counts.source_waits = k_tiles / (pipeline.stages - 1);
  counts.distinct_bytes = counts.cached_bytes / static_cast<double>(row_blocks(layer, config));
  if (config.weight_stages > 0) {
    counts.add_copies(all_taps, {.box = {pipeline.rows()}, .line_bytes = source.line_bytes},
                      real_bytes);
    counts.weight_waits = all_taps / (config.weight_stages - 1);
  }
  counts.first_bytes = source.box_bytes() + std::max(config.resident_taps, 1) * config.tap_bytes();

  const Problem& problem = layer.problem;
  const bool has_inputs = problem.accumulate || problem.residual || problem.primal;
  const double sums = pipeline.matrices * config.columns / 2.0;
  const double rows = 1.0 * layer.channels(layer.target) / row_blocks(layer, config);
  counts.cached_bytes +=
      (has_inputs ? 2 : 1) * rows * config.windows.cells.count() * layer.element_bytes();
  counts.shared_bytes += 2.0 * pipeline.rows() * config.columns * layer.element_bytes();
  const double primal_share = problem.primal ? prologue_instructions(problem) / 2.0 : 0;
  counts.boxed_sums = (has_moments(problem) ? 3 : 1 + primal_share) * sums;
  counts.copied_lines += pipeline.rows() / kWarpgroupRows * config.windows.cells.count();
}

kernels::WgmmaArguments arguments_of(const Layer& layer, const ForwardSchedule& schedule) {
  const Problem& problem = layer.problem;
  const kernels::Windows& windows = schedule.config.windows;
  kernels::WgmmaArguments arguments{
      .problem = device_problem(problem),
      .source = tensor_ref(problem, layer.source),
      .target = tensor_ref(problem, layer.target),
      .weights = weight_matrix(layer),
      .source_channels = static_cast<int>(layer.all_channels(layer.source)),
      .target_channels = static_cast<int>(layer.all_channels(layer.target)),
      .channel_blocks = layer.channel_blocks(windows.source),
      .row_blocks = layer.bundles() * row_blocks(layer, schedule.config),
      .phases = phases_of(layer),
      .tiles = static_cast<int>(tiles_of(layer, windows)),
      .splits = schedule.splits / slices_of_sums(problem),
      .bundle = layer.bundle(row_blocks(layer, schedule.config))};
  int later_taps = 1;
  for (int a = kWidth; a >= kDepth; later_taps *= static_cast<int>(problem.axes.at(a--).kernel)) {
    kernels::WindowAxis& axis = arguments.axes[a];
    axis = {.period = layer.period(a),
            .boxes = layer.boxes(windows.cells, a),
            .tap_step = later_taps * (layer.is_reversed() ? -layer.period(a) : 1),
            .step = layer.step(a)};
    for (int phase = 0; phase < layer.period(a); ++phase) {
      const auto [count, first_tap, start] = layer.taps_of(a, phase);
      axis.phases[phase] = {count / windows.part.axes[a], first_tap * later_taps, start};
    }
  }
  return arguments;
}

/// In the order of WgmmaArguments.
std::vector<TensorMapping> mappings_of(const Layer& layer, const WgmmaConfig& config) {
  const Problem& problem = layer.problem;
  const auto [is_packed, pitch] = weight_matrix(layer);
  const auto size = static_cast<std::uint64_t>(layer.element_bytes());
  const auto all_taps = static_cast<std::uint64_t>(taps(problem));
  const auto lines =
      static_cast<std::uint64_t>(layer.all_channels(is_packed ? layer.target : Operand::y));
  const auto terms = static_cast<std::uint32_t>(config.windows.source.line_bytes / size);
  const std::uint64_t run = pitch * size;
  TensorMapping weights{
      .tensor = is_packed ? &kernels::Pointers::workspace : &kernels::Pointers::w,
      .element_bytes = layer.element_bytes(),
      .sizes = {static_cast<std::uint64_t>(pitch), all_taps, lines, 1, 1},
      .strides = {size, run, all_taps * run, lines * all_taps * run, lines * all_taps * run},
      .box = {terms, 1, kWarpgroupRows, 1, 1}};
  if (config.weights_transposed) std::swap(weights.box[0], weights.box[2]);
  std::vector mappings{weights, layer.mapping(layer.source, config.windows.source),
                       layer.mapping(layer.target, config.results())};
  const auto edge = config.grouped ? layer.channels(layer.target) % kWarpgroupRows : 0;
  if (problem.accumulate || problem.residual || problem.primal || edge > 0)
    mappings.push_back(mappings.back());
  if (problem.residual) mappings.back().tensor = &kernels::Pointers::residual;
  if (problem.primal) mappings.back().tensor = &kernels::Pointers::primal;
  if (edge > 0) {
    mappings.push_back(layer.mapping(layer.target, config.results()));
    mappings.back().box.front() = static_cast<std::uint32_t>(edge);
    mappings.back().line_bytes = config.results().line_bytes;
  }
  return mappings;
}

}  // namespace

void for_each_schedule(const Layer& layer, const Hardware& hardware, const Recipe& wanted,
                       const Visit<ForwardSchedule>& visit) {
  const Problem& problem = layer.problem;
  const kernels::WeightMatrix matrix = weight_matrix(layer);
  const Counts once{.memory_bytes = layer.memory_bytes(),
                    .packed_bytes = static_cast<double>(packed_bytes(layer, matrix))};
  ForwardSchedule schedule{
      .config = {.reversed = layer.is_reversed(),
                 .pipeline = {.wgmma = true, .consumers = 2},
                 .weights_transposed = layer.is_reversed() && !matrix.is_packed,
                 .accumulate = problem.accumulate,
                 .gaps = has_gaps(layer),
                 .grouped = layer.is_grouped()}};
  WgmmaConfig& config = schedule.config;
  kernels::PipelineConfig& pipeline = config.pipeline;

  layer.for_each_windows(
      kMaxColumns, parts_of(layer), wanted, [&](const kernels::Windows& windows) {
        config.windows = windows;
        if (!lay_out_columns(config)) return;
        lay_out_terms(layer, config);
        if (config.weights_transposed && passes_bundle(layer, config)) return;
        const bool by_tma = !windows.source.amended;
        const int most_sums = !by_tma          ? kMostSumsBesideLoads
                              : problem.primal ? kMostSumsBesidePrimal
                                               : kMostSums;
        pipeline.consumer_registers = by_tma ? kConsumerRegisters : 0;
        pipeline.producer_registers = by_tma ? kProducerRegisters : 0;
        const int64_t slices = slices_of_sums(problem);
        const int64_t tiles = tiles_of(layer, windows);
        if (tiles > kMaxCount / slices) return;
        for (const auto& [matrices, ping_pong] :
             {std::pair{1, true}, {1, false}, {2, true}, {2, false}}) {
          pipeline.matrices = matrices;
          pipeline.ping_pong = ping_pong;
          if (matrices * config.columns / 2 > most_sums ||
              pipeline.rows() >= 2 * round_up(layer.channels(layer.target), kWarpgroupRows) ||
              !wanted.allows("tile", pipeline.rows(), 1)) {
            continue;
          }
          const int64_t across = slices * layer.bundles() * row_blocks(layer, config);
          const int64_t splits =
              splits_for(layer, tiles, std::max<int64_t>(hardware.multiprocessors / across, 1));
          schedule.splits = slices * splits;
          Counts& counts = schedule.counts = once;
          counts.waves = static_cast<double>(ceil_div(across, hardware.multiprocessors));
          counts.blocks = static_cast<double>(across / slices * schedule.splits) / counts.waves;
          counts.tiles = static_cast<double>(ceil_div(tiles, splits));
          if (!share_memory(layer, config, hardware.shared_bytes, counts.tiles)) continue;
          count(layer, config, counts);
          schedule.seconds = seconds(counts, hardware);
          visit(schedule);
        }
      });
}

Program program_of(const Layer& layer, const ForwardSchedule& schedule) {
  const WgmmaConfig& config = schedule.config;
  const DType dtype = layer.problem.dtype;
  const kernels::WgmmaArguments arguments = arguments_of(layer, schedule);
  Launch product{.source = instantiate({"families/gemm_wgmma/forward.cuh", "wgmma_forward",
                                        "__grid_constant__ WgmmaArguments", dtype, literal(config),
                                        config.pipeline.threads()}),
                 .blocks = schedule.splits * arguments.row_blocks.value,
                 .threads = config.pipeline.threads(),
                 .shared_bytes = config.shared_bytes(),
                 .arguments = as_bytes(arguments),
                 .waits_itself = arguments.weights.is_packed,
                 .mappings = mappings_of(layer, config)};
  product.source.text.insert(
      0, product_in_shared_memory(dtype, config.columns, config.weights_transposed, false));
  return {.options = concat(layer.options_of(config.windows), ",tile=", config.pipeline.rows(), 'x',
                            config.columns, config.pipeline.ping_pong ? ",alternating" : ""),
          .cost = schedule.seconds,
          .estimate = estimate_of<Costs>(schedule.counts),
          .launches = arguments.weights.is_packed ? std::vector{packing(layer), product}
                                                  : std::vector{product},
          .workspace_size = static_cast<std::size_t>(packed_bytes(layer, arguments.weights)),
          // Each warp leaves its moments, and each consumer its share of daffine.
          .parts = schedule.splits * config.teams() *
                   (has_moments(layer.problem) ? kernels::kWarpgroupThreads / 32 : 1)};
}

}  // namespace faltung::gpu::wgmma
