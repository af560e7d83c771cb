// What both causal solvers know of a problem, and the launches that follow either's main kernel.
#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/causal/config.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu {

class CausalFilter {
 public:
  explicit CausalFilter(const Problem& given) : problem(given) {}

  /// Empty if the family takes the problem.
  [[nodiscard]] std::string refusal() const;

  [[nodiscard]] bool is_forward() const { return problem.pass == Pass::forward; }
  [[nodiscard]] bool writes_dx() const { return has(to.x); }
  [[nodiscard]] bool sums_taps() const { return has(to.w) || has(to.bias); }
  /// The one that dy goes back through.
  [[nodiscard]] kernels::ActivationKind activation() const;

  /// The longest pack, of channels or of positions, that a tensor's strides and alignment allow.
  [[nodiscard]] int pack_of(Operand operand, bool of_channels, int most) const;

  /// All but how the work is shared out.
  [[nodiscard]] kernels::CausalArguments arguments() const;

  /// Sets what moves through memory.
  void count_traffic(Workload& work, const kernels::CausalArguments& arguments) const;
  /// Appends the launches that add up the blocks' sums and that write the history's gradient.
  void finish(Program& program, const kernels::CausalArguments& arguments) const;

  const Problem& problem;
  int64_t taps = problem.axes[kWidth].kernel;
  int64_t length = problem.axes[kWidth].in;
  Gradients to{problem.pass};

 private:
  [[nodiscard]] bool has(Operand operand) const { return has_elements(problem, operand); }
};

/// Appends a program, unless the sequence is so short that it has the blocks of the one before.
void add_unless_twin(Program program, std::vector<Program>& programs);

}  // namespace faltung::gpu
