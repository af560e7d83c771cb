// The schedules and programs of the weight pass.
#include <algorithm>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/codegen/wgmma_text.hpp"
#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "backends/gpu/model/cost_model.hpp"
#include "backends/gpu/model/even_sizes.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(WgmmaGradConfig, pipeline, windows, target, k_tiles, shares_panels, bias, grouped)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::wgmma {
namespace {

using kernels::Extents;
using kernels::kGroupLines;
using kernels::kWarpgroupRows;
using kernels::WgmmaGradConfig;

constexpr int kMostCells = 512;
constexpr int kMostKTiles = 12;
constexpr int kLongestRun = 12;

/// How a block's consumers share its tile.
struct Team {
  int consumers;
  int matrices;
  bool shares_panels;
};
constexpr std::array<Team, 7> kTeams{{{1, 1, false},
                                      {2, 1, false},
                                      {2, 2, false},
                                      {3, 1, false},
                                      {2, 1, true},
                                      {3, 1, true},
                                      {2, 2, true}}};

/// Up to three warpgroups start with 168 registers each, and four with 128.
constexpr int most_sums(int consumers) { return consumers < 3 ? 128 : 96; }

/// A part has a run of taps along one axis, and perhaps all of a short axis before it. The last
/// part along an axis may pass the filter's end.
std::vector<Extents> parts_of(const Layer& layer) {
  std::vector<Extents> parts{{}};
  for (int a = 0; a < 3; ++a) {
    const int64_t kernel = layer.problem.axes.at(a).kernel;
    std::set<int> runs = even_sizes(kernel, {3, 4, 6, 8, kLongestRun});
    // Consumers can share a whole filter evenly.
    for (const int consumers : {2, 3}) {
      if (kernel > 4 && kernel < kLongestRun)
        runs.insert(static_cast<int>(round_up(kernel, consumers)));
    }
    for (const int taps : runs) {
      if (taps == 1) continue;
      Extents part;
      part.axes[a] = taps;
      parts.push_back(part);
      const int64_t before = a > 0 ? layer.problem.axes.at(a - 1).kernel : 1;
      if (before == 1 || before > 3) continue;
      part.axes[a - 1] = static_cast<int>(before);
      parts.push_back(part);
    }
  }
  return parts;
}

int64_t parts_along(const Layer& layer, const kernels::Windows& windows, int a) {
  return ceil_div(layer.problem.axes.at(a).kernel, windows.part.axes[a]);
}

int64_t all_k_tiles(const Layer& layer, const kernels::Windows& windows) {
  return parts_along(layer, windows, 0) * parts_along(layer, windows, 1) *
         parts_along(layer, windows, 2) * layer.channel_blocks(windows.source);
}

/// Of one bundle.
int64_t row_blocks(const Layer& layer, const WgmmaGradConfig& config) {
  return ceil_div(layer.channels(Operand::y), int64_t{config.row_matrices()} * kWarpgroupRows);
}

/// Returns false if some group of cells does not lie together in the source.
bool lay_out_lines(WgmmaGradConfig& config) {
  kernels::Windows& windows = config.windows;
  kernels::LineTile& source = windows.source;
  const int cells = windows.cells.count();
  const int width = windows.cells.axes[kWidth];
  config.target = {.box = windows.cells,
                   .lines = static_cast<int>(round_up(cells, int64_t{2} * kGroupLines))};
  const int last_group = config.group_start(2 * config.steps() - 1) / source.line_bytes;
  source.lines = std::max(source.box.count(),
                          last_group + kGroupLines + windows.tap_line(windows.part.count() - 1));
  return width % kGroupLines == 0 || windows.cell_line(cells - 1) == cells - 1;
}

bool has_even_panels(const WgmmaGradConfig& config) {
  const int all = config.k_tiles * config.windows.part.count();
  const int own = config.panels();
  if (own == 0 || (config.shares_panels && all % config.pipeline.consumers != 0)) return false;
  for (int panel = 1; panel < all; ++panel) {
    if (panel % own != 0 && config.panel_start(panel) - config.panel_start(panel - 1) !=
                                config.panel_start(1) - config.panel_start(0)) {
      return false;
    }
  }
  return true;
}

/// Returns false if shared memory does not hold two stages.
bool share_memory(WgmmaGradConfig& config, const Hardware& hardware) {
  int& stages = config.pipeline.stages;
  stages = 0;
  stages = std::min((hardware.shared_bytes - config.shared_bytes()) / config.stage_bytes(),
                    kernels::kMaxStages);
  return stages >= 2;
}

/// Adds what one job does.
void count(const Layer& layer, const WgmmaGradConfig& config, Counts& counts) {
  const kernels::PipelineConfig& pipeline = config.pipeline;
  const kernels::LineTile& source = config.windows.source;
  const double source_bytes = layer.cached_bytes(Operand::x, source, layer.channel_blocks(source));
  const double target_bytes = layer.cached_bytes(Operand::y, config.target,
                                                 row_blocks(layer, config) * config.row_matrices());
  counts.add_products(config.steps(), pipeline.consumers * pipeline.matrices, config.columns());
  if (config.bias) counts.add_products(config.steps(), config.row_matrices(), 2 * kGroupLines);
  counts.distinct_bytes = config.k_tiles * source.box.count() * source_bytes /
                          static_cast<double>(row_blocks(layer, config));
  counts.groups = 2;
  counts.first_bytes = config.stage_bytes();
  counts.add_copies(config.row_matrices(), config.target, target_bytes);
  counts.add_copies(config.k_tiles, source, source_bytes);
  counts.add_amendments(config.k_tiles, source, layer.problem, WgmmaGradConfig::kAmendingWarps);
  counts.source_waits = 1.0 / (pipeline.stages - 1);
}

/// Splits the jobs among as many blocks as run at once, or more if the sums would be too long.
/// Returns false if the partial sums are too many.
bool split_jobs(const Layer& layer, GradSchedule& schedule, const Hardware& hardware) {
  const WgmmaGradConfig& config = schedule.config;
  const int64_t across = layer.bundles() * row_blocks(layer, config) *
                         ceil_div(all_k_tiles(layer, config.windows), config.k_tiles);
  const auto [waves, most_jobs, splits] =
      SplitK(layer.jobs(config.windows.cells), config.steps(), across, hardware);
  schedule.splits = splits;
  Counts& counts = schedule.counts;
  counts.waves = static_cast<double>(waves);
  counts.blocks = static_cast<double>(across * schedule.splits) / counts.waves;
  counts.tiles = static_cast<double>(most_jobs);
  counts.partial_bytes *= static_cast<double>(schedule.splits);
  return counts.partial_bytes <= 8.0 * kMaxCount;
}

}  // namespace

