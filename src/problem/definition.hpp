// The formula in problem.hpp as plain loops in fp64, one element at a time. Every kernel is held
// against it, so it is meant to be obvious, not fast.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "problem/activation.hpp"
#include "problem/backward.hpp"
#include "problem/shape.hpp"

namespace faltung {

using Position = std::array<int64_t, 3>;

/// One element of an operand, by its place along the five axes of a View.
struct Element {
  int64_t outer = 0;
  int64_t channel = 0;
  Position position{};

  [[nodiscard]] int64_t offset(const Layout& layout) const {
    return outer * layout.outer + channel * layout.channel + position[0] * layout.spatial[0] +
           position[1] * layout.spatial[1] + position[2] * layout.spatial[2];
  }
};

/// Calls `visit(position)` for each position of an operand.
template <class Visit>
void for_each_position(const View& shape, const Visit& visit) {
  for (int64_t d = 0; d < shape.sizes[2]; ++d) {
    for (int64_t h = 0; h < shape.sizes[3]; ++h) {
      for (int64_t w = 0; w < shape.sizes[4]; ++w) visit(Position{d, h, w});
    }
  }
}

/// Calls `visit(element)` for each element of an operand.
template <class Visit>
void for_each_element(const View& shape, const Visit& visit) {
  for (int64_t outer = 0; outer < shape.sizes[0] && shape.elements() > 0; ++outer) {
    for (int64_t channel = 0; channel < shape.sizes[1]; ++channel) {
      for_each_position(shape, [&](const Position& at) { visit(Element{outer, channel, at}); });
    }
  }
}

/// The position in x whose value the padded axis has at `position`, for any mode but zeros.
constexpr int64_t unpadded(const Axis& axis, int64_t position) {
  if (axis.padding_mode == PaddingMode::circular) return floor_mod(position, axis.in);
  if (axis.padding_mode == PaddingMode::replicate || axis.in == 1) {
    return std::clamp<int64_t>(position, 0, axis.in - 1);
  }
  const int64_t phase = floor_mod(position, 2 * (axis.in - 1));
  return std::min(phase, 2 * (axis.in - 1) - phase);
}

/// Whether a padding mode reaches over 2^20 positions, too far to go through them one by one.
constexpr bool has_vast_margin(const Axis& axis) {
  return axis.padding_mode != PaddingMode::zeros &&
         std::max(axis.pad, trailing_pad(axis)) > 1 << 20;
}

/// The mean and the variance, as the moments have them for a channel.
inline std::array<double, 2> moments_of(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  long double sum = 0;
  for (const double value : values) sum += value;
  const auto mean = static_cast<double>(sum / count);
  long double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {mean, static_cast<double>(squares / count)};
}

/// The gradients of a scale and a shift, from those of scale * x + shift.
inline std::array<double, 2> affine_gradient_of(std::span<const double> gradients,
                                                std::span<const double> x) {
  return {std::inner_product(x.begin(), x.end(), gradients.begin(), 0.0),
          std::accumulate(gradients.begin(), gradients.end(), 0.0)};
}

/// The offsets of the elements that one column of a pair of rows is about.
inline std::vector<int64_t> offsets_in_column(const View& shape, int64_t slices, int64_t column) {
  const int64_t samples = shape.sizes[0] / slices;
  const int64_t first = column / shape.sizes[1] * samples;
  std::vector<int64_t> offsets;
  for (int64_t outer = first; outer < first + samples; ++outer) {
    for_each_position(shape, [&](const Position& at) {
      const Element element{outer, column % shape.sizes[1], at};
      offsets.push_back(element.offset(layout_with(shape.strides)));
    });
  }
  return offsets;
}

/// `read(operand, offset)` gives the value of an element as a double.
template <class Read>
class Definition {
 public:
  Definition(const Problem& problem, Read read) : problem_(problem), read_(read) {
    std::ranges::transform(kOperands, layouts_.begin(), std::bind_front(layout_of, problem));
    for (int64_t i = 0; i < problem.segments; ++i) {
      starts_.push_back(static_cast<int64_t>(get(Operand::segments, {.channel = i})));
    }
  }

