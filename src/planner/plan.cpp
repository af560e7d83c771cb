#include "faltung/planner.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {

Plan::Plan(const Problem& problem, Device device, const Candidate& candidate, Executable executable)
    : problem_(problem),
      device_(device),
      recipe_(candidate.recipe),
      traits_(candidate.traits),
      executable_(std::move(executable)) {}

Plan Plan::until(std::shared_ptr<const std::atomic<bool>> outdated) const {
  Plan stopgap = *this;
  stopgap.outdated_ = std::move(outdated);
  return stopgap;
}

void Plan::run(const Operands& operands, std::span<std::byte> workspace,
               const Context& context) const {
  for (const Operand operand : kOperands) {
    const void* const pointer = member(operands, operand);
    const int alignment = layout_of(problem_, operand).alignment;
    if (pointer != nullptr && alignment_of(pointer) >= alignment) continue;
    if (view(problem_, operand).elements() == 0) continue;
    if (pointer == nullptr) reject(to_string(operand), "a pointer", "null");
    reject(to_string(operand), concat("an address aligned to ", alignment, " bytes"), pointer);
  }
  if (workspace.size() < workspace_size()) {
    reject("workspace", concat(workspace_size(), " bytes"), workspace.size());
  }
  if (workspace_size() > 0 &&
      reinterpret_cast<std::uintptr_t>(workspace.data()) % kWorkspaceAlignment != 0) {
    reject("workspace", concat("an address aligned to ", kWorkspaceAlignment, " bytes"),
           static_cast<const void*>(workspace.data()));
  }
  if (context.threads < 0) reject("threads", "at least 0", context.threads);
  executable_.run(operands, workspace.data(), context);
}

}  // namespace faltung
