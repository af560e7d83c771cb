// Without an activation, the backward pass is a data pass and a weight pass that share y. This goes
// from either form to the other.
#pragma once

#include <optional>

#include "problem/operands.hpp"

namespace faltung {

/// Whether it is a backward pass that has no activation, and writes both dx and dw.
constexpr bool is_two_passes(const Problem& problem) {
  return problem.pass == Pass::backward && problem.activation.kind == Activation::Kind::none &&
         problem.dx && problem.dw;
}

/// Where a pass that goes back through a prologue finds the forward pass's x.
constexpr Operand primal_of(const Problem& problem) {
  return problem.pass == Pass::backward ? Operand::x : Operand::primal;
}

/// The passes that give a backward problem's gradients, once y has gone back through the
/// activation.
Problem data_pass_of(const Problem& backward);
Problem weight_pass_of(const Problem& backward);

/// Their operands, from those of the backward pass.
Operands data_operands_of(const Operands& backward);
Operands weight_operands_of(const Operands& backward);

/// The backward problem that has just these two passes, if there is one. All are canonical.
std::optional<Problem> backward_of(const Problem& data, const Problem& weight);

}  // namespace faltung
