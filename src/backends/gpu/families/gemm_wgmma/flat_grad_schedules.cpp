// The schedules and programs of the weight pass on flat planes.
#include <algorithm>
#include <cmath>

#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(FlatGradConfig, pipeline, columns, strips, taps_at_once, dilation, x_bytes, y_bytes,
                x_accesses, starts_odd)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::wgmma {
namespace {

using kernels::FlatGradConfig;
using kernels::kChunkBytes;
using kernels::kStepBytes;
using kernels::kStrip;

constexpr int kLines = FlatGradConfig::kWarpLines;
constexpr int64_t kMaxPositions = kMaxCount / 2;
/// Asynchronous copies move at least so many bytes.
constexpr int kShortestCopy = 4;
/// Copies of less than a chunk pass through the L1 cache, and need room there.
constexpr int kCacheRoom = 32 << 10;
/// A warp's taps share a line of x if they reach no further than this.
constexpr int kLongestReach = 32;

// These were fitted to the timings in suite/results/h100_flat.csv.
constexpr double kRequestsPerLine = 1.95;
constexpr double kNarrowSurcharge = 0.67;  ///< For each halving of a copy's width.
/// Of the producer: to find a role or to copy a round of its lines, and for one copy of y.
constexpr double kRoleInstructions = 90;
constexpr double kCopyInstructions = 5.3;

/// How the registers are shared out, and what a consumer needs beside its sums and operands.
struct Team {
  int consumers;
  int consumer_registers;
  int producer_registers;
};
/// A producer that copies single words needs more registers for their addresses.
constexpr std::array<Team, 2> teams_for(int y_bytes) {
  return {{y_bytes > kShortestCopy ? Team{2, 232, 40} : Team{2, 224, 56}, {3, 152, 56}}};
}
constexpr int kSpareRegisters = 20;

int64_t plane_of(const View& shape) { return shape.sizes[2] * shape.sizes[3] * shape.sizes[4]; }

/// The bytes in the longest aligned access to the slices of a tensor's depth, or zero if its planes
/// are not contiguous.
int access_bytes(const Problem& problem, Operand operand) {
  const auto [sizes, strides] = view(problem, operand);
  int64_t covered = 1;
  for (int i = 4; i >= 2; covered *= sizes.at(i--)) {
    if (sizes.at(i) > 1 && strides.at(i) != covered) return 0;
  }
  const int64_t run = operand == Operand::x ? sizes[3] * sizes[4] : covered;
  return dividing_power_of_two((strides[0] | strides[1] | run) * size_of(problem.dtype),
                               std::min(member(problem, operand).alignment, kChunkBytes));
}

bool has_flat_planes(const Problem& problem) {
  const auto& [depth, height, width] = problem.axes;
  if (problem.dtype == DType::f64 || problem.groups > 1 || problem.bias != Bias::none ||
      has_prologue(problem) || has_padding_modes(problem) || taps(problem) == 1 ||
      std::min(problem.in_channels, problem.out_channels) < kLines ||
      problem.in_channels % kernels::WeightRunsArguments::kRun != 0 ||
      view(problem, Operand::w).elements() > kMaxCount / 2) {
    return false;
  }
  // A word of 16-bit elements must lie in one row.
  if (height.in != height.out || width.in != width.out ||
      width.in * size_of(problem.dtype) % 4 != 0)
    return false;
  for (const Operand operand : {Operand::x, Operand::y}) {
    const View shape = view(problem, operand);
    if (access_bytes(problem, operand) < kShortestCopy ||
        plane_of(shape) > kMaxPositions / problem.batch ||
        std::abs(shape.strides[1]) > kMaxPositions) {
      return false;
    }
  }
  return std::ranges::all_of(problem.axes, [](const Axis& axis) {
    return axis.stride == 1 && std::max(span(axis), axis.pad) <= 2 * axis.in;
  });
}

struct FlatSchedule {
  FlatGradConfig config;
  kernels::FlatGradArguments arguments;
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    return std::tuple(config.pipeline.consumers, config.pipeline.matrices, config.columns);
  }
};

/// All but what depends on the tile.
kernels::FlatGradArguments arguments_of(const Problem& problem) {
  const View y = view(problem, Operand::y);
  const int64_t plane = plane_of(y);
  const int64_t units = size_of(problem.dtype) / 2;
  return {.problem = device_problem(problem),
          .y = {.lines = static_cast<int>(problem.out_channels),
                .line_bytes = static_cast<int>(2 * units * y.strides[1]),
                .length = static_cast<int>(problem.batch * units * plane),
                .run = units * plane,
                .run_stride = units * y.strides[0]},
          .positions = static_cast<int>(problem.batch * plane),
          .x_plane = static_cast<int>(plane_of(view(problem, Operand::x))),
          .y_plane = plane,
          .height = y.sizes[3],
          .width = y.sizes[4],
          .channel_blocks = ceil_div(problem.in_channels, kLines),
          .filter_height = problem.axes[kHeight].kernel};
}

/// Returns false if the warps' taps would not all start alike within a word.
bool lay_out_lines(const Problem& problem, FlatGradConfig& config) {
  const auto& [depth, height, width] = problem.axes;
  const int size = size_of(problem.dtype);
  const int taps = config.pipeline.matrices;
  const int64_t reach = (taps - 1) * width.dilation;
  const int64_t part_step = taps < width.kernel ? taps * width.dilation : 0;
  if (reach > kLongestReach || part_step * size % 4 != 0) return false;
  config.dilation = taps > 1 ? static_cast<int>(width.dilation) : 1;
  config.starts_odd = size == 2 && width.pad % 2 != 0;

  // The most elements from an aligned access to a warp's first.
  const int vector = config.x_bytes / size;
  const int alike = dividing_power_of_two(
      part_step | (height.kernel > 1 || height.pad > 0 ? width.in : 0), vector);
  const int64_t lead = vector - alike + floor_mod(-width.pad, alike);
  config.x_accesses =
      static_cast<int>(ceil_div(lead + config.strips * 2 * kStrip / size + reach, vector));
  return true;
}

/// Returns false if shared memory does not hold three stages.
bool share_memory(FlatGradConfig& config, const Hardware& hardware) {
  const int cache = std::min(config.x_bytes, config.y_bytes) < kChunkBytes ? kCacheRoom : 0;
  config.pipeline.stages =
      std::min((hardware.shared_bytes - cache - kernels::kWgmmaSpareBytes) / config.stage_bytes(),
               kernels::kMaxStages);
  return config.pipeline.stages >= 3;
}

/// What a block does for one k-tile.
Counts counts_of(const Problem& problem, const FlatGradConfig& config) {
  const kernels::PipelineConfig& pipeline = config.pipeline;
  const bool is_wide = problem.dtype == DType::f32;
  const double steps = config.strips * 2.0 * kStrip / kStepBytes;
  const double x_bytes = 1.0 * config.warps() * kLines * config.x_accesses * config.x_bytes;
  const double y_bytes = config.y_tile().bytes();
  const auto requests = [](double bytes, int access) {
    return kRequestsPerLine * bytes / kernels::kLongestLine *
           (1 + kNarrowSurcharge * std::log2(1.0 * kChunkBytes / access));
  };
  Counts counts{.hides_stores = true, .groups = 1.0 * config.strips};
  counts.add_products(steps, pipeline.consumers * pipeline.matrices, config.columns);
  if (is_wide) counts.shared_bytes += 2 * y_bytes;
  counts.cached_bytes = x_bytes + y_bytes;
  counts.fill_requests = requests(x_bytes, config.x_bytes) + requests(y_bytes, config.y_bytes);
  counts.fill_instructions =
      kRoleInstructions * pipeline.consumers * (1.0 + ceil_div(config.x_accesses, 32)) +
      kCopyInstructions * y_bytes / config.y_bytes / kernels::kWarpgroupThreads;
  counts.source_waits = 1.0 / (pipeline.stages - (is_wide ? 2 : 1));
  counts.first_bytes = config.stage_bytes();
  return counts;
}

/// Splits the k-tiles among as many blocks as run at once, or more if the sums would be too long.
/// Returns false if the partial sums are too many.
bool split_terms(const Layer& layer, FlatSchedule& schedule, const Hardware& hardware) {
  const Problem& problem = layer.problem;
  const auto& [depth, height, width] = problem.axes;
  const FlatGradConfig& config = schedule.config;
  kernels::FlatGradArguments& arguments = schedule.arguments;
  arguments.row_parts = ceil_div(width.kernel, config.pipeline.matrices);
  arguments.roles = static_cast<int>(depth.kernel * height.kernel * arguments.row_parts.value *
                                     arguments.channel_blocks.value);
  arguments.row_blocks = ceil_div(arguments.roles, config.warps());
  arguments.column_blocks = ceil_div(problem.out_channels, config.columns);
  arguments.k_tiles = static_cast<int>(ceil_div(arguments.y.length, config.y_tile().length));

  const int64_t across = int64_t{arguments.row_blocks.value} * arguments.column_blocks.value;
  const int64_t fewest = ceil_div(arguments.k_tiles, kMaxTensorCoreTerms / config.y_tile().length);
  const int64_t waves = ceil_div(across * fewest, hardware.multiprocessors);
  const int64_t length = ceil_div(arguments.k_tiles, waves * hardware.multiprocessors / across);
  arguments.splits = static_cast<int>(ceil_div(arguments.k_tiles, length));

  const auto weights = static_cast<double>(arguments.problem.weights());
  Counts counts = counts_of(problem, config);
  counts.waves = static_cast<double>(waves);
  counts.blocks = static_cast<double>(across * arguments.splits) / counts.waves;
  counts.tiles = static_cast<double>(length);
  counts.memory_bytes = layer.memory_bytes();
  counts.partial_bytes = weights * sizeof(float) * arguments.splits;
  counts.scattered_weights = problem.w.channel == 1 ? 0 : weights;
  schedule.seconds = seconds(counts, hardware);
  return counts.partial_bytes <= 8.0 * kMaxCount;
}

Program program_of(const Layer& layer, const FlatSchedule& schedule) {
  const auto& [config, arguments, seconds] = schedule;
  const DType dtype = layer.problem.dtype;
  const Launch product{.source = instantiate({"families/gemm_wgmma/flat_grad.cuh",
                                              "wgmma_flat_grad", "FlatGradArguments", dtype,
                                              literal(config), config.pipeline.threads()}),
                       .blocks = int64_t{arguments.splits} * arguments.row_blocks.value *
                                 arguments.column_blocks.value,
                       .threads = config.pipeline.threads(),
                       .shared_bytes = config.shared_bytes(),
                       .arguments = as_bytes(arguments)};
  return {.options = concat("flat=", config.strips * 2 * kStrip / size_of(dtype),
                            ",tile=", config.pipeline.rows(), 'x', config.columns,
                            ",consumers=", config.pipeline.consumers),
          .cost = seconds,
          .launches = {product, reduction(layer, arguments.splits)},
          .workspace_size = arguments.splits * arguments.problem.weights() * sizeof(float),
          .tf32 = dtype == DType::f32};
}

}  // namespace

