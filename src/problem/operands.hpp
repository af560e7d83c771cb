// The tensors of a problem, as a table. Code that allocates, copies or checks tensors goes through
// kOperands and the functions here, so that a new operand needs no change there.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <string_view>

#include "faltung/problem.hpp"
#include "support/integers.hpp"

namespace faltung {

enum class Operand : std::uint8_t { x, w, y, bias, residual };
inline constexpr std::array kOperands{Operand::x, Operand::w, Operand::y, Operand::bias,
                                      Operand::residual};
/// The three that the formula multiplies. Every problem has them.
inline constexpr std::array kFactors{Operand::x, Operand::w, Operand::y};
/// Those that have a Layout.
inline constexpr std::array kSpatialOperands{Operand::x, Operand::w, Operand::y, Operand::residual};

std::string_view to_string(Operand operand);

/// An operand's member of a struct that has one for each, such as its pointer in Operands. In a
/// Problem, only the factors have one: their layout.
template <class Each>
constexpr auto& member(Each& each, Operand operand) {
  if constexpr (requires { requires std::same_as<decltype(each.bias), decltype(each.x)>; }) {
    if (operand == Operand::bias) return each.bias;
    if (operand == Operand::residual) return each.residual;
  }
  if (operand == Operand::x) return each.x;
  return operand == Operand::w ? each.w : each.y;
}

/// The factor that the pass writes.
constexpr Operand written(const Problem& problem) {
  if (problem.pass == Pass::forward) return Operand::y;
  return problem.pass == Pass::data ? Operand::x : Operand::w;
}

constexpr bool is_written(const Problem& problem, Operand operand) {
  return operand == Operand::bias ? problem.pass == Pass::weight : operand == written(problem);
}

/// The factor along whose channels the bias runs, for a problem that has one.
constexpr Operand biased(const Problem& problem) {
  return problem.bias == Bias::x ? Operand::x : Operand::y;
}

/// An operand as five axes: outer, channel, depth, height, width.
struct View {
  using Extents = std::array<int64_t, 5>;

  Extents sizes{};
  Extents strides{};

  [[nodiscard]] int64_t elements() const;
  /// The lowest and the highest offset of any element, relative to the first. Not for empty views.
  [[nodiscard]] int64_t min_offset() const;
  [[nodiscard]] int64_t max_offset() const;
};

/// The bias has only a channel axis. An operand that the problem lacks has no elements.
View view(const Problem& problem, Operand operand);

/// No kernel needs more of the bias than that it is aligned to its elements.
Layout layout_of(const Problem& problem, Operand operand);
void set_layout(Problem& problem, Operand operand, const Layout& layout);

constexpr View::Extents strides_of(const Layout& layout) {
  return {layout.outer, layout.channel, layout.spatial[0], layout.spatial[1], layout.spatial[2]};
}
constexpr Layout layout_with(const View::Extents& strides, int alignment = Layout::kFullAlignment) {
  return {strides[0], strides[1], {strides[2], strides[3], strides[4]}, alignment};
}

}  // namespace faltung
