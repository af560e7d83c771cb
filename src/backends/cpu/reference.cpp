// The reference: the formula in problem.hpp as plain loops, one sum in fp64 for each element that
// is written. Every other kernel is tested against it, so it is meant to be obvious, not fast.
#include "backends/cpu/reference.hpp"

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

  /// Finds the position of x that output `o` reads at tap `r`. False if that is padding.
  bool find_input(const Position& o, const Position& r, Position& i) const {
    for (std::size_t a = 0; a < i.size(); ++a) {
      const Axis& axis = problem_.axes[a];
      i[a] = o[a] * axis.stride + r[a] * axis.dilation - axis.pad;
      if (i[a] < 0 || i[a] >= axis.in) return false;
    }
    return true;
  }

  /// Finds the output that reads position `i` of x at tap `r`. False if there is none.
  bool find_output(const Position& i, const Position& r, Position& o) const {
    for (std::size_t a = 0; a < o.size(); ++a) {
      const Axis& axis = problem_.axes[a];
      const int64_t start = i[a] + axis.pad - r[a] * axis.dilation;
      o[a] = start / axis.stride;
      if (start < 0 || start % axis.stride != 0 || o[a] >= axis.out) return false;
    }
    return true;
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
    for_each_position(problem_, &Axis::kernel, [&](const Position& r) {
      Position i;
      if (!find_input(o, r, i)) return;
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
    for_each_position(problem_, &Axis::kernel, [&](const Position& r) {
      Position o;
      if (!find_output(i, r, o)) return;
      for (int64_t gk = g * problem_.out_channels; gk < (g + 1) * problem_.out_channels; ++gk) {
        sum += get(Operand::y, n, gk, o) * get(Operand::w, gk, c, r);
      }
    });
    return sum;
  }

  [[nodiscard]] double weight(int64_t gk, int64_t c, const Position& r) const {
    const int64_t gc = gk / problem_.out_channels * problem_.in_channels + c;
    double sum = 0;
    for_each_position(problem_, &Axis::out, [&](const Position& o) {
      Position i;
      if (!find_input(o, r, i)) return;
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