void for_each_schedule(const Layer& layer, const Hardware& hardware, const Recipe& wanted,
                       const Visit<GradSchedule>& visit) {
  const Problem& problem = layer.problem;
  const auto weights = static_cast<double>(split_size(problem));
  const Counts once{.hides_stores = true,
                    .memory_bytes = layer.memory_bytes(),
                    .partial_bytes = weights * sizeof(float),
                    .scattered_weights = problem.w.channel == 1 ? 0 : weights};
  GradSchedule schedule{
      .config = {.bias = problem.bias != Bias::none, .grouped = layer.is_grouped()}};
  WgmmaGradConfig& config = schedule.config;

  layer.for_each_windows(kMostCells, parts_of(layer), wanted, [&](const kernels::Windows& windows) {
    config.windows = windows;
    if (!lay_out_lines(config)) return;
    const int64_t k_tiles = all_k_tiles(layer, windows);
    const int columns = windows.part.count() * windows.source.line_bytes / 2;
    for (const auto& [consumers, matrices, shares_panels] : kTeams) {
      config.pipeline = {.wgmma = true, .consumers = consumers, .matrices = matrices};
      config.shares_panels = shares_panels;
      const int rows = config.row_matrices() * kWarpgroupRows;
      if (rows >= 2 * round_up(layer.channels(Operand::y), kWarpgroupRows) ||
          !wanted.allows("tile", rows, 1) || !wanted.allows("consumers", consumers)) {
        continue;
      }
      const int room = 2 * most_sums(consumers) / matrices * (shares_panels ? consumers : 1);
      const int most = std::min(room / columns, kMostKTiles);
      for (const int share : even_sizes(k_tiles, {most, 3 * most / 4, most / 2})) {
        config.k_tiles = share;
        if (!wanted.allows("tile", int64_t{share} * columns) || !has_even_panels(config) ||
            !share_memory(config, hardware)) {
          continue;
        }
        schedule.counts = once;
        if (!split_jobs(layer, schedule, hardware)) continue;
        count(layer, config, schedule.counts);
        schedule.seconds = seconds(schedule.counts, hardware);
        visit(schedule);
      }
    }
  });
}