  /// What the pass leaves in an element of an operand that it writes, before rounding. The
  /// moments and `daffine` follow from what `read` finds in the pass's target.
  [[nodiscard]] double result(Operand operand, const Element& element) const {
    if (operand == Operand::moments) return moments(element.channel).at(element.outer);
    if (operand == Operand::daffine) return affine_gradient(element.channel).at(element.outer);
    if (operand == Operand::next_history) return next_history(element);
    double value = sum(operand, element);
    if (has_prologue(problem_) && operand == Gradients(problem_.pass).x) {
      const double scaled = affine(get(primal_of(problem_), element), element);
      return activation_gradient(problem_.prologue, scaled, value);
    }
    if (problem_.pass == Pass::backward) return value;
    if (problem_.pass != Pass::weight) value += bias(element);
    if (problem_.residual) value += get(Operand::residual, element);
    return problem_.accumulate ? get(operand, element) + value
                               : activate(problem_.activation, value);
  }

 private:
  using Direction = int64_t Layout::*;  ///< The outer axis, or the channels.

  /// The elements of an operand from one on, as a function of their distance from it.
  [[nodiscard]] auto line(Operand operand, const Element& first, Direction direction) const {
    const Layout& layout = layouts_[static_cast<std::size_t>(operand)];
    return [this, operand, offset = first.offset(layout), step = layout.*direction](int64_t index) {
      return read_(operand, offset + index * step);
    };
  }

  [[nodiscard]] static Element moved(Element element, Direction direction, int64_t distance) {
    (direction == &Layout::outer ? element.outer : element.channel) += distance;
    return element;
  }

  /// What a segment's windows find at a position of x: before its start, its history.
  [[nodiscard]] auto input(Element first, int64_t segment, Direction direction) const {
    const bool is_history = first.position[along_] < start_of(segment);
    if (is_history) {
      first.outer += segment;
      first.position[along_] += problem_.axes[along_].pad - start_of(segment);
    }
    const auto x = line(is_history ? Operand::history : Operand::x, first, direction);
    return [=, this](int64_t index) {
      if (!has_prologue(problem_)) return x(index);
      return activate(problem_.prologue, affine(x(index), moved(first, direction, index)));
    };
  }

  /// scale * x + shift, for the value of one of x's elements.
  [[nodiscard]] double affine(double value, const Element& element) const {
    if (!has_affine(problem_)) return value;
    const int64_t slice = problem_.affine == Per::sample ? element.outer : 0;
    const int64_t column = slice * problem_.groups * problem_.in_channels + element.channel;
    return get(Operand::affine, {0, column}) * value + get(Operand::affine, {1, column});
  }

  /// The gradient of the products. The backward pass takes y through the activation first.
  [[nodiscard]] auto dy(const Element& first, Direction direction) const {
    return [=, this, y = line(Operand::y, first, direction)](int64_t index) {
      const bool goes_back = problem_.pass == Pass::backward && problem_.activation;
      return goes_back ? dz(moved(first, direction, index)) : y(index);
    };
  }

  [[nodiscard]] double sum(Operand operand, const Element& element) const {
    switch (operand) {
      case Operand::y: return products(Pass::forward, element);
      case Operand::w:
      case Operand::dw: return products(Pass::weight, element);
      case Operand::bias:
      case Operand::db: return bias_gradient(element.channel);
      case Operand::history:
      case Operand::dhistory: return history_gradient(element);
      default: return products(Pass::data, element, segment_at(element.position[along_]));
    }
  }

