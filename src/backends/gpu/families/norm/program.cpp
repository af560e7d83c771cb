// Tiling a norm, and listing its launches.
#include "backends/gpu/families/norm/program.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/norm/config.hpp"
#include "backends/norm.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(NormWalk, run, planes, ragged, cut)
FALTUNG_LITERAL(NormMath, activation, x, residual, y, more_dy, dresidual, dx)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using enum NormOperand;

constexpr int64_t kThreads = 256;
/// In each multiprocessor, of the kernels that need the most registers.
constexpr int kResidentThreads = 512;
/// The steps for which a thread is worth starting.
constexpr int64_t kTurn = 8;
/// Rather than pay for three launches, a block reads its part twice, the second time from the L2
/// cache. That holds for a short walk of each thread, and for a long one if the GPU is kept busy.
constexpr int64_t kShortWalk = 16;
constexpr int64_t kLongWalk = 32;
/// In packs. A narrow block leaves fewer partials, but cutting a short row wastes memory's lines.
constexpr int64_t kWidePixelLanes = 16;
constexpr int64_t kWidestWholeRow = 32;
/// A walk by samples leaves a partial for each position, so it needs a large batch.
constexpr int64_t kSmallPlane = 512;
constexpr int64_t kFewestSamples = 32;
/// Steps are counted in 32 bits, and a grid's stride is added to them.
constexpr int64_t kMaxSteps = 1 << 30;

int64_t floor_power(int64_t count) {
  return static_cast<int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(std::max<int64_t>(count, 1))));
}

/// The matrices and the blocks of tile.cuh.
struct Tiling {
  kernels::NormWalk walk{};
  int64_t columns = 1;
  int64_t steps = 1;
  int64_t plane_steps = 1;
  int64_t columns_in_plane = 1;
  int64_t column_lanes = 1;
  int64_t step_lanes = 1;

  [[nodiscard]] int64_t width() const { return column_lanes * (walk.planes ? 1 : walk.run); }
  [[nodiscard]] int64_t column_blocks() const { return ceil_div(columns, width()); }
  [[nodiscard]] int threads() const { return static_cast<int>(column_lanes * step_lanes); }
  [[nodiscard]] int64_t steps_per_thread() const { return ceil_div(steps, step_lanes); }
};

int full_run(DType dtype) { return Layout::kFullAlignment / size_of(dtype); }

int longest_run(int64_t elements, DType dtype) {
  return dividing_power_of_two(elements, full_run(dtype));
}

Tiling tile_planes(const Norm& norm) {
  constexpr int64_t kMaxThreads = 512;
  const int run = full_run(norm.dtype);
  // A plane starts at a multiple of this many elements into a pack.
  const int64_t phase = std::gcd(norm.positions, run);
  Tiling tiling{.walk = {.run = run,
                         .planes = true,
                         .ragged = phase < run,
                         .cut = norm.elements_of(x) % run != 0},
                .columns = norm.channels,
                .plane_steps = ceil_div(norm.positions + run - phase, run)};
  tiling.steps = norm.batch / norm.slices() * tiling.plane_steps;
  // Eight lanes read one line of memory. More are used once each has several packs.
  const int64_t line = std::min<int64_t>(floor_power(2 * tiling.steps - 1), 8);
  tiling.step_lanes = std::clamp(floor_power(tiling.steps / kTurn), line, kMaxThreads);
  // A large block is for keeping a set in one piece. Sets that are split anyway do better without.
  if (tiling.steps_per_thread() > kLongWalk) tiling.step_lanes = kThreads;

  // A block has whole groups, unless a thread would then have a long way to go.
  const int64_t group = norm.group_size;
  const int64_t lanes_in_group = std::min(tiling.step_lanes, floor_power(kMaxThreads / group));
  const bool whole = group * line <= kMaxThreads && tiling.steps <= kLongWalk * lanes_in_group;
  if (whole) tiling.step_lanes = lanes_in_group;
  const int64_t unit = whole ? group : 1;
  tiling.column_lanes =
      unit * std::clamp<int64_t>(kThreads / (unit * tiling.step_lanes), 1, norm.channels / unit);
  return tiling;
}

Tiling tile_pixels(const Norm& norm) {
  const int64_t pixels = norm.batch / norm.slices() * norm.positions;
  // Each slice starts a pack.
  const int run = longest_run(norm.slices() > 1 ? pixels * norm.channels : 0, norm.dtype);
  const int64_t fold = run / std::gcd(norm.channels, run);
  Tiling tiling{.walk = {.run = run, .cut = pixels % fold != 0},
                .columns = fold * norm.channels,
                .steps = ceil_div(pixels, fold)};

  // A block's rows are whole sectors of two packs.
  const int64_t packs = tiling.columns / run;
  tiling.column_lanes = packs <= kWidestWholeRow
                            ? packs
                            : round_up(ceil_div(packs, ceil_div(packs, kWidePixelLanes)), 2);
  tiling.step_lanes = kThreads / tiling.column_lanes;
  return tiling;
}