std::vector<Program> flat_programs(const Layer& layer, const Hardware& hardware,
                                   const Recipe& wanted) {
  const Problem& problem = layer.problem;
  // A recipe with a part is one of the other weight pass.
  if (!has_flat_planes(problem) || !wanted.allows("part", 0)) return {};
  FlatSchedule schedule{.config = {.x_bytes = access_bytes(problem, Operand::x),
                                   .y_bytes = access_bytes(problem, Operand::y)},
                        .arguments = arguments_of(problem)};
  FlatGradConfig& config = schedule.config;
  std::vector<FlatSchedule> schedules;
  for (const auto& [consumers, consumer_registers, producer_registers] :
       teams_for(config.y_bytes)) {
    for (const int taps : even_sizes(problem.axes[kWidth].kernel, {1, 2, 3, 4, 6})) {
      config.pipeline = {.wgmma = true,
                         .consumers = consumers,
                         .matrices = taps,
                         .consumer_registers = consumer_registers,
                         .producer_registers = producer_registers};
      // A step's words of x wait in registers, beside the operands of two groups of products.
      const int sums = (consumer_registers - kSpareRegisters - 2 * 4) / taps - 4;
      const int most = std::min(2 * sums / 16 * 16, kMaxColumns);
      for (const int share : even_sizes(problem.out_channels, {most, 3 * most / 4, most / 2})) {
        config.columns = static_cast<int>(round_up(share, 16));
        config.taps_at_once =
            taps * (config.columns / 2 + 3 * 4) + kSpareRegisters <= consumer_registers ? taps : 1;
        if (!wanted.allows("tile", config.columns) ||
            !wanted.allows("tile", config.pipeline.rows(), 1))
          continue;
        for (config.strips = 1; config.strips <= 2; ++config.strips) {
          if (lay_out_lines(problem, config) && share_memory(config, hardware) &&
              split_terms(layer, schedule, hardware)) {
            schedules.push_back(schedule);
          }
        }
      }
    }
  }
  return shortlist(std::move(schedules), wanted,
                   [&](const FlatSchedule& each) { return program_of(layer, each); })
      .programs;
}

}  // namespace faltung::gpu::wgmma