  /// The sum of products for an element of the factor that a pass writes. In the data pass, only
  /// the windows of one segment meet it.
  [[nodiscard]] double products(Pass pass, const Element& element, int64_t segment = 0) const {
    const Problem& p = problem_;
    const auto& [outer, channel, position] = element;
    double sum = 0;
    // Adds the products over the index that the pass sums besides the positions.
    const auto add = [&](const Position& i, const Position& r, const Position& o) {
      const int64_t windows_segment = segment_at(o[along_] * p.axes[along_].stride);
      const auto add_products = [&](int64_t count, const auto& a, const auto& b) {
        for (int64_t index = 0; index < count; ++index) sum += a(index) * b(index);
      };
      if (pass == Pass::data) {
        if (windows_segment != segment) return true;
        const int64_t k = channel / p.in_channels * p.out_channels;
        add_products(p.out_channels, dy({outer, k, o}, &Layout::channel),
                     line(Operand::w, {k, channel % p.in_channels, r}, &Layout::outer));
      } else if (!p.history && i[along_] < start_of(windows_segment)) {
        return true;
      } else if (pass == Pass::forward) {
        const int64_t c = channel / p.out_channels * p.in_channels;
        add_products(p.in_channels, input({outer, c, i}, windows_segment, &Layout::channel),
                     line(Operand::w, {channel, 0, r}, &Layout::channel));
      } else {
        const int64_t c = outer / p.out_channels * p.in_channels + channel;
        add_products(p.batch, input({0, c, i}, windows_segment, &Layout::outer),
                     dy({0, outer, o}, &Layout::outer));
      }
      return !std::isnan(sum);  // Nothing further could change a NaN.
    };

    Position i{};
    Position r{};
    Position o{};
    const auto along = [&](int a, const auto& inner) {
      return for_each_term(pass, a, position[a], i[a], r[a], o[a], inner);
    };
    along(kDepth, [&] {
      return along(kHeight, [&] { return along(kWidth, [&] { return add(i, r, o); }); });
    });
    return sum;
  }

  /// The sum of one channel of the operand that the bias runs along.
  [[nodiscard]] double bias_gradient(int64_t channel) const {
    const Operand summed = biased(problem_);
    double sum = 0;
    for (int64_t n = 0; n < problem_.batch; ++n) {
      for_each_position(view(problem_, summed), [&](const Position& at) {
        sum += summed == Operand::y ? dy({n, channel, at}, &Layout::outer)(0)
                                    : get(summed, {n, channel, at});
      });
    }
    return sum;
  }

  /// The elements of a tensor that one column of a pair of rows is about.
  [[nodiscard]] std::vector<double> values_in(Operand tensor, Operand rows, int64_t column) const {
    std::vector<double> values;
    for (const int64_t offset :
         offsets_in_column(view(problem_, tensor), slices(problem_, rows), column)) {
      values.push_back(read_(tensor, offset));
    }
    return values;
  }

  [[nodiscard]] std::array<double, 2> moments(int64_t column) const {
    return moments_of(values_in(written(problem_), Operand::moments, column));
  }

  [[nodiscard]] std::array<double, 2> affine_gradient(int64_t column) const {
    return affine_gradient_of(values_in(Gradients(problem_.pass).x, Operand::daffine, column),
                              values_in(primal_of(problem_), Operand::daffine, column));
  }

  [[nodiscard]] double history_gradient(Element element) const {
    const int64_t segment = starts_.empty() ? 0 : std::exchange(element.outer, 0);
    element.position[along_] += start_of(segment) - problem_.axes[along_].pad;
    return products(Pass::data, element, segment);
  }

  [[nodiscard]] double next_history(Element element) const {
    const Axis& axis = problem_.axes[along_];
    const int64_t segment = starts_.empty() ? 0 : std::exchange(element.outer, 0);
    int64_t& position = element.position[along_];
    position += (segment + 1 < std::ssize(starts_) ? starts_[segment + 1] : axis.in) - axis.pad;
    if (axis.padding_mode != PaddingMode::zeros) position = unpadded(axis, position);
    return problem_.history || position >= start_of(segment)
               ? input(element, segment, &Layout::outer)(0)
               : 0;
  }

