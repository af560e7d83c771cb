// The solver for kernel.cuh and transposed_kernel.cuh.
#include "backends/gpu/families/pointwise/config.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/pointwise/cost.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "backends/gpu/model/cost_model.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(PointwiseConfig, weight_pass, reversed, transposed, pipeline, columns, left_vector,
                right_vector, result_vector, accumulate, row_stride, patches)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::kStrip;
using kernels::PointwiseConfig;

constexpr std::string_view kTransposedFile = "families/pointwise/transposed_kernel.cuh";
constexpr int64_t kMaxCount = 1 << 29;
/// Copies of less than a chunk pass through the L1 cache, and need room there.
constexpr int kCacheRoom = 64 << 10;
constexpr int kMinStages = 3;
constexpr int kRegistersPerBlock = 64 << 10;
/// What a consumer needs beside its sums, and how much more it needs to load ahead.
constexpr int kSpareRegisters = 32;
constexpr int kRegistersAhead = 16;
constexpr int kMinRegisters = 24;

/// A MatrixView counts in units of 16 bits. An element has this many.
int units_of(const Problem& problem) { return size_of(problem.dtype) / 2; }

/// An operand as the kernel sees it.
struct Access {
  kernels::MatrixView matrix;
  int vector;  ///< The units in the widest access that stays aligned and within a run.
};

/// Nothing if its lines are not contiguous.
std::optional<Access> access_of(const Problem& merged, Operand operand) {
  const auto [sizes, strides] = view(merged, operand);
  const bool weights = operand == Operand::w;
  const int line = weights ? 0 : 1;
  const int along = weights ? 1 : 4;
  const int64_t runs = weights ? 1 : sizes[0];
  const int64_t units = units_of(merged);
  const int64_t run = units * sizes[along];
  const int64_t run_stride = weights ? 0 : units * strides[0];
  const int64_t line_stride = units * strides[line];
  const int64_t steps = 8 | member(merged, operand).alignment / 2 | run | line_stride | run_stride;
  if (strides[along] != 1) return std::nullopt;
  return Access{{.lines = static_cast<int>(sizes[line]),
                 .line_bytes = static_cast<int>(2 * line_stride),
                 .length = static_cast<int>(runs * run),
                 .run = run,
                 .run_stride = run_stride},
                static_cast<int>(steps & -steps)};
}

/// One split's part of the workspace, with a line for each filter.
Access partial_sums(const Problem& merged) {
  const auto length = static_cast<int>(2 * merged.in_channels);
  return {{.lines = static_cast<int>(merged.out_channels),
           .line_bytes = 2 * length,
           .length = length,
           .run = length},
          dividing_power_of_two(length, 8)};
}

/// The elements in the longest aligned access to the rows of x, or zero if they are not contiguous.
int row_vector(const Problem& problem) {
  const auto [sizes, strides] = view(problem, Operand::x);
  if (strides[4] != 1) return 0;
  return dividing_power_of_two(strides[0] | strides[1] | strides[3] | sizes[4],
                               problem.x.alignment / size_of(problem.dtype));
}

/// Whether it is the data pass of a layer that only takes every second column, and perhaps row.
bool only_skips(const Problem& problem) {
  const auto& [depth, height, width] = problem.axes;
  const auto skips = [](const Axis& axis, int64_t stride) {
    return axis == Axis{.in = stride * axis.out, .out = axis.out, .stride = stride};
  };
  return problem.pass == Pass::data && depth == Axis{} && (skips(height, 1) || skips(height, 2)) &&
         skips(width, 2) && problem.bias == Bias::none &&
         (!problem.accumulate || problem.dtype == DType::f32) && !problem.residual &&
         row_vector(problem) >= 2 &&
         std::max(std::abs(problem.x.channel), std::abs(problem.x.spatial[kHeight])) <=
             kMaxCount / units_of(problem);
}

/// The units in the longest aligned access to the rows of a patch.
int patch_vector(const Problem& problem) {
  const Layout& x = problem.x;
  const int64_t steps = x.outer | x.channel | x.spatial[kHeight] | problem.axes[kWidth].kernel;
  return dividing_power_of_two(units_of(problem) * steps, x.alignment / 2);
}

/// Whether it reads patches that lie side by side.
bool reads_patches(const Problem& problem) {
  const View x = view(problem, Operand::x);
  const auto is_cut_up = [](const Axis& axis) {
    return span(axis) == axis.kernel && axis.pad == 0 && axis.in >= axis.out * axis.kernel &&
           (axis.stride == axis.kernel || axis.out == 1);
  };
  return problem.pass != Pass::data && spatial_rank(problem) < 3 &&
         problem.axes[kWidth].kernel > 1 && std::ranges::all_of(problem.axes, is_cut_up) &&
         x.strides[4] == 1 && patch_vector(problem) >= 2 &&
         is_dense(problem, Operand::w, Channels::first) &&
         x.max_offset() - x.min_offset() <= 2 * kMaxCount / units_of(problem);
}

