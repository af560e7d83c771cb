#include "problem/shape.hpp"

#include <algorithm>
#include <cstdlib>

namespace faltung {

std::string_view to_string(Operand operand) {
  if (operand == Operand::x) return "x";
  return operand == Operand::w ? "w" : "y";
}

int64_t View::elements() const {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return 0;
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

int64_t View::min_offset() const {
  int64_t offset = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    offset += (sizes[i] - 1) * std::min<int64_t>(strides[i], 0);
  }
  return offset;
}

int64_t View::max_offset() const {
  int64_t offset = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    offset += (sizes[i] - 1) * std::max<int64_t>(strides[i], 0);
  }
  return offset;
}

View view(const Problem& problem, Operand operand) {
  const auto& [d, h, w] = problem.axes;
  const int64_t x_channels = problem.groups * problem.in_channels;
  const int64_t y_channels = problem.groups * problem.out_channels;
  const Layout& layout = member(problem, operand);
  const auto& [along_d, along_h, along_w] = layout.spatial;
  const View::Extents strides{layout.outer, layout.channel, along_d, along_h, along_w};
  if (operand == Operand::x) return {{problem.batch, x_channels, d.in, h.in, w.in}, strides};
  if (operand == Operand::y) return {{problem.batch, y_channels, d.out, h.out, w.out}, strides};
  return {{y_channels, problem.in_channels, d.kernel, h.kernel, w.kernel}, strides};
}

View bias_view(const Problem& problem) {
  const int64_t channels = problem.bias == Bias::none ? 0 : view(problem, biased(problem)).sizes[1];
  return {{1, channels, 1, 1, 1}, {0, problem.bias_stride, 0, 0, 0}};
}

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
  Layout layout = member(problem, operand);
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
  return std::min({problem.x.alignment, problem.w.alignment, problem.y.alignment,
                   problem.bias_alignment}) >= size_of(problem.dtype);
}

int spatial_rank(const Problem& problem) {
  if (problem.axes[kDepth] != Axis{}) return 3;
  return problem.axes[kHeight] != Axis{} ? 2 : 1;
}

int64_t taps(const Problem& problem) {
  return problem.axes[kDepth].kernel * problem.axes[kHeight].kernel * problem.axes[kWidth].kernel;
}

bool is_empty(const Problem& problem) {
  return std::any_of(kOperands.begin(), kOperands.end(),
                     [&](Operand operand) { return view(problem, operand).elements() == 0; });
}

bool is_pointwise(const Problem& problem) {
  return std::all_of(problem.axes.begin(), problem.axes.end(),
                     [](const Axis& axis) { return axis == Axis{.in = axis.in, .out = axis.in}; });
}

double multiply_adds(const Problem& problem) {
  return static_cast<double>(view(problem, Operand::y).elements()) *
         static_cast<double>(problem.in_channels) * static_cast<double>(taps(problem));
}

double bytes_moved(const Problem& problem) {
  double elements = 0;
  for (const Operand operand : kOperands) {
    const int trips = problem.accumulate && operand == written(problem) ? 2 : 1;
    elements += trips * static_cast<double>(view(problem, operand).elements());
  }
  return elements * size_of(problem.dtype);
}

}  // namespace faltung
