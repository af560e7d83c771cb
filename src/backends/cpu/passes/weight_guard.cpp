#include "backends/cpu/passes/weight_guard.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

#include "backends/cpu/reference.hpp"
#include "backends/cpu/threads.hpp"
#include "problem/scalars.hpp"

namespace faltung::cpu {
namespace {

/// Looks at the exponents alone, in a loop that the compiler can vectorise.
template <class T>
bool all_finite(const T* values, int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t,
                                  std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
  const auto infinity = std::bit_cast<Bits>(static_cast<T>(HUGE_VAL));
  Bits found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;  // GCC does not vectorise a bit_cast from a class.
    std::memcpy(&bits, values + i, sizeof(T));
    found |= (bits & infinity) == infinity ? 1 : 0;
  }
  return found == 0;
}

template <class T>
class WeightGuard {
 public:
  WeightGuard(const Problem& problem, Executable kernel)
      : problem_(problem), kernel_(std::move(kernel)) {}

  void operator()(const Operands& operands, std::byte* workspace, const Context& context) const {
    const T* const w = static_cast<const T*>(operands.w);
    // These come first, since a pass that accumulates needs the old values.
    const auto borders = is_plainly_finite(w, context) ? Values() : borders_of(operands);
    kernel_.run(operands, workspace, context);
    for (const auto& [place, value] : borders) *place = value;
  }

 private:
  using Values = std::vector<std::pair<T*, T>>;

  /// The quick test, for weights that fill a stretch of memory.
  bool is_plainly_finite(const T* w, const Context& context) const {
    constexpr int64_t kTaskElements = 1 << 16;
    const View shape = view(problem_, Operand::w);
    const int64_t count = shape.max_offset() - shape.min_offset() + 1;
    if (count > shape.elements()) return false;
    std::atomic<bool> finite = true;
    share_tasks(ceil_div(count, kTaskElements), context, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const int64_t first = *task * kTaskElements;
        if (!all_finite(w + shape.min_offset() + first, std::min(kTaskElements, count - first))) {
          finite = false;
        }
      }
    });
    return finite;
  }

  bool has_finite_weights(const T* w, int64_t channel) const {
    const int64_t first = channel / problem_.in_channels * problem_.out_channels;
    const View shape = view(problem_, Operand::w);
    bool finite = true;
    for (int64_t k = first; k < first + problem_.out_channels && finite; ++k) {
      for_each_position(shape, [&](const Position& tap) {
        finite &=
            all_finite(w + Element{k, channel % problem_.in_channels, tap}.offset(problem_.w), 1);
      });
    }
    return finite;
  }

  /// Whether a tap could join this position of x with one beyond the ends of y.
  [[nodiscard]] bool is_on_border(const Position& position) const {
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = problem_.axes[a];
      const int64_t start = position[a] + axis.pad;
      if (start < span(axis) - 1 || start > (axis.out - 1) * axis.stride) return true;
    }
    return false;
  }

  /// The right values of the elements that the kernel may get wrong. A NaN is right as it is.
  [[nodiscard]] Values borders_of(const Operands& operands) const {
    const Reference<T> reference(problem_, operands);
    const View shape = view(problem_, Operand::x);
    Values values;
    for (int64_t channel = 0; channel < shape.sizes[1]; ++channel) {
      if (has_finite_weights(static_cast<const T*>(operands.w), channel)) continue;
      for_each_position(shape, [&](const Position& position) {
        if (!is_on_border(position)) return;
        for (int64_t n = 0; n < problem_.batch; ++n) {
          const Element element{n, channel, position};
          const T value = reference.result(Operand::x, element);
          if (!std::isnan(static_cast<double>(value)))
            values.emplace_back(&reference.target(Operand::x, element), value);
        }
      });
    }
    return values;
  }

  Problem problem_;
  Executable kernel_;
};

}  // namespace

Candidate with_weight_guard(Candidate candidate, const Problem& problem, const Stencil& stencil) {
  if (problem.pass != Pass::data || std::ranges::none_of(stencil.axes, &Sweep::reads_zeros)) {
    return candidate;
  }
  candidate.build = [problem, build = std::move(candidate.build)] {
    const Executable kernel = build().value();
    return visit_dtype(problem.dtype, [&]<class T>(T) {
      return Executable{WeightGuard<T>(problem, kernel), kernel.workspace_size};
    });
  };
  return candidate;
}

}  // namespace faltung::cpu
