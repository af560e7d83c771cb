#include "backends/gpu/families/depthwise_stencil/tilings.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/gpu/families/depthwise_limits.hpp"
#include "backends/gpu/model/workload.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu::stencil {
namespace {

using kernels::Stencil;
using kernels::StencilAxis;

/// Limits on what is unrolled, for the sake of the instruction cache and the compile time.
constexpr int kMaxOutputs = 64;
constexpr int kMaxBlockTaps = 64;
constexpr int kMaxProducts = 2800;
constexpr int kMaxWalkProducts = 2600;  ///< In one turn of the ring.
constexpr int kMaxLines = 48;
/// The backward pass's turns of the innermost loop in `sweep`, counting those that meet no tap.
/// From about 4000 on, NVRTC leaves the loops rolled and the tiles in local memory.
constexpr int kMaxBackwardTurns = 2400;
/// Each product with a folded border is a branch. With more, a padded copy is quicker.
constexpr int64_t kMaxFoldedTaps = 25;
/// Longer filters are bound by multiply-adds, and one kernel for both gradients saves none.
constexpr int64_t kMaxBackwardTaps = 27;

/// Instructions for locating a tile, starting a block of taps, and starting a row of a window.
constexpr int kTileInstructions = 45;
constexpr int kBlockInstructions = 14;
constexpr int kRowInstructions = 4;
/// Registers that hold addresses and counters.
constexpr int kSpareRegisters = 38;

std::vector<int> output_choices(const StencilAxis& axis, int index, int rank, int64_t extent) {
  std::vector<int> choices{1, 2, 3, 4};
  if (index != kDepth) choices.insert(choices.end(), {5, 6, 7, 8});
  if (index == kWidth) choices.insert(choices.end(), {12, 14, 16});
  if (rank == 1) choices.insert(choices.end(), {20, 24, 32});
  if (std::count(choices.begin(), choices.end(), axis.up) == 0) choices.push_back(axis.up);
  const int64_t most = round_up(ceil_div(extent, axis.step), axis.up);
  std::erase_if(choices, [&](int outputs) { return outputs % axis.up != 0 || outputs > most; });
  return choices;
}

std::vector<int> tap_choices(const StencilAxis& axis, int index) {
  std::vector<int> choices;
  if (axis.kernel <= kMaxBlockTaps) choices.push_back(axis.kernel);
  const auto lengths = index == kWidth ? std::vector{1, 8, 16, 32} : std::vector{1, 2, 3, 4, 8};
  for (const int length : lengths) {
    const int taps = length * axis.up;
    const bool too_sparse_to_unroll = axis.inputs(std::min(axis.kernel, 8)) > kMaxLines;
    if (index == kWidth && length == 1 && !too_sparse_to_unroll) continue;
    if (taps < axis.kernel) choices.push_back(taps);
  }
  return choices;
}

std::vector<StencilAxis> axis_choices(StencilAxis axis, int index, int rank, int64_t extent) {
  // Outputs a dilation apart share their inputs. Along a row, adjacent ones allow wider accesses.
  std::vector<int> steps{axis.down == 1 && axis.up == 1 ? axis.dilation : 1};
  if (index == kWidth && steps.front() != 1) steps.push_back(1);
  std::vector<StencilAxis> choices;
  for (const int step : steps) {
    axis.step = step;
    for (const int outputs : output_choices(axis, index, rank, extent)) {
      axis.outputs = outputs;
      for (const int taps : tap_choices(axis, index)) {
        axis.taps = taps;
        if (axis.inputs(taps) <= (index == kWidth ? kMaxUnrolledColumns : kMaxLines))
          choices.push_back(axis);
      }
    }
  }
  return choices;
}

/// Sets `before` and `after`. Returns false if such tiles cannot fold the border.
bool place_border(StencilAxis& axis, const Axis& whole, int64_t source, int64_t target) {
  if (whole.padding_mode == PaddingMode::zeros) return true;
  if (axis.tap_blocks() > 1 || axis.step > 1) {
    axis.before = axis.inputs(axis.taps);
    return !axis.folds;
  }
  const int last_origin = axis.origin(axis.position(tiles_along(axis, target) - 1));
  axis.before = std::max(-axis.origin(0), 0);
  axis.after = std::max(last_origin + axis.inputs(axis.kernel) - static_cast<int>(source), 0);
  return !axis.folds || (target % axis.outputs == 0 && axis.outputs > border_width(whole));
}

/// The elements of a block's window that some tap reads, at most.
int inputs_read(const StencilAxis& axis) {
  const int spacing =
      axis.outputs == 1 ? axis.dilation : std::gcd(axis.down * axis.step, axis.dilation);
  const int dense = (axis.inputs(axis.taps) - 1) * axis.step / (axis.up == 1 ? spacing : 1) + 1;
  return std::min(dense, (axis.outputs * axis.taps + axis.up - 1) / axis.up);
}

/// The blocks of taps that a tile runs on average, given that it skips those in the padding.
double blocks_run(const StencilAxis& axis, int64_t source_extent) {
  const double all = static_cast<double>(axis.kernel) / axis.taps;
  if (axis.tap_blocks() == 1 || axis.before > 0) return all;
  const int reach = (axis.inputs(axis.taps) - 1) * axis.step;
  const double meeting = static_cast<double>(source_extent + reach) / axis.advance();
  return std::min(all * (1 - 0.25 * std::min(1.0, all / meeting)), meeting);
}

/// Whether the covering taps meet each element of the source once. See config.hpp.
bool covers_source(const Problem& problem, const Stencil& stencil) {
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    const int64_t first = stencil.axes[a].first_covering_tap();
    if (first < 0 || (axis.stride > 1 && axis.dilation > 1) ||
        axis.out * axis.stride + first * axis.dilation - axis.pad < axis.in) {
      return false;
    }
  }
  return stencil.multiplier == 1;
}

