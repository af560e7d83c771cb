#include "problem/operands.hpp"

#include <algorithm>

#include "problem/shape.hpp"

namespace faltung {

std::string_view to_string(Operand operand) {
  return std::array{"x",       "w",        "y",       "bias",         "residual", "segments",
                    "history", "affine",   "primal",  "next_history", "dx",       "dw",
                    "db",      "dhistory", "moments", "daffine"}
      .at(static_cast<std::size_t>(operand));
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

namespace {

View::Extents sizes_of(const Problem& problem, Operand operand) {
  const auto& [d, h, w] = problem.axes;
  const int64_t x_channels = problem.groups * problem.in_channels;
  const int64_t y_channels = problem.groups * problem.out_channels;
  const auto rows = [&](bool exist, int64_t channels) {
    return View::Extents{2, exist ? slices(problem, operand) * channels : 0, 1, 1, 1};
  };
  switch (operand) {
    case Operand::x:
    case Operand::primal:
    case Operand::dx: return {problem.batch, x_channels, d.in, h.in, w.in};
    case Operand::w:
    case Operand::dw: return {y_channels, problem.in_channels, d.kernel, h.kernel, w.kernel};
    case Operand::y: return {problem.batch, y_channels, d.out, h.out, w.out};
    case Operand::residual: return sizes_of(problem, written(problem));
    case Operand::bias:
      if (problem.bias == Bias::none) return {1, 0, 1, 1, 1};
      return {1, problem.bias == Bias::x ? x_channels : y_channels, 1, 1, 1};
    case Operand::db: return {1, y_channels, 1, 1, 1};
    case Operand::segments: return {1, problem.segments > 0 ? problem.segments + 1 : 0, 1, 1, 1};
    case Operand::moments:
      return rows(has_moments(problem), sizes_of(problem, written(problem))[1]);
    case Operand::affine: return rows(has_affine(problem), x_channels);
    case Operand::daffine:
      return rows(has_daffine(problem) || (has_affine(problem) && problem.dx), x_channels);
    case Operand::history:
    case Operand::next_history:
    case Operand::dhistory: break;
  }
  View::Extents sizes{sequences(problem), x_channels, d.in, h.in, w.in};
  sizes.at(2 + sequence_axis(problem)) = problem.axes.at(sequence_axis(problem)).pad;
  return sizes;
}

}  // namespace

View view(const Problem& problem, Operand operand) {
  if (lacks(problem, operand)) return {};
  return {sizes_of(problem, operand), strides_of(layout_of(problem, operand))};
}

Layout layout_of(const Problem& problem, Operand operand) {
  if (const auto layout = optional_layout(operand)) return (problem.*layout).value_or(Layout());
  if (operand == Operand::segments) return {.channel = 1, .alignment = size_of(DType::i32)};
  if (is_pair_of_rows(operand)) {
    return {.outer = sizes_of(problem, operand)[1],
            .channel = 1,
            .alignment = size_of(dtype_of(problem, operand))};
  }
  if (operand != Operand::bias) return member(problem, operand);
  return {.channel = problem.bias_stride,
          .alignment = std::min(problem.bias_alignment, size_of(problem.dtype))};
}

void set_layout(Problem& problem, Operand operand, const Layout& layout) {
  if (const auto optional = optional_layout(operand)) {
    if (problem.*optional) problem.*optional = layout;
  } else if (operand == Operand::bias) {
    problem.bias_stride = layout.channel;
    problem.bias_alignment = layout.alignment;
  } else if (operand != Operand::segments && !is_pair_of_rows(operand)) {
    member(problem, operand) = layout;
  }
}

}  // namespace faltung
