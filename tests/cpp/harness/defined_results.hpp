#pragma once

#include <array>
#include <vector>

#include "problem/operands.hpp"

namespace faltung::testing {

using Values = std::vector<double>;
/// Each operand's, in logical order.
using AllValues = std::array<Values, kOperands.size()>;

/// The operands after the pass, by its definition in fp64. cpu::reference gives the same, but is
/// built with the sanitizers.
AllValues defined_results(const Problem& problem, AllValues values);

}  // namespace faltung::testing