/// Stores of parts of packs are slow, and this has none.
Tiling tile_samples(const Norm& norm) {
  const int64_t columns = norm.channels * norm.positions;
  return {.walk = {.run = longest_run(columns, norm.dtype)},
          .columns = columns,
          .steps = norm.batch,
          .columns_in_plane = norm.positions,
          .column_lanes = kWidePixelLanes,
          .step_lanes = kThreads / kWidePixelLanes};
}

Tiling tile(const Norm& norm) {
  if (norm.order == Channels::last || norm.positions == 1) return tile_pixels(norm);
  const Tiling planes = tile_planes(norm);
  const Tiling samples = tile_samples(norm);
  const bool by_samples = planes.walk.ragged && norm.positions <= kSmallPlane &&
                          norm.batch / norm.slices() >= kFewestSamples &&
                          samples.walk.run == planes.walk.run;
  return by_samples ? samples : planes;
}

Launch waiting_itself(Launch launch) {
  launch.waits_itself = true;
  return launch;
}

/// Of a kernel that runs merge_sets.
Launch merging(const Instantiation& kernel, const SetLayout& layout, int64_t partials_offset) {
  const int64_t lanes = std::min(floor_power(layout.partials_per_set() / 2), kThreads);
  const int64_t sets_per_block = kThreads / lanes;
  return waiting_itself({.source = instantiate(kernel),
                         .blocks = ceil_div(layout.sets, sets_per_block),
                         .threads = kThreads,
                         .shared_bytes = static_cast<int>(3 * kThreads * sum_size(kernel.dtype)),
                         .arguments = as_bytes(kernels::MergeArguments{
                             layout, partials_offset, static_cast<int>(sets_per_block)})});
}

class NormProgram {
 public:
  NormProgram(const Norm& norm, const Hardware& hardware)
      : norm_(norm),
        hardware_(hardware),
        tiling_(tile(norm)),
        splits_(splits_to_sum()),
        workspace_(norm, has_partials(norm) ? splits_ * tiling_.columns / norm.channels : 0,
                   sum_size(norm.dtype)) {
    if (std::max(tiling_.steps, norm.slices() * tiling_.columns) > kMaxSteps) {
      throw UnsupportedError("the norm has too many channels, or too many elements in one");
    }
  }

  [[nodiscard]] Program program() const {
    Program program{.options = tiling_.walk.planes            ? "planes"
                               : tiling_.columns_in_plane > 1 ? "samples"
                                                              : "pixels",
                    .launches = norm_.backward ? backward() : forward(),
                    .workspace_size = workspace_.bytes};
    if (norm_.trains() && !has_given_partials(norm_))
      program.options += is_whole() ? ",whole" : concat(",splits=", splits_);
    return program;
  }

 private:
  [[nodiscard]] std::vector<Launch> forward() const {
    if (!norm_.trains() || (norm_.has(moments) && norm_.has(y) && norm_.group_size == 1))
      return {over_tiles("norm_apply", splits_to_apply())};
    if (norm_.has(moments)) {
      std::vector launches{merge_given()};
      if (norm_.has(y))
        launches.push_back(waiting_itself(over_tiles("norm_apply", splits_to_apply())));
      return launches;
    }
    if (!norm_.has(y)) return {over_tiles("norm_moments", splits_), merge(workspace_.layout)};
    if (is_whole()) return {over_tiles("norm_forward", 1)};
    return {over_tiles("norm_moments", splits_), merge(workspace_.layout),
            waiting_itself(over_tiles("norm_apply", splits_to_apply()))};
  }

  [[nodiscard]] std::vector<Launch> backward() const {
    const bool applies = norm_.trains() && norm_.has(dx);
    const bool is_one = applies && is_whole() && !norm_.has(sums);
    std::vector launches{norm_.has(sums)
                             ? merge_given()
                             : over_tiles(is_one ? "norm_backward" : "norm_products", splits_)};
    if (applies && !is_one) {
      if (!norm_.has(sums)) launches.push_back(merge(workspace_.layout));
      launches.push_back(waiting_itself(over_tiles("norm_gradient", splits_to_apply())));
    }
    if (merges_parameters_apart(norm_)) launches.push_back(merge(workspace_.layout.by_parameter()));
    return launches;
  }

  [[nodiscard]] int64_t tiles() const { return norm_.slices() * tiling_.column_blocks(); }

  [[nodiscard]] bool is_whole() const {
    const bool is_folded = tiling_.columns > norm_.channels;
    return splits_ == 1 && (tiling_.column_blocks() == 1 ||
                            (!is_folded && tiling_.width() % norm_.group_size == 0));
  }

