#include "faltung/planner.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

void check_offsets(const Problem& problem, const Operands& operands) {
  const std::span offsets(static_cast<const std::int32_t*>(operands.segments),
                          problem.segments + 1);
  const int64_t length = problem.axes.at(sequence_axis(problem)).in;
  if (offsets.front() != 0 || offsets.back() != length) {
    reject("segments", concat("offsets from 0 to x's length, ", length),
           concat(offsets.front(), " to ", offsets.back()));
  }
  if (const auto drop = std::ranges::is_sorted_until(offsets); drop != offsets.end()) {
    reject("segments", "offsets that never fall", concat(*drop, " after ", drop[-1]));
  }
}

}  // namespace

Plan::Plan(const Problem& problem, Device device, const Candidate& candidate, Executable executable)
    : problem_(problem),
      device_(device),
      recipe_(candidate.recipe),
      traits_(candidate.traits),
      executable_(std::move(executable)) {
  for (const Operand operand : kOperands) {
    alignments_.push_back(has_elements(problem, operand) ? layout_of(problem, operand).alignment
                                                         : 0);
  }
}

Plan Plan::until(std::shared_ptr<const std::atomic<bool>> outdated) const {
  Plan stopgap = *this;
  stopgap.outdated_ = std::move(outdated);
  return stopgap;
}

void Plan::run(const Operands& operands, std::span<std::byte> workspace,
               const Context& context) const {
  for (const Operand operand : kOperands) {
    const int alignment = alignments_[static_cast<std::size_t>(operand)];
    if (alignment == 0) continue;
    const void* const pointer = member(operands, operand);
    if (pointer != nullptr && alignment_of(pointer) >= alignment) continue;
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
  if (problem_.segments > 0 && device_ == Device::cpu()) check_offsets(problem_, operands);
  executable_.run(operands, workspace.data(), context);
}

}  // namespace faltung
