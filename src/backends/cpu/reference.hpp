#pragma once

#include "faltung/solver.hpp"
#include "problem/definition.hpp"

namespace faltung::cpu {

/// The definition on tensors of T in host memory.
template <class T>
class Reference {
 public:
  Reference(const Problem& problem, const Operands& operands)
      : problem_(problem), operands_(operands), definition_(problem, {operands}) {}

  /// An element of the operand that the pass writes.
  [[nodiscard]] T& target(const Element& element) const {
    const Operand operand = written(problem_);
    return static_cast<T*>(member(operands_, operand))[element.offset(member(problem_, operand))];
  }

  /// What the pass leaves there: a sum in fp64, rounded once.
  [[nodiscard]] T result(const Element& element) const {
    const bool adds_bias = problem_.pass != Pass::weight && problem_.bias != Bias::none;
    const double start = adds_bias ? static_cast<double>(bias(element.channel)) : 0;
    return onto(target(element), start + definition_.sum(element));
  }

  void run() const {
    const View shape = view(problem_, written(problem_));
    const int64_t rows = shape.elements() == 0 ? 0 : shape.sizes[0] * shape.sizes[1];
    for (int64_t row = 0; row < rows; ++row) {
      for_each_position(shape, [&](const Position& position) {
        const Element element{row / shape.sizes[1], row % shape.sizes[1], position};
        target(element) = result(element);
      });
    }
    if (problem_.pass != Pass::weight) return;
    for (int64_t channel = 0; channel < bias_view(problem_).elements(); ++channel) {
      bias(channel) = onto(bias(channel), definition_.bias_gradient(channel));
    }
  }

 private:
  struct Read {
    const Operands& operands;

    double operator()(Operand operand, int64_t offset) const {
      return static_cast<double>(static_cast<const T*>(member(operands, operand))[offset]);
    }
  };

  [[nodiscard]] T& bias(int64_t channel) const {
    return static_cast<T*>(operands_.bias)[channel * problem_.bias_stride];
  }

  [[nodiscard]] T onto(const T& old, double sum) const {
    return static_cast<T>(problem_.accumulate ? static_cast<double>(old) + sum : sum);
  }

  const Problem& problem_;
  const Operands& operands_;
  Definition<Read> definition_;
};

/// Solves any canonical problem, empty ones too.
void reference(const Problem& problem, const Operands& operands);

Offer offer_reference(const Request& request);

}  // namespace faltung::cpu