Program program_of(const Layer& layer, const GradSchedule& schedule) {
  const Problem& problem = layer.problem;
  const WgmmaGradConfig& config = schedule.config;
  const kernels::Windows& windows = config.windows;
  const int64_t k_tiles = all_k_tiles(layer, windows);
  kernels::WgmmaGradArguments arguments{.problem = device_problem(problem),
                                        .source = tensor_ref(problem, Operand::x),
                                        .target = tensor_ref(problem, Operand::y),
                                        .channel_blocks = layer.channel_blocks(windows.source),
                                        .column_blocks = ceil_div(k_tiles, config.k_tiles),
                                        .row_blocks = layer.bundles() * row_blocks(layer, config),
                                        .k_tiles = static_cast<int>(k_tiles),
                                        .jobs = static_cast<int>(layer.jobs(windows.cells)),
                                        .splits = static_cast<int>(schedule.splits),
                                        .split_size = split_size(problem),
                                        .bundle = layer.bundle(row_blocks(layer, config))};
  for (int a = 0; a < 3; ++a) {
    arguments.boxes[a] = layer.boxes(windows.cells, a);
    arguments.parts[a] = parts_along(layer, windows, a);
  }
  Launch product{
      .source = instantiate({"families/gemm_wgmma/weight_grad.cuh", "wgmma_weight_grad",
                             "__grid_constant__ WgmmaGradArguments", problem.dtype, literal(config),
                             config.pipeline.threads()}),
      .blocks = schedule.splits * arguments.column_blocks.value * arguments.row_blocks.value,
      .threads = config.pipeline.threads(),
      .shared_bytes = config.shared_bytes(),
      .arguments = as_bytes(arguments)};
  product.source.text.insert(0,
                             product_in_shared_memory(problem.dtype, config.columns(), true, true));
  if (config.bias)
    product.source.text.insert(0, product_in_shared_memory(problem.dtype, kGroupLines, true, true));
  product.mappings = {layer.mapping(Operand::x, windows.source),
                      layer.mapping(Operand::y, config.target)};
  const int columns = config.columns() * (config.shares_panels ? config.pipeline.consumers : 1);
  return {
      .options = concat(layer.options_of(windows), ",tile=", config.row_matrices() * kWarpgroupRows,
                        'x', columns, ",consumers=", config.pipeline.consumers,
                        config.shares_panels ? ",abreast" : ""),
      .cost = schedule.seconds,
      .estimate = estimate_of<Costs>(schedule.counts),
      .launches = {product, reduction_in_runs(problem, schedule.splits)},
      .workspace_size = schedule.splits * arguments.split_size * sizeof(float)};
}

}  // namespace faltung::gpu::wgmma
