#pragma once

#include "faltung/solver.hpp"
#include "problem/definition.hpp"
#include "problem/scalars.hpp"

namespace faltung::cpu {

/// The definition on tensors of T in host memory.
template <class T>
class Reference {
 public:
  Reference(const Problem& problem, const Operands& operands)
      : problem_(problem), operands_(operands), definition_(problem, {operands}) {}

  /// An element of an operand that the pass writes.
  template <class Stored = T>
  [[nodiscard]] Stored& target(Operand operand, const Element& element) const {
    return static_cast<Stored*>(
        member(operands_, operand))[element.offset(layout_of(problem_, operand))];
  }

  /// What the pass leaves there: a sum in fp64, rounded once.
  template <class Stored = T>
  [[nodiscard]] Stored result(Operand operand, const Element& element) const {
    return static_cast<Stored>(definition_.result(operand, element));
  }

  void run() const {
    for (const Operand operand : kOperands) {
      if (!is_written(problem_, operand)) continue;
      is_pair_of_rows(operand) ? write<Accumulator<T>>(operand) : write<T>(operand);
    }
  }

 private:
  template <class Stored>
  void write(Operand operand) const {
    for_each_element(view(problem_, operand), [&](const Element& element) {
      target<Stored>(operand, element) = result<Stored>(operand, element);
    });
  }

  struct Read {
    const Operands& operands;

    double operator()(Operand operand, int64_t offset) const {
      if (operand == Operand::segments)
        return static_cast<const std::int32_t*>(operands.segments)[offset];
      if (operand == Operand::affine)
        return static_cast<const Accumulator<T>*>(operands.affine)[offset];
      return static_cast<double>(static_cast<const T*>(member(operands, operand))[offset]);
    }
  };

  const Problem& problem_;
  const Operands& operands_;
  Definition<Read> definition_;
};

/// Solves any canonical problem, empty ones too.
void reference(const Problem& problem, const Operands& operands);

Offer offer_reference(const Request& request);

}  // namespace faltung::cpu
