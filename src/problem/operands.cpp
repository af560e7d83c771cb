#include "problem/operands.hpp"

#include <algorithm>

namespace faltung {

std::string_view to_string(Operand operand) {
  return std::array{"x", "w", "y", "bias", "residual"}.at(static_cast<std::size_t>(operand));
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
  const View::Extents strides = strides_of(layout_of(problem, operand));
  switch (operand) {
    case Operand::x: return {{problem.batch, x_channels, d.in, h.in, w.in}, strides};
    case Operand::y: return {{problem.batch, y_channels, d.out, h.out, w.out}, strides};
    case Operand::w:
      return {{y_channels, problem.in_channels, d.kernel, h.kernel, w.kernel}, strides};
    case Operand::residual:
      return problem.residual ? View{view(problem, written(problem)).sizes, strides} : View();
    case Operand::bias: break;
  }
  const int64_t channels = problem.bias == Bias::x ? x_channels : y_channels;
  return {{1, problem.bias == Bias::none ? 0 : channels, 1, 1, 1}, strides};
}

Layout layout_of(const Problem& problem, Operand operand) {
  if (operand == Operand::residual) return problem.residual.value_or(Layout());
  if (operand != Operand::bias) return member(problem, operand);
  return {.channel = problem.bias_stride,
          .alignment = std::min(problem.bias_alignment, size_of(problem.dtype))};
}

void set_layout(Problem& problem, Operand operand, const Layout& layout) {
  if (operand == Operand::bias) {
    problem.bias_stride = layout.channel;
    problem.bias_alignment = layout.alignment;
  } else if (operand == Operand::residual) {
    if (problem.residual) problem.residual = layout;
  } else {
    member(problem, operand) = layout;
  }
}

}  // namespace faltung