  /// What y's gradient becomes behind the activation.
  [[nodiscard]] double dz(const Element& element) const {
    const auto [known, is_new] = gradients_.try_emplace(element.offset(dense_y_));
    if (is_new) {
      const double z = products(Pass::forward, element) + bias(element);
      known->second = activation_gradient(problem_.activation, z, get(Operand::y, element));
    }
    return known->second;
  }

  [[nodiscard]] double bias(const Element& element) const {
    return problem_.bias == Bias::none ? 0 : get(Operand::bias, {.channel = element.channel});
  }

  [[nodiscard]] int64_t segment_at(int64_t position) const {
    return starts_.empty() ? 0 : std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
  }
  [[nodiscard]] int64_t start_of(int64_t segment) const {
    return starts_.empty() ? 0 : starts_[segment];
  }

  [[nodiscard]] double get(Operand operand, const Element& element) const {
    return read_(operand, element.offset(layouts_[static_cast<std::size_t>(operand)]));
  }

  /// Along one axis, tap r of output o meets input i = o*stride + r*dilation - pad. With the pass's
  /// own index at `own`, this sets the three to each solution inside the tensors, and calls `visit`
  /// until that returns false.
  template <class Visit>
  bool for_each_term(Pass pass, int a, int64_t own, int64_t& i, int64_t& r, int64_t& o,
                     const Visit& visit) const {
    const Axis& axis = problem_.axes[a];
    const auto& [in, out, kernel, stride, dilation, pad, mode] = axis;
    // The positions that hold values: those of x and its history, and padding other than zeros.
    const bool has_history = problem_.history && a == along_;
    const int64_t low = mode == PaddingMode::zeros && !has_history ? 0 : -pad;
    const int64_t high =
        mode == PaddingMode::zeros ? in : in + std::max<int64_t>(trailing_pad(axis), 0);
    // Visits each index below `count` at which start + index*step lies from zero to below `end`.
    const auto sweep = [](int64_t count, int64_t start, int64_t step, int64_t end, auto&& each) {
      const int64_t last = std::min(count, ceil_div(end - start, step));
      for (int64_t index = std::max<int64_t>(ceil_div(-start, step), 0); index < last; ++index) {
        if (!each(index, start + index * step)) return false;
      }
      return true;
    };
    const auto meet = [&](int64_t input, int64_t tap, int64_t output) {
      i = has_history || (input >= 0 && input < axis.in) ? input : unpadded(axis, input);
      r = tap;
      o = output;
      return visit();
    };

    if (pass == Pass::forward) {
      return sweep(kernel, own * stride - pad - low, dilation, high - low,
                   [&](int64_t tap, int64_t place) { return meet(low + place, tap, own); });
    }
    if (pass == Pass::weight) {
      return sweep(out, own * dilation - pad - low, stride, high - low,
                   [&](int64_t output, int64_t place) { return meet(low + place, own, output); });
    }
    // The windows that span a position, by the distance from there to their last tap.
    const int64_t reach = span(axis) - 1;
    const auto windows_over = [&](int64_t position) {
      return sweep(out, reach - pad - position, stride, reach + 1,
                   [&](int64_t output, int64_t rest) {
                     return rest % dilation != 0 || meet(own, kernel - 1 - rest / dilation, output);
                   });
    };
    for (int64_t position = low; position < high && !has_history; ++position) {
      if (position == 0) position = in;  // Only the padding can repeat the element.
      if (position < high && unpadded(axis, position) == own && !windows_over(position))
        return false;
    }
    return windows_over(own);
  }

  const Problem& problem_;
  Read read_;
  std::array<Layout, kOperands.size()> layouts_;
  int along_ = sequence_axis(problem_);
  std::vector<int64_t> starts_;  // Of the segments, if there are any.
  Layout dense_y_ = dense_layout(problem_, Operand::y, Channels::first);
  mutable std::unordered_map<int64_t, double> gradients_;  // What `dz` has worked out.
};

}  // namespace faltung
