// The reference: the formula in problem.hpp as plain loops, one sum in fp64 for each element that
// is written. Every other kernel is tested against it, so it is meant to be obvious, not fast.
#include "backends/cpu/reference.hpp"

#include <optional>

#include "core/scalars.hpp"
#include "core/shape.hpp"

namespace faltung::cpu {
namespace {

using Position = std::array<int64_t, 3>;

/// Calls `visit(position)` for every position in a box whose extents are `extent` of each axis.
template <class Visit>
void for_each_position(const Problem& problem, int64_t Axis::* extent, const Visit& visit) {
  for (int64_t d = 0; d < problem.axes[kDepth].*extent; ++d) {
    for (int64_t h = 0; h < problem.axes[kHeight].*extent; ++h) {
      for (int64_t w = 0; w < problem.axes[kWidth].*extent; ++w) visit(Position{d, h, w});
    }
  }
}

/// The position of x that output `o` reads at tap `r`, unless that is padding.
std::optional<int64_t> input_of(const Axis& axis, int64_t o, int64_t r) {
  const int64_t i = o * axis.stride + r * axis.dilation - axis.pad;
  return i >= 0 && i < axis.in ? std::optional(i) : std::nullopt;
}

/// The output that reads position `i` of x at tap `r`, if there is one.
std::optional<int64_t> output_of(const Axis& axis, int64_t i, int64_t r) {
  const int64_t start = i + axis.pad - r * axis.dilation;
  if (start < 0 || start % axis.stride != 0 || start / axis.stride >= axis.out) return std::nullopt;
  return start / axis.stride;
}

template <class T>
class Reference {
 public:
  Reference(const Problem& problem, const Operands& operands)
      : problem_(problem), operands_(operands) {}

  void run() const {
    const Operand target = written(problem_);
    const View shape = view(problem_, target);
    const int64_t rows = shape.elements() == 0 ? 0 : shape.sizes[0] * shape.sizes[1];
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t outer = row / shape.sizes[1];
      const int64_t channel = row % shape.sizes[1];
      for_each_position(problem_, extent_of(target), [&](const Position& position) {
        store(at(target, outer, channel, position), sum_for(outer, channel, position));
      });
    }
    if (problem_.pass == Pass::weight) write_bias_gradient();
  }

 private:
  static int64_t Axis::* extent_of(Operand operand) {
    if (operand == Operand::w) return &Axis::kernel;
    return operand == Operand::x ? &Axis::in : &Axis::out;
  }

  [[nodiscard]] T& at(Operand operand, int64_t outer, int64_t channel, const Position& p) const {
    const Layout& layout = member(problem_, operand);
    int64_t offset = outer * layout.outer + channel * layout.channel;
    for (std::size_t i = 0; i < p.size(); ++i) offset += p[i] * layout.spatial[i];
    return static_cast<T*>(member(operands_, operand))[offset];
  }

  [[nodiscard]] double get(Operand operand, int64_t outer, int64_t channel,
                           const Position& p) const {
    return static_cast<double>(at(operand, outer, channel, p));
  }

  [[nodiscard]] T& bias(int64_t channel) const {
    return static_cast<T*>(operands_.bias)[channel * problem_.bias_stride];
  }

  void store(T& element, double sum) const {
    element = static_cast<T>(problem_.accumulate ? static_cast<double>(element) + sum : sum);
  }

  /// Calls `visit(position, partner)` for each position of a box that has a partner on every axis.
  /// `find(axis, index of the axis, coordinate)` gives the partner's coordinate, if there is one.
  template <class Find, class Visit>
  void for_each_pair(int64_t Axis::* extent, const Find& find, const Visit& visit) const {
    const auto along = [&](int a, const auto& inner) {
      const Axis& axis = problem_.axes[a];
      for (int64_t i = 0; i < axis.*extent; ++i) {
        if (const std::optional<int64_t> partner = find(axis, a, i)) inner(i, *partner);
      }
    };
    along(kDepth, [&](int64_t d, int64_t with_d) {
      along(kHeight, [&](int64_t h, int64_t with_h) {
        along(kWidth, [&](int64_t w, int64_t with_w) {
          visit(Position{d, h, w}, Position{with_d, with_h, with_w});
        });
      });
    });
  }

