// Checking a Problem, and bringing it to the one spelling under which it is cached.
#include "faltung/problem.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "problem/activation.hpp"
#include "problem/backward.hpp"
#include "problem/limits.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

void check_extents(const Problem& problem) {
  if (problem.dtype > DType::f16) {
    reject("dtype", "f32, f64, bf16 or f16", to_string(problem.dtype));
  }
  in_range("batch", problem.batch, 0);
  in_range("groups", problem.groups, 1);
  in_range("in_channels", problem.in_channels, 0);
  in_range("out_channels", problem.out_channels, 0);
  if (!(Checked(problem.groups) * std::max(problem.in_channels, problem.out_channels)).value()) {
    reject("groups", "at most 2^60 channels in all", concat(problem.groups, " groups"));
  }
  for (const Axis& axis : problem.axes) {
    in_range("in", axis.in, 0);
    in_range("out", axis.out, 0);
    in_range("kernel", axis.kernel, 1);
    in_range("stride", axis.stride, 1);
    in_range("dilation", axis.dilation, 1);
    in_range("pad", axis.pad, 0);
    const Checked reach =
        Checked(axis.out - 1) * axis.stride + Checked(axis.kernel - 1) * axis.dilation;
    if (!reach.value()) {
      reject("stride and dilation", "windows that end before position 2^60",
             concat(axis.stride, " and ", axis.dilation));
    }
  }
}

void check_bias(const Problem& problem) {
  if (problem.pass == Pass::weight || problem.bias == Bias::none) return;
  if (biased(problem) != written(problem)) {
    reject("bias", concat("none or ", to_string(written(problem)), ", which this pass writes"),
           to_string(biased(problem)));
  }
}

void check_epilogue(const Problem& problem) {
  if (!has_epilogue(problem)) return;
  const char* const name = problem.residual ? "residual" : "activation";
  if (problem.pass == Pass::weight) reject(name, "none in the weight pass", "one");
  if (problem.accumulate) reject(name, "none when accumulating", "one");
}

void normalise_per(std::string_view name, Per& per, int64_t batch) {
  if (per > Per::sample) reject(name, "none, or for each channel or sample", static_cast<int>(per));
  if (per == Per::sample && batch == 1) per = Per::channel;
}

void check_moments(const Problem& problem) {
  if (!has_moments(problem)) return;
  if (problem.pass > Pass::data) reject("moments", "none but in a forward or data pass", "some");
  if (problem.accumulate) reject("moments", "none when accumulating", "some");
  if (!has_elements(problem, written(problem)))
    reject("moments", "none of an empty result", "some");
}

void check_prologue(const Problem& problem) {
  if (problem.primal.has_value() != (has_prologue(problem) && problem.pass == Pass::data)) {
    reject("primal", "one in a data pass with a prologue, and in no other",
           problem.primal ? "one" : "none");
  }
  if (!has_prologue(problem)) return;
  const char* const name = problem.prologue ? "prologue" : "affine";
  if (problem.pass == Pass::backward && !is_two_passes(problem)) {
    reject(name, "none in a backward pass with an activation, or without dx or dw", "one");
  }
  if (has_sequences(problem)) reject(name, "none with segments or a history", "one");
  if (problem.bias == Bias::x) reject(name, "none with a bias along x", "one");
  if (problem.primal && (problem.accumulate || has_epilogue(problem) || has_moments(problem))) {
    reject(name, "none in a data pass that accumulates, or has an epilogue or moments", "one");
  }
  if (has_affine(problem) && (problem.primal || problem.dx) && !has_elements(problem, Operand::x)) {
    reject("affine", "none in the data pass of an empty x", "one");
  }
}

void check_gradients(const Problem& problem) {
  const bool is_backward = problem.pass == Pass::backward;
  if (is_backward != (problem.dx || problem.dw || problem.db)) {
    reject("dx, dw and db", "some in the backward pass, and in no other",
           is_backward ? "none" : "some");
  }
  if (problem.dhistory && !(problem.dx && problem.history)) {
    reject("dhistory", "one only beside dx and a history", "one without");
  }
  if (is_backward && problem.accumulate) reject("accumulate", "false in the backward pass", "true");
  if (is_backward && problem.residual) reject("residual", "none in the backward pass", "one");
}

