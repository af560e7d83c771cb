#include "harness/defined_results.hpp"

#include "problem/definition.hpp"

namespace faltung::testing {

AllValues defined_results(const Problem& problem, AllValues values) {
  Problem dense = problem;
  dense.bias_stride = 1;
  for (const Operand operand : kOperands) {
    if (operand != Operand::bias)
      set_layout(dense, operand, dense_layout(dense, operand, Channels::first));
  }
  const auto at = [&](Operand operand, int64_t offset) -> double& {
    return values[static_cast<std::size_t>(operand)][offset];
  };
  const Definition definition(dense, at);
  for (const Operand operand : kOperands) {
    if (!is_written(dense, operand)) continue;
    const Layout layout = layout_of(dense, operand);
    for_each_element(view(dense, operand), [&](const Element& element) {
      at(operand, element.offset(layout)) = definition.result(operand, element);
    });
  }
  return values;
}

}  // namespace faltung::testing