/// The same product, as if x had one position for each window, with all its elements as channels.
Problem as_pointwise(const Problem& problem) {
  Problem plain = problem;
  plain.in_channels *= taps(problem);
  for (Axis& axis : plain.axes) axis = {.in = axis.out, .out = axis.out};
  plain.x = dense_layout(plain, Operand::x, Channels::first);
  if (taps(problem) > 1)
    plain.w = {.outer = problem.w.outer, .channel = 1, .alignment = problem.w.alignment};
  return canonical(plain);
}

/// What a kernel needs to know of x if that is not a matrix.
void describe_windows(const Problem& problem, kernels::PointwiseArguments& arguments) {
  const auto& [depth, height, width] = problem.axes;
  const Layout& x = problem.x;
  const int64_t row = x.spatial[kHeight];
  const auto in_units = [&](int64_t count) { return static_cast<int>(units_of(problem) * count); };
  if (problem.pass == Pass::data) {
    arguments.result.line_bytes = 2 * in_units(x.channel);
    arguments.strided = {height.out, width.out, x.outer, 2 * in_units(row)};
    return;
  }
  arguments.patches = {.count = static_cast<int>(problem.batch * height.out * width.out),
                       .rows = height.out,
                       .columns = width.out,
                       .outer_stride = in_units(x.outer),
                       .row_stride = in_units(height.kernel * row),
                       .column_stride = in_units(width.kernel)};
  arguments.patch_elements = {.count = in_units(problem.in_channels * taps(problem)),
                              .rows = height.kernel,
                              .columns = in_units(width.kernel),
                              .outer_stride = in_units(x.channel),
                              .row_stride = in_units(row),
                              .column_stride = 1};
}

std::string refusal(const Problem& problem) {
  const bool weight_pass = problem.pass == Pass::weight;
  if (problem.dtype == DType::f64) return "it does not take f64";
  if (!is_pointwise(problem) || problem.groups > 1)
    return "it takes only ungrouped pointwise layers and patches";
  if (weight_pass && problem.in_channels % 2 != 0) return "it sums pairs of channels";
  if (std::max(problem.in_channels, problem.out_channels) > kMaxTensorCoreTerms) {
    return "it takes up to 2^17 channels";
  }
  const int64_t most = 2 * kMaxCount / size_of(problem.dtype);
  if (view(problem, Operand::x).elements() / problem.in_channels > most ||
      std::max({std::abs(problem.x.channel), std::abs(problem.y.channel),
                std::abs(problem.w.outer)}) > most) {
    return "it counts lines and strides up to 2^30 bytes";
  }
  return {};
}

struct Schedule {
  PointwiseConfig shape;
  kernels::PointwiseArguments arguments;
  int64_t splits = 1;
  double seconds = 0;

  [[nodiscard]] std::pair<int, int> kind() const { return {shape.pipeline.rows(), shape.columns}; }
};

/// Returns false if the registers or the shared memory do not suffice.
bool share_resources(PointwiseConfig& shape, DType dtype, const Hardware& hardware) {
  kernels::PipelineConfig& pipeline = shape.pipeline;
  const int even_share = kRegistersPerBlock / pipeline.threads() / 8 * 8;
  const int needed = pipeline.matrices * shape.columns / 2 + kSpareRegisters +
                     (shape.loads_ahead() ? kRegistersAhead : 0);
  if (needed > even_share) {
    pipeline.consumer_registers = needed;
    pipeline.producer_registers = even_share - pipeline.consumers * (needed - even_share);
    const bool rounds = dtype == DType::f32 && shape.weight_pass;
    const int held = shape.loads_registers() || (shape.patches && !shape.transposed) || rounds
                         ? kernels::kHeldElements
                         : 0;
    if (pipeline.producer_registers < kMinRegisters + held) return false;
  }
  pipeline.stages = 0;
  const int room = hardware.shared_bytes - shape.shared_bytes();
  const bool chunks = std::min(shape.left_vector, shape.right_vector) == 8;
  const int wanted = (room - (chunks ? 0 : kCacheRoom)) / shape.stage_bytes();
  pipeline.stages = std::clamp(wanted, kMinStages, kernels::kMaxStages);
  return pipeline.stages * shape.stage_bytes() <= room;
}

/// The size of the whole product. Its terms are counted in units.
struct Extents {
  int rows;
  int columns;
  int term_units;
};