/// A window of one position meets nothing before its segment, so such an axis needs none of it.
void normalise_sequences(Problem& problem) {
  constexpr int64_t kMaxOffset = std::numeric_limits<std::int32_t>::max();
  in_range("segments", problem.segments, 0);
  if (!has_sequences(problem)) return;
  Axis& axis = problem.axes.at(sequence_axis(problem));
  const char* const name = problem.segments > 0 ? "segments"
                           : problem.history    ? "history"
                                                : "next_history";
  if (!is_causal(axis)) reject(name, "none unless the first spatial axis is causal", "some");
  if (problem.bias == Bias::x || (problem.pass == Pass::data && has_epilogue(problem))) {
    reject(name, "none with a bias or an epilogue along x", "some");
  }
  if (problem.next_history && (problem.pass != Pass::forward || problem.accumulate)) {
    reject("next_history", "one only in a forward pass that does not accumulate", "one");
  }
  if (problem.segments > 0 && problem.batch != 1)
    reject("segments", "x at batch 1", concat("batch ", problem.batch));
  if (problem.segments > 0 && std::max(problem.segments, axis.in) >= kMaxOffset) {
    reject("segments", "fewer than 2^31 - 1, and as few positions",
           std::max(problem.segments, axis.in));
  }
  if (problem.history) axis.padding_mode = PaddingMode::zeros;
  // Reflected and circular padding would depend on what comes later.
  const bool repeats_the_first =
      problem.segments == 0 && axis.padding_mode == PaddingMode::replicate;
  if (axis.padding_mode != PaddingMode::zeros && !repeats_the_first) {
    reject("padding_mode",
           concat(problem.segments > 0 ? "zeros" : "zeros or replicate",
                  " on the causal axis, with ", name),
           "another");
  }
  if (axis.pad > 0) return;
  problem.segments = 0;
  problem.history = problem.next_history = problem.dhistory = std::nullopt;
}

void normalise_padding_mode(Axis& axis, const Problem& problem) {
  if (axis.padding_mode == PaddingMode::zeros) return;
  if (axis.padding_mode > PaddingMode::circular) {
    reject("padding_mode", "one of the four modes", static_cast<int>(axis.padding_mode));
  }
  if (axis.out == 0 || (axis.pad == 0 && trailing_pad(axis) <= 0)) {
    axis.padding_mode = PaddingMode::zeros;
  } else if (axis.in == 0) {
    reject("x", "some elements along each axis that is padded with its own values", "none");
  } else if (problem.bias == Bias::x) {
    reject("padding_mode", "zeros, with a bias along x", "another");
  }
}

int checked_alignment(std::string_view name, int alignment) {
  if (alignment < 1 || !std::has_single_bit(static_cast<unsigned>(alignment))) {
    reject(concat("alignment of ", name), "a power of two", alignment);
  }
  return std::min(alignment, Layout::kFullAlignment);
}

void normalise_layout(Problem& problem, Operand operand) {
  const View shape = view(problem, operand);
  check_addressable(to_string(operand), shape.sizes, shape.strides, problem.dtype);
  if (shape.elements() == 0) return set_layout(problem, operand, {});
  View::Extents strides = shape.strides;
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (shape.sizes[i] == 1) strides[i] = 0;
  }
  const int alignment =
      checked_alignment(to_string(operand), layout_of(problem, operand).alignment);
  set_layout(problem, operand, layout_with(strides, alignment));
}

/// So that a sequence stored as (length, 1) meets the same kernels as one stored as (length).
void move_unused_axes_first(Problem& problem) {
  for (const int axis : {kHeight, kWidth, kHeight}) {
    if (problem.axes[axis] != Axis{}) continue;
    std::swap(problem.axes[axis], problem.axes[axis - 1]);
    for (const Operand operand : kSpatialOperands) {
      Layout layout = layout_of(problem, operand);
      std::swap(layout.spatial[axis], layout.spatial[axis - 1]);
      set_layout(problem, operand, layout);
    }
  }
}

}  // namespace

Problem canonical(Problem problem) {
  check_extents(problem);
  check_bias(problem);
  problem.activation = canonical(problem.activation);
  check_epilogue(problem);
  check_gradients(problem);
  normalise_sequences(problem);
  for (Axis& axis : problem.axes) {
    if (axis.kernel == 1) axis.dilation = 1;
    // A lone window has no stride, but a sequence's axis has to stay causal.
    const bool is_sequence =
        has_sequences(problem) && &axis == &problem.axes.at(sequence_axis(problem));
    if (axis.out <= 1) axis.stride = is_sequence ? std::max<int64_t>(axis.in, 1) : 1;
  }
  for (const Operand operand : kSpatialOperands) normalise_layout(problem, operand);
  normalise_per("moments", problem.moments, problem.batch);
  normalise_per("affine", problem.affine, problem.batch);
  check_moments(problem);
  problem.prologue = canonical(problem.prologue);
  check_prologue(problem);
  if (problem.primal || problem.dx ? !has_elements(problem, Operand::x) : is_empty(problem)) {
    problem = without_prologue(problem);
  }
  if (problem.pass != Pass::backward && view(problem, written(problem)).elements() == 0) {
    problem.residual.reset();
    problem.activation = {};
  }
  for (Axis& axis : problem.axes) {
    normalise_padding_mode(axis, problem);
    if (is_empty(problem) && !problem.next_history) axis.padding_mode = PaddingMode::zeros;
  }
  move_unused_axes_first(problem);

  const View bias = view(problem, Operand::bias);
  check_addressable("bias", bias.sizes, bias.strides, problem.dtype);
  if (bias.elements() == 0) problem.bias = Bias::none;
  if (bias.elements() <= 1) problem.bias_stride = 1;
  if (checked_alignment("bias", problem.bias_alignment) >= size_of(problem.dtype) ||
      problem.bias == Bias::none) {
    problem.bias_alignment = Layout::kFullAlignment;
  }
  return problem;
}

}  // namespace faltung