/// Whether there is a tap at which each element of y meets one of x.
bool covers_y(const Axis& axis) {
  const int64_t tap = ceil_div(axis.pad, axis.dilation);
  return tap < axis.kernel &&
         (axis.out - 1) * axis.stride + tap * axis.dilation - axis.pad < axis.in;
}

int64_t turns_of(const Problem& problem, const Stencil& s) {
  int64_t turns = s.channels;
  for (int a = 0; a < 3; ++a) {
    const StencilAxis& axis = s.axes[a];
    const int64_t folded = axis.folds ? 2 * border_width(problem.axes.at(a)) : 0;
    turns *= (axis.outputs + folded) * (a == kWidth ? axis.taps : axis.inputs(axis.taps));
  }
  return turns;
}

bool suits_backward(const Problem& problem, const StencilAxis& axis, const Axis& whole) {
  // An output past the end of x would go round a circular border, and add y to db once more.
  const bool overhangs = int64_t{tiles_along(axis, whole.in)} * axis.outputs > whole.in;
  return axis.tap_blocks() == 1 &&
         !(problem.db && whole.padding_mode == PaddingMode::circular && overhangs);
}

std::string refusal_of_backward(const Problem& problem) {
  if (!is_two_passes(problem))
    return "its backward pass takes no activation, and writes both dx and dw";
  if (problem.out_channels > 1 || taps(problem) > kMaxBackwardTaps)
    return "its backward pass takes one filter of up to 27 taps for each channel";
  if (problem.dx != problem.x) return "dx is not laid out as x";
  if (has_prologue(problem) && problem.y.channel != 1)
    return "it takes a prologue only channels-last";
  if (problem.db && !std::ranges::all_of(problem.axes, covers_y))
    return "its backward pass sums a bias gradient only if some tap meets no padding";
  return {};
}

}  // namespace