Extents extents_of(const PointwiseConfig& shape, const kernels::PointwiseArguments& arguments) {
  const kernels::MatrixView& left = arguments.left;
  const kernels::MatrixView& right = arguments.right;
  if (shape.weight_pass) return {left.lines, right.lines, right.length};
  if (shape.transposed) return {left.length / 2, arguments.result.lines, 2 * left.lines};
  return {arguments.result.lines, right.length, right.lines};
}

/// Cuts the product into jobs. Returns false if they are too many.
bool divide_work(Schedule& schedule, const Hardware& hardware) {
  const PointwiseConfig& shape = schedule.shape;
  kernels::PointwiseArguments& arguments = schedule.arguments;
  const Extents whole = extents_of(shape, arguments);
  const int64_t rows = shape.pipeline.rows();
  const int64_t row_tiles = ceil_div(whole.rows, rows);
  const int64_t column_tiles = ceil_div(whole.columns, shape.columns);
  const int64_t tiles = row_tiles * column_tiles;

  const int64_t all_k_tiles = ceil_div(whole.term_units, kStrip);
  int64_t k_tiles = all_k_tiles;
  if (shape.weight_pass) {
    k_tiles = ceil_div(k_tiles, std::max<int64_t>(hardware.multiprocessors / tiles, 1));
    k_tiles = std::min(k_tiles, kMaxTensorCoreTerms / kStrip);
  }
  schedule.splits = ceil_div(all_k_tiles, k_tiles);
  if (tiles * schedule.splits > kMaxCount) return false;
  arguments.row_tiles = row_tiles;
  arguments.column_tiles = column_tiles;
  arguments.jobs = static_cast<int>(tiles * schedule.splits);
  arguments.k_tiles = static_cast<int>(k_tiles);
  return true;
}

int64_t packed_tiles(const kernels::PointwiseArguments& arguments) {
  return int64_t{arguments.column_tiles.value} * arguments.k_tiles;
}

pointwise::Counts counts_of(const Schedule& schedule, const Problem& problem,
                            const Hardware& hardware) {
  const auto& [shape, arguments, splits, seconds] = schedule;
  const double sums = 1.0 * shape.pipeline.rows() * shape.columns;
  pointwise::Counts counts{
      .jobs = static_cast<double>(ceil_div(arguments.jobs, hardware.multiprocessors)),
      .k_tiles = static_cast<double>(arguments.k_tiles),
      .multiply_adds = sums * kStrip,
      .stages = shape.pipeline.stages,
      .stored_sums = sums * std::max(2 * shape.row_stride, 1) * (shape.transposed ? 2 : 1),
      .memory_bytes = bytes_moved(problem)};
  for (const auto& [bytes, vector] : {std::pair(shape.left().bytes(), shape.left_vector),
                                      std::pair(shape.right().bytes(), shape.right_vector)}) {
    counts.copied_bytes += bytes;
    counts.narrow_bytes += bytes * std::log2(8.0 / vector);
    if (vector == 1) counts.register_bytes += bytes;
  }
  if (shape.weight_pass) {
    counts.partial_bytes = split_k_bytes(problem, splits);
    if (!is_dense(problem, Operand::w, Channels::first))
      counts.scattered_weights = static_cast<double>(view(problem, Operand::w).elements());
  } else {
    counts.narrow_sums =
        counts.stored_sums * std::log2(8.0 / units_of(problem) / shape.result_vector);
  }
  if (shape.packs_weights())
    counts.packed_bytes = static_cast<double>(packed_tiles(arguments) * shape.right().bytes());
  return counts;
}

/// Puts the launch that packs the weights ahead of a transposed product.
void add_packing(Program& program, const Schedule& schedule, const Problem& merged) {
  const auto& [shape, arguments, splits, seconds] = schedule;
  const int64_t tiles = packed_tiles(arguments);
  const kernels::PointwisePacking packing{
      .channels = arguments.result.lines,
      .terms = arguments.left.lines,
      .channel_stride = shape.reversed ? merged.w.channel : merged.w.outer,
      .term_stride = shape.reversed ? merged.w.outer : merged.w.channel,
      .blocks_per_tile = shape.columns / kernels::kPackedLines,
      .k_tiles = arguments.k_tiles,
      .even_first = shape.has_even_terms_first()};
  program.launches.insert(
      program.launches.begin(),
      {.source = instantiate({kTransposedFile, "pack_pointwise", "PointwisePacking", merged.dtype}),
       .blocks = tiles * packing.blocks_per_tile.value,
       .threads = kernels::kPackingThreads,
       .arguments = as_bytes(packing)});
  program.workspace_size = tiles * shape.right().bytes();
}

