#include "planner/verify/norm_check.hpp"

#include <map>

#include "planner/testbed.hpp"
#include "problem/accuracy.hpp"
#include "problem/norm_definition.hpp"

namespace faltung {

bool agrees_with_reference(const Norm& norm, const NormFunction& run, std::size_t workspace_size,
                           Device device, const Context& context) {
  constexpr int64_t kSample = 256;
  // A random running variance may be as low as -1.
  NormOperands operands{.momentum = 0.25, .eps = 2};
  std::map<NormOperand, ScratchTensor> tensors;
  for (const NormOperand operand : kNormOperands) {
    if (!norm.has(operand)) continue;
    const View shape{{1, 1, 1, 1, norm.elements_of(operand)}, {0, 0, 0, 0, 1}};
    operands[operand] = tensors
                            .try_emplace(operand, shape, norm.dtype_of(operand),
                                         Layout::kFullAlignment, bit(operand), device, context)
                            .first->second.data();
  }
  const Buffer workspace(workspace_size, device, context);
  run(operands, workspace.bytes().data(), context);

  const int64_t groups = norm.channels / norm.group_size;
  std::map<NormOperand, int64_t> seen;
  std::vector<double> values;
  std::vector<double> exact;
  const auto read = [&](NormOperand operand, int64_t at) {
    return tensors.at(operand).initial(at);
  };
  const auto write = [&](NormOperand operand, int64_t at, double value) {
    if (seen[operand]++ % ceil_div(norm.elements_of(operand), groups * kSample) != 0) return;
    values.push_back(tensors.at(operand).read(at, 1).front());
    exact.push_back(value);
  };
  define_group(norm, groups - 1, {read, write, operands.momentum, operands.eps});
  return relative_error(values, exact) <= kBoundsApart * error_bound(norm.dtype, {});
}

}  // namespace faltung