std::string refusal(const Problem& problem) {
  if (std::string reason = depthwise_refusal(problem); !reason.empty()) return reason;
  if (problem.pass == Pass::backward) {
    const std::string reason = refusal_of_backward(problem);
    return reason.empty() ? refusal(as_swept(problem)) : reason;
  }
  int64_t folded_taps = 1;
  for (const Axis& axis : problem.axes) {
    if (!folds(problem, axis)) continue;
    folded_taps *= std::min(2 * border_width(axis) + 1, kMaxFoldedTaps + 1);
    if (folded_taps > kMaxFoldedTaps) return "its data pass folds borders up to those of 5x5";
    if (axis.padding_mode == PaddingMode::circular || !has_narrow_border(axis)) {
      return "its data pass takes circular padding over a whole number of strides, and other "
             "modes over less than half a window";
    }
  }
  if (const Stencil s = untiled(problem);
      s.sums_source && !s.backward && !covers_source(problem, s)) {
    return "it sums a bias gradient over x only if some of its taps meet each element once";
  }
  return {};
}

Stencil untiled(const Problem& problem) {
  Stencil stencil{
      .reversed = problem.pass == Pass::data,
      .multiplier = static_cast<int>(problem.out_channels),
      .sums_source = problem.db || (problem.pass == Pass::weight && problem.bias == Bias::x),
      .backward = problem.dw.has_value()};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    const auto stride = static_cast<int>(axis.stride);
    stencil.axes[a] = {
        .kernel = static_cast<int>(axis.kernel),
        .down = stencil.reversed ? 1 : stride,
        .up = stencil.reversed ? stride : 1,
        .dilation = static_cast<int>(axis.dilation),
        .pad = static_cast<int>(stencil.reversed ? span(axis) - 1 - axis.pad : axis.pad),
        .folds = folds(problem, axis)};
  }
  return stencil;
}

void for_each_tiling(const Problem& problem, const Stencil& base, const Recipe& wanted,
                     const std::function<void(const Stencil&)>& visit) {
  const View source = view(problem, source_of(problem));
  const View target = view(problem, target_of(problem));
  const auto choices = [&](int a) {
    std::vector<StencilAxis> axes;
    for (StencilAxis axis :
         axis_choices(base.axes[a], a, spatial_rank(problem), target.sizes.at(2 + a))) {
      // The first block of taps sums the bias gradient.
      const bool covers = !base.sums_source || axis.first_covering_tap() + axis.down <= axis.taps;
      const bool suits = !base.backward || suits_backward(problem, axis, problem.axes.at(a));
      if (covers && suits && wanted.allows("tile", axis.outputs, kWidth - a) &&
          wanted.allows("taps", axis.taps, kWidth - a) &&
          place_border(axis, problem.axes.at(a), source.sizes.at(2 + a), target.sizes.at(2 + a))) {
        axes.push_back(axis);
      }
    }
    return axes;
  };
  const std::vector<StencilAxis> heights = choices(kHeight);
  const std::vector<StencilAxis> widths = choices(kWidth);
  Stencil stencil = base;
  for (const StencilAxis& depth : choices(kDepth)) {
    for (const StencilAxis& height : heights) {
      if (depth.inputs(depth.taps) * height.inputs(height.taps) > kMaxLines) continue;
      for (const StencilAxis& width : widths) {
        stencil.axes[kDepth] = depth;
        stencil.axes[kHeight] = height;
        stencil.axes[kWidth] = width;
        const int outputs = stencil.outputs() * stencil.channels;
        const int products = (base.backward ? 2 : 1) * outputs * stencil.block_taps() /
                             (depth.up * height.up * width.up);
        if (outputs <= kMaxOutputs && stencil.block_taps() <= kMaxBlockTaps &&
            products <= kMaxProducts &&
            (!base.backward || turns_of(problem, stencil) <= kMaxBackwardTurns)) {
          visit(stencil);
        }
      }
    }
  }
}

