#include "problem/shape.hpp"

#include <algorithm>
#include <cstdlib>

namespace faltung {

Layout dense_layout(const Problem& problem, Operand operand, Channels channels) {
  const View shape = view(problem, operand);
  if (shape.elements() == 0) return {};
  Dims strides = dense_strides({shape.sizes.begin(), shape.sizes.end()}, channels);
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (shape.sizes[i] == 1) strides[i] = 0;
  }
  return {strides[0], strides[1], {strides[2], strides[3], strides[4]}};
}

bool is_dense(const Problem& problem, Operand operand, Channels channels) {
  Layout layout = layout_of(problem, operand);
  layout.alignment = Layout::kFullAlignment;
  return layout == dense_layout(problem, operand, channels);
}

Channels nearest_order(const Problem& problem, Operand operand) {
  const View shape = view(problem, operand);
  if (shape.sizes[1] <= 1) return Channels::first;
  for (std::size_t i = 2; i < shape.sizes.size(); ++i) {
    if (shape.sizes[i] > 1 && std::abs(shape.strides[i]) <= std::abs(shape.strides[1])) {
      return Channels::first;
    }
  }
  return Channels::last;
}

int alignment_of(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer) | Layout::kFullAlignment;
  return static_cast<int>(address & (~address + 1));
}

bool is_aligned(const Problem& problem) {
  return std::ranges::all_of(kOperands, [&](Operand operand) {
    return layout_of(problem, operand).alignment >= size_of(dtype_of(problem, operand));
  });
}

int spatial_rank(const Problem& problem) { return 3 - sequence_axis(problem); }

int64_t taps(const Problem& problem) {
  return problem.axes[kDepth].kernel * problem.axes[kHeight].kernel * problem.axes[kWidth].kernel;
}

bool is_empty(const Problem& problem) {
  return std::any_of(kFactors.begin(), kFactors.end(),
                     [&](Operand operand) { return view(problem, operand).elements() == 0; });
}

bool is_pointwise(const Problem& problem) {
  return std::all_of(problem.axes.begin(), problem.axes.end(),
                     [](const Axis& axis) { return axis == Axis{.in = axis.in, .out = axis.in}; });
}

std::string_view refusal_of_causal_family(const Problem& problem) {
  const Axis& axis = problem.axes[kWidth];
  if (spatial_rank(problem) > 1 || problem.in_channels > 1 || problem.out_channels > 1) {
    return "it takes only depthwise filters along one axis";
  }
  if (!is_causal(axis) || axis.in != axis.out || axis.dilation > 1) {
    return "it takes only causal padding, with no stride or dilation";
  }
  if (axis.kernel < 2 || axis.kernel > 128) return "it takes 2 to 128 taps";
  if (problem.pass == Pass::backward && !problem.activation)
    return "it takes the backward pass only with an activation";
  const bool is_transposed =
      problem.bias == Bias::x || (problem.pass == Pass::data && problem.activation);
  return is_transposed ? "it takes no epilogue along x" : "";
}

double multiply_adds(const Problem& problem) {
  const bool has_first = problem.pass != Pass::backward || problem.activation;
  const int passes = (has_first ? 1 : 0) + (problem.dx ? 1 : 0) + (problem.dw ? 1 : 0);
  return passes * static_cast<double>(view(problem, Operand::y).elements()) *
         static_cast<double>(problem.in_channels) * static_cast<double>(taps(problem));
}

double bytes_moved(const Problem& problem) {
  double elements = 0;
  for (const Operand operand : kSpatialOperands) {
    const int trips = problem.accumulate && is_written(problem, operand) ? 2 : 1;
    elements += trips * static_cast<double>(view(problem, operand).elements());
  }
  return elements * size_of(problem.dtype);
}

}  // namespace faltung