Program program_of(const Schedule& schedule, const Problem& problem, const Problem& merged,
                   const Hardware& hardware) {
  const auto& [shape, arguments, splits, seconds] = schedule;
  const std::string config = literal(shape);
  const int threads = shape.pipeline.threads();
  const std::string_view file =
      shape.transposed ? kTransposedFile : "families/pointwise/kernel.cuh";
  const std::string_view function = shape.transposed ? "pointwise_transposed" : "pointwise";
  Program program{.options = concat("tile=", shape.pipeline.rows(), 'x', shape.columns),
                  .cost = seconds,
                  .estimate = estimate_of<pointwise::Costs>(counts_of(schedule, problem, hardware)),
                  .launches = {{.source = instantiate({file, function, "PointwiseArguments",
                                                       problem.dtype, config, threads}),
                                .blocks = std::min(arguments.jobs, hardware.multiprocessors),
                                .threads = threads,
                                .shared_bytes = shape.shared_bytes(),
                                .arguments = as_bytes(arguments)}},
                  .tf32 = problem.dtype == DType::f32,
                  .sweeps = !shape.weight_pass};
  if (shape.weight_pass) add_split_k_reduction(program, problem, splits);
  // With one tap the partial sums lie in both orders, and this reduction takes four at a time.
  if (shape.weight_pass && taps(problem) == 1 && has_runs(problem))
    program.launches.back() = reduction_in_runs(problem, splits);
  if (shape.packs_weights()) add_packing(program, schedule, merged);
  return program;
}

}  // namespace

ProgramOffer offer_pointwise(const Problem& problem, const Hardware& hardware,
                             const Recipe& wanted) {
  if (hardware.capability != 90) return ProgramOffer::decline("it needs sm_90a");
  const bool is_strided = only_skips(problem);
  const bool has_patches = reads_patches(problem);
  const Problem plain = is_strided || has_patches ? as_pointwise(problem) : problem;
  if (std::string reason = refusal(plain); !reason.empty()) return ProgramOffer::decline(reason);
  const bool weight_pass = problem.pass == Pass::weight;
  const bool transposed = problem.dtype == DType::f32 && (!weight_pass || has_patches);
  const Problem merged = with_merged_axes(plain);
  auto source = access_of(merged, source_of(problem));
  // Packed weights are read in whole chunks, however w lies.
  const auto other = transposed && !weight_pass
                         ? Access{.vector = 8}
                         : access_of(merged, weight_pass ? Operand::y : Operand::w);
  const auto result = weight_pass ? partial_sums(merged) : access_of(merged, written(problem));
  if (spatial_rank(merged) > 1 || !source || !other || !result) {
    return ProgramOffer::decline("it needs planes and filters that are contiguous");
  }
  if (has_patches) source->vector = patch_vector(problem);
  const Access& left = transposed ? *source : *other;
  const Access& right = transposed ? *other : *source;

  // Through registers, two operands would take several times as long as their product.
  if (weight_pass && std::min(left.vector, right.vector) == 1)
    return ProgramOffer::decline("its weight pass needs planes that are aligned in pairs");

  Schedule common{
      .shape = {.weight_pass = weight_pass,
                .reversed = problem.pass == Pass::data,
                .transposed = transposed,
                .left_vector = left.vector,
                .right_vector = right.vector,
                .result_vector =
                    is_strided ? row_vector(problem) / 2 : result->vector / units_of(problem),
                .accumulate = problem.accumulate && !weight_pass,
                .row_stride = is_strided ? static_cast<int>(problem.axes[kHeight].stride) : 0,
                .patches = has_patches},
      .arguments = {.left = left.matrix,
                    .right = right.matrix,
                    .result = result->matrix,
                    .epilogue = device_problem(problem).epilogue}};
  if (is_strided || has_patches) describe_windows(problem, common.arguments);

  std::vector<Schedule> schedules;
  for (const int extra : {0, 1}) {
    // More rows come from a third consumer if it is transposed, and else from a second matrix.
    const int consumers = transposed ? 2 + extra : 2;
    const int matrices = transposed ? 1 : 1 + extra;
    for (const int columns : {64, 128, 192, 256}) {
      Schedule schedule = common;
      schedule.shape.pipeline = {.wgmma = true, .consumers = consumers, .matrices = matrices};
      schedule.shape.columns = columns;
      if (share_resources(schedule.shape, problem.dtype, hardware) &&
          divide_work(schedule, hardware)) {
        schedule.seconds = seconds(counts_of(schedule, problem, hardware), hardware);
        schedules.push_back(schedule);
      }
    }
  }
  return shortlist(std::move(schedules), wanted, [&](const Schedule& schedule) {
    return program_of(schedule, problem, merged, hardware);
  });
}

}  // namespace faltung::gpu