int tiles_along(const StencilAxis& axis, int64_t extent) {
  const int64_t group = int64_t{axis.step} * axis.outputs;
  return static_cast<int>(extent / group * axis.step +
                          std::min<int64_t>(extent % group, axis.step));
}

Tiling::Tiling(const Problem& problem, const Stencil& s, int instructions_per_access) : stencil(s) {
  const bool weight_pass = problem.pass == Pass::weight;
  const View source = view(problem, source_of(problem));
  const View target = view(problem, target_of(problem));
  double blocks = s.gathered();
  double products = (s.backward ? 2 : 1) * s.outputs() * s.channels * s.block_taps();
  for (int a = 0; a < 3; ++a) {
    tiles.at(a) = tiles_along(s.axes[a], target.sizes.at(2 + a));
    if (!weight_pass) blocks *= blocks_run(s.axes[a], source.sizes.at(2 + a));
    products /= s.axes[a].up;
    // At each end, a folded border adds a triangle of taps.
    const int64_t folded = s.axes[a].folds ? border_width(problem.axes.at(a)) : 0;
    products *= 1 + 1.0 * folded * (folded + 1) / (s.axes[a].outputs * s.axes[a].kernel);
  }
  if (weight_pass) shared_tap_blocks = s.tap_blocks();

  const StencilAxis& width = s.axes[kWidth];
  const int rows = inputs_read(s.axes[kDepth]) * inputs_read(s.axes[kHeight]);
  const int columns = inputs_read(width);
  const int outputs = s.outputs() * s.channels;
  const int lone = width.folds ? 0 : width.before + width.after;
  source_loads = blocks * rows * std::min(s.runs(width.taps) + lone, columns);
  target_accesses = (problem.primal || s.backward ? 2.0 : 1.0) * s.outputs() / s.target_run;
  weight_loads = weight_pass ? 0 : blocks * s.block_pitch() * sum_size(problem.dtype) / 16;

  const int size = size_of(problem.dtype);
  const double zeroing = std::max(1, s.channels * s.source_run * size / 8);
  const double converting =
      size == 2 ? blocks * rows * columns * s.channels + (weight_pass ? 1 : 0.5) * outputs : 0;
  const int words = sum_size(problem.dtype) / 4;
  multiply_adds = blocks * words * products;
  instructions = kTileInstructions + converting + weight_loads + multiply_adds +
                 blocks * (kBlockInstructions + kRowInstructions * rows) +
                 (instructions_per_access + zeroing) * (source_loads + target_accesses) +
                 (weight_pass && problem.bias == Bias::none ? 0 : outputs);
  if (s.backward && size == 2) instructions += outputs;
  if (has_moments(problem)) instructions += 5 * words * outputs + 2 * target_accesses;
  instructions +=
      words * prologue_instructions(problem) *
      (problem.primal ? (s.backward ? 1.5 : 1) * outputs : blocks * rows * columns * s.channels);
  const int pairs =
      int{has_moments(problem)} + int{has_affine(problem)} + int{has_daffine(problem)};
  // Beside x and the weight's sums, the backward pass holds much of a window's loads at once.
  const int backward =
      s.backward ? outputs + s.sums() + rows * columns * s.channels * size / (8 * words) : 0;
  const int fused = 2 * pairs * s.channels + std::min(lone, columns) +
                    (problem.primal ? outputs / 2 : 0) + backward;
  resident_threads = gpu::resident_threads(
      kSpareRegisters + words * (outputs + s.sums() + fused + std::min(columns, 24) * s.channels));
}

double Tiling::fixed_instructions(const Problem& problem, int channels, int threads) const {
  constexpr double kStart = 90;
  constexpr double kPerStagedWeight = 25;
  const double exchanging =
      sums_gradients(problem)
          ? 4.0 * stencil.sums() + 60.0 * std::max(1, stencil.sums() * channels / threads)
          : 0;
  if (problem.pass == Pass::weight) return kStart + exchanging;
  const double weights = 1.0 * channels * stencil.channels * stencil.gathered() * stencil.taps();
  const double merging =
      has_moments(problem) || has_daffine(problem) ? 100 + 40 * stencil.channels : 0;
  return kStart + kPerStagedWeight * std::ceil(weights / threads) + merging + exchanging;
}