  [[nodiscard]] int64_t splits_to_sum() const {
    if (!has_partials(norm_)) return splits_to_apply();
    const bool is_busy = tiling_.walk.planes && 2 * tiles() >= hardware_.multiprocessors;
    if (tiling_.steps_per_thread() <= (is_busy ? kLongWalk : kShortWalk)) return 1;
    // A block of pixels leaves many partials, so there is just one wave of them.
    const int64_t waves = tiling_.walk.planes ? 8 : 1;
    const int64_t blocks =
        waves * kResidentThreads / round_up(tiling_.threads(), 32) * hardware_.multiprocessors;
    return std::clamp<int64_t>(blocks / tiles(), 1, splits_to_apply());
  }

  [[nodiscard]] int64_t splits_to_apply() const {
    return ceil_div(tiling_.steps_per_thread(), kTurn);
  }

  [[nodiscard]] kernels::NormMath math() const {
    const bool needs_z = !norm_.backward || (norm_.activation && !norm_.has(y));
    return {.activation = static_cast<kernels::ActivationKind>(norm_.activation.kind),
            .x = needs_z || norm_.trains() || norm_.has(dweight),
            .residual = needs_z && norm_.has(residual),
            .y = norm_.backward && norm_.activation && norm_.has(y),
            .more_dy = norm_.has(more_dy),
            .dresidual = norm_.has(dresidual),
            .dx = norm_.has(dx) && !norm_.trains()};
  }

  [[nodiscard]] Launch over_tiles(std::string_view function, int64_t splits) const {
    std::string config = literal(tiling_.walk);
    if (function != "norm_moments") config += ", " + literal(math());
    const kernels::NormArguments arguments{.sets = workspace_.layout,
                                           .partials_offset = workspace_.partials_offset,
                                           .slope = norm_.activation.slope,
                                           .positions = norm_.positions,
                                           .slice_elements = norm_.elements_of(x) / norm_.slices(),
                                           .elements = norm_.elements_of(x),
                                           .columns = static_cast<int>(tiling_.columns),
                                           .steps = static_cast<int>(tiling_.steps),
                                           .columns_in_plane = tiling_.columns_in_plane,
                                           .channels = norm_.channels,
                                           .plane_steps = tiling_.plane_steps,
                                           .column_blocks = tiling_.column_blocks(),
                                           .splits = splits,
                                           .column_lanes = tiling_.column_lanes,
                                           .step_lanes = tiling_.step_lanes};
    // Threads need more registers for a whole pack of columns, for masks, or for both backward
    // phases.
    const bool is_lean = tiling_.walk.planes && !tiling_.walk.ragged && function != "norm_backward";
    const int resident_threads = (is_lean ? 2 : 1) * kResidentThreads;
    const int64_t numbers = tiling_.width() * std::max<int64_t>(3 * tiling_.step_lanes, 6);
    return {.source = instantiate({"families/norm/kernel.cuh", function, "NormArguments",
                                   norm_.dtype, config, resident_threads, "NormPointers"}),
            .blocks = tiles() * splits,
            .threads = tiling_.threads(),
            .shared_bytes = static_cast<int>(numbers * sum_size(norm_.dtype)),
            .arguments = as_bytes(arguments)};
  }

  [[nodiscard]] Launch merge(const SetLayout& layout) const {
    return merging({"families/norm/merge.cuh", "norm_merge", "MergeArguments", norm_.dtype,
                    kernels::literal(norm_.backward), 1024, "NormPointers"},
                   layout, workspace_.partials_offset);
  }

  /// As a program's first launch, which follows whatever came before.
  [[nodiscard]] Launch merge_given() const {
    Launch first = merge(workspace_.layout);
    first.waits_itself = false;
    return first;
  }

  const Norm& norm_;
  const Hardware& hardware_;
  Tiling tiling_;
  int64_t splits_;  // Of the phase that sums.
  NormWorkspace workspace_;
};

}  // namespace

Program norm_program(const Norm& norm, const Hardware& hardware) {
  return NormProgram(norm, hardware).program();
}

void add_layer_merge(Program& program, const Problem& problem, const Hardware& hardware) {
  const View result = view(problem, written(problem));
  const int64_t channels = result.sizes[1];
  const int64_t slices = slices_of_sums(problem);
  const SetLayout layout{.channels = channels,
                         .group_size = 1,
                         .sets = slices * channels,
                         .set_size = result.elements() / (slices * channels),
                         .parts = program.parts / slices};
  program.launches.push_back(
      merging({"families/norm/layer_sums.cuh", "layer_merge", "MergeArguments", problem.dtype,
               kernels::literal(has_daffine(problem))},
              layout, 0));
  const int64_t bytes =
      program.parts * channels * (has_daffine(problem) ? 2 : 3) * sum_size(problem.dtype);
  program.partials_offset = round_up(static_cast<int64_t>(program.workspace_size), 256);
  program.workspace_size = program.partials_offset + bytes;
  program.cost += kLaunchSeconds + 2 * static_cast<double>(bytes) / hardware.bandwidth;
}

}  // namespace faltung::gpu
