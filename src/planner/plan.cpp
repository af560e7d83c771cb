#include <algorithm>

#include "faltung/planner.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

void check_pointer(std::string_view name, const void* pointer, const View& shape, int alignment) {
  if (shape.elements() == 0) return;
  if (pointer == nullptr) reject(name, "a pointer", "null");
  if (alignment_of(pointer) < alignment) {
    reject(name, concat("an address aligned to ", alignment, " bytes"), pointer);
  }
}

}  // namespace

Plan::Plan(const Problem& problem, Device device, const Candidate& candidate, Executable executable)
    : problem_(problem),
      device_(device),
      recipe_(candidate.recipe),
      traits_(candidate.traits),
      executable_(std::move(executable)) {}

void Plan::run(const Operands& operands, std::span<std::byte> workspace,
               const Context& context) const {
  for (const Operand operand : kOperands) {
    check_pointer(to_string(operand), member(operands, operand), view(problem_, operand),
                  member(problem_, operand).alignment);
  }
  check_pointer("bias", operands.bias, bias_view(problem_),
                std::min(problem_.bias_alignment, size_of(problem_.dtype)));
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