bool can_walk(const Problem& problem, const Stencil& s) {
  const StencilAxis& depth = s.axes[kDepth];
  // The compiler pairs lone 16-bit elements in registers, and so would wait for each load at once.
  const bool has_words = s.channels * size_of(problem.dtype) >= 4;
  return has_words && depth.kernel > 1 && depth.outputs == 1 &&
         depth.down * depth.up * depth.dilation == 1 && s.tap_blocks() == 1 && s.gathered() == 1 &&
         !s.sums_source && !s.backward && !has_prologue(problem) && !has_padding_modes(problem) &&
         depth.kernel * s.outputs() * s.channels * s.taps() <= kMaxWalkProducts;
}

Tiling walking(const Problem& problem, Tiling tiling, int length) {
  const Stencil& s = tiling.stencil;
  const bool weight_pass = problem.pass == Pass::weight;
  const int depth = s.axes[kDepth].kernel;
  const int64_t slices = view(problem, target_of(problem)).sizes[2];
  const int rows = inputs_read(s.axes[kHeight]);
  const int window = rows * inputs_read(s.axes[kWidth]);
  const int outputs = s.outputs() * s.channels;
  const int size = size_of(problem.dtype);
  const int words = sum_size(problem.dtype) / 4;
  const int pack_words = std::max(1, s.channels * size / 4);
  // A walk starts up on a window's depth less one. What is padding among those is skipped.
  const double steps =
      length + (depth - 1) * (1 - static_cast<double>(length) / static_cast<double>(slices));
  const double products = 1.0 * outputs * s.taps() / (s.axes[kHeight].up * s.axes[kWidth].up);

  tiling.walk = length;
  tiling.tiles[kDepth] = static_cast<int>(ceil_div(slices, length));
  tiling.source_loads = steps * window;
  tiling.target_accesses *= length;
  tiling.weight_loads *= steps;
  const double converting = size == 2 ? (window + s.outputs()) * s.channels : 0;
  const double moments = has_moments(problem) ? 5 * words * outputs : 0;
  tiling.multiply_adds = steps * words * products;
  tiling.instructions = 3 * kTileInstructions + tiling.weight_loads + tiling.multiply_adds +
                        steps * (converting + moments + outputs + kBlockInstructions +
                                 2 * kRowInstructions * (rows + s.axes[kHeight].outputs) +
                                 (1 + pack_words) * (window + s.outputs()));
  const int fetched = weight_pass ? s.outputs() * pack_words : 0;
  tiling.resident_threads = gpu::resident_threads(
      kSpareRegisters + 2 * window * pack_words + fetched +
      words * (depth * outputs + s.sums() + (has_moments(problem) ? 2 * s.channels : 0)));
  return tiling;
}

std::vector<Tiling> most_promising(std::vector<Tiling> tilings, std::size_t count) {
  std::erase_if(tilings, [](const Tiling& tiling) { return tiling.resident_threads == 0; });
  const auto price = [](const Tiling& tiling) {
    const double work = static_cast<double>(tiling.tile_count()) * tiling.shared_tap_blocks *
                        tiling.instructions / tiling.stencil.channels;
    return work * (1 + 160.0 / tiling.resident_threads);
  };
  std::stable_sort(tilings.begin(), tilings.end(),
                   [&](const Tiling& a, const Tiling& b) { return price(a) < price(b); });
  if (tilings.size() > count)
    tilings.erase(tilings.begin() + static_cast<int>(count), tilings.end());
  return tilings;
}

}  // namespace faltung::gpu::stencil