  [[nodiscard]] double sum_for(int64_t outer, int64_t channel, const Position& position) const {
    if (problem_.pass == Pass::weight) return weight(outer, channel, position);
    const double start = problem_.bias == Bias::none ? 0 : static_cast<double>(bias(channel));
    return start + (problem_.pass == Pass::forward ? forward(outer, channel, position)
                                                   : data(outer, channel, position));
  }

  [[nodiscard]] double forward(int64_t n, int64_t gk, const Position& o) const {
    const int64_t g = gk / problem_.out_channels;
    double sum = 0;
    const auto input = [&](const Axis& axis, int a, int64_t r) { return input_of(axis, o[a], r); };
    for_each_pair(&Axis::kernel, input, [&](const Position& r, const Position& i) {
      for (int64_t c = 0; c < problem_.in_channels; ++c) {
        sum += get(Operand::x, n, g * problem_.in_channels + c, i) * get(Operand::w, gk, c, r);
      }
    });
    return sum;
  }

  [[nodiscard]] double data(int64_t n, int64_t gc, const Position& i) const {
    const int64_t g = gc / problem_.in_channels;
    const int64_t c = gc % problem_.in_channels;
    double sum = 0;
    const auto output = [&](const Axis& axis, int a, int64_t r) {
      return output_of(axis, i[a], r);
    };
    for_each_pair(&Axis::kernel, output, [&](const Position& r, const Position& o) {
      for (int64_t gk = g * problem_.out_channels; gk < (g + 1) * problem_.out_channels; ++gk) {
        sum += get(Operand::y, n, gk, o) * get(Operand::w, gk, c, r);
      }
    });
    return sum;
  }

  [[nodiscard]] double weight(int64_t gk, int64_t c, const Position& r) const {
    const int64_t gc = gk / problem_.out_channels * problem_.in_channels + c;
    double sum = 0;
    const auto input = [&](const Axis& axis, int a, int64_t o) { return input_of(axis, o, r[a]); };
    for_each_pair(&Axis::out, input, [&](const Position& o, const Position& i) {
      for (int64_t n = 0; n < problem_.batch; ++n) {
        sum += get(Operand::x, n, gc, i) * get(Operand::y, n, gk, o);
      }
    });
    return sum;
  }

  void write_bias_gradient() const {
    const Operand summed = biased(problem_);
    for (int64_t channel = 0; channel < bias_view(problem_).elements(); ++channel) {
      double sum = 0;
      for (int64_t n = 0; n < problem_.batch; ++n) {
        for_each_position(problem_, extent_of(summed),
                          [&](const Position& p) { sum += get(summed, n, channel, p); });
      }
      store(bias(channel), sum);
    }
  }

  const Problem& problem_;
  const Operands& operands_;
};

}  // namespace

void reference(const Problem& problem, const Operands& operands) {
  visit_dtype(problem.dtype, [&]<class T>(T) { Reference<T>(problem, operands).run(); });
}

Offer offer_reference(const Request& request) {
  // Priced so that it is never timed beside a tuned kernel, however small the problem.
  constexpr double kSecondsPerMultiplyAdd = 5e-9;
  constexpr double kHandicap = 1e-2;
  const Problem problem = request.problem;
  const auto run = [problem](const Operands& operands, std::byte*, const Context&) {
    reference(problem, operands);
  };
  return {{{.cost = kHandicap + kSecondsPerMultiplyAdd * multiply_adds(problem),
            .build = [run] { return Executable{run}; }}}};
}

}  // namespace faltung::cpu
