// The tensors of a problem, as a table. Code that allocates, copies or checks tensors goes through
// kOperands and the functions here, so that a new operand needs no change there.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "faltung/problem.hpp"
#include "support/integers.hpp"

namespace faltung {

enum class Operand : std::uint8_t {
  x,
  w,
  y,
  bias,
  residual,
  segments,
  history,
  affine,
  primal,
  next_history,
  dx,
  dw,
  db,
  dhistory,
  moments,
  daffine,
};
inline constexpr auto kOperands = [] {
  std::array<Operand, static_cast<std::size_t>(Operand::daffine) + 1> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Operand>(i);
  return all;
}();
/// The three that the formula multiplies. Every problem has them.
inline constexpr std::array kFactors{Operand::x, Operand::w, Operand::y};
/// Those that have a Layout: the factors, and those that a problem may lack.
inline constexpr std::array kSpatialOperands{
    Operand::x,        Operand::w,       Operand::y,
    Operand::residual, Operand::history, Operand::next_history,
    Operand::dx,       Operand::dw,      Operand::db,
    Operand::dhistory, Operand::primal};
inline constexpr std::span kOptionalOperands =
    std::span(kSpatialOperands).subspan<kFactors.size()>();

std::string_view to_string(Operand operand);

template <class Each>
inline constexpr std::array kOperandMembers{
    &Each::x,        &Each::w,       &Each::y,      &Each::bias,     &Each::residual,
    &Each::segments, &Each::history, &Each::affine, &Each::primal,   &Each::next_history,
    &Each::dx,       &Each::dw,      &Each::db,     &Each::dhistory, &Each::moments,
    &Each::daffine};

/// An operand's member of a struct that has one for each, such as its pointer in Operands. In a
/// Problem, only the factors have one: their layout.
template <class Each>
constexpr auto& member(Each& each, Operand operand) {
  if constexpr (std::same_as<const Each, const Problem>) {
    return each.*std::array{&Each::x, &Each::w, &Each::y}.at(static_cast<std::size_t>(operand));
  } else {
    static_assert(kOperandMembers<Each>.size() == kOperands.size());
    return each.*kOperandMembers<Each>[static_cast<std::size_t>(operand)];
  }
}

/// Where a problem keeps the layout of an operand that it may lack. Null for any other.
constexpr std::optional<Layout> Problem::* optional_layout(Operand operand) {
  switch (operand) {
    case Operand::residual: return &Problem::residual;
    case Operand::history: return &Problem::history;
    case Operand::primal: return &Problem::primal;
    case Operand::next_history: return &Problem::next_history;
    case Operand::dx: return &Problem::dx;
    case Operand::dw: return &Problem::dw;
    case Operand::db: return &Problem::db;
    case Operand::dhistory: return &Problem::dhistory;
    default: return nullptr;
  }
}

constexpr bool lacks(const Problem& problem, Operand operand) {
  return optional_layout(operand) != nullptr && !(problem.*optional_layout(operand));
}

/// The factor that the pass writes. The backward pass writes none, but works y out on its way.
constexpr Operand written(const Problem& problem) {
  if (problem.pass == Pass::data) return Operand::x;
  return problem.pass == Pass::weight ? Operand::w : Operand::y;
}

constexpr bool is_written(const Problem& problem, Operand operand) {
  if (operand >= Operand::next_history) return true;
  if (operand == Operand::bias) return problem.pass == Pass::weight;
  if (operand == Operand::history) return problem.pass == Pass::data;
  return problem.pass != Pass::backward && operand == written(problem);
}

/// The operands that receive gradients. In the backward pass each has its own. The problem may lack
/// any of them.
struct Gradients {
  explicit constexpr Gradients(Pass pass)
      : x(pass == Pass::data ? Operand::x : Operand::dx),
        history(pass == Pass::data ? Operand::history : Operand::dhistory),
        w(pass == Pass::weight ? Operand::w : Operand::dw),
        bias(pass == Pass::weight ? Operand::bias : Operand::db) {}

  Operand x, history, w, bias;
};

/// Whether an operand is two rows of numbers about the channels, in the type of the sums.
constexpr bool is_pair_of_rows(Operand operand) {
  return operand == Operand::moments || operand == Operand::affine || operand == Operand::daffine;
}

/// For those operands, the runs of samples that have numbers of their own: each sample, or all.
constexpr int64_t slices(const Problem& problem, Operand operand) {
  const Per per = operand == Operand::moments ? problem.moments : problem.affine;
  return per == Per::sample ? problem.batch : 1;
}

constexpr DType dtype_of(const Problem& problem, Operand operand) {
  if (is_pair_of_rows(operand) && problem.dtype != DType::f64) return DType::f32;
  return operand == Operand::segments ? DType::i32 : problem.dtype;
}

/// The first axis in use, as an index into Problem::axes. A history and segments lie along it.
constexpr int sequence_axis(const Problem& problem) {
  if (problem.axes[0] != Axis{}) return 0;
  return problem.axes[1] != Axis{} ? 1 : 2;
}

/// How many rows a history has.
constexpr int64_t sequences(const Problem& problem) {
  return problem.segments > 0 ? problem.segments : problem.batch;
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

/// The bias, db and the segments have only a channel axis. In a pair of rows, that axis runs
/// through all slices. An operand that the problem lacks has no elements.
View view(const Problem& problem, Operand operand);

inline bool has_elements(const Problem& problem, Operand operand) {
  return view(problem, operand).elements() > 0;
}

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
