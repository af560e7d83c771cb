#include "prepared_call.hpp"

#include <string_view>

#include "support/text.hpp"

namespace faltung::python {

PreparedCall::PreparedCall(Operation operation, const NamedTensors& tensors,
                           const ConvOptions& options, const Execution& execution)
    : tensor_count_(tensors.size()) {
  const auto slot = [&](std::string_view name) -> std::optional<std::size_t> {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].first == name) return i;
    }
    return std::nullopt;
  };
  const std::vector<Step> steps = lower(operation, tensors, options);
  if (steps.empty()) return;
  schedule_ = schedule(steps, tensors.front().second.device, execution);
  for (const Step& step : steps) {
    const auto& [x, w, y, bias] = step.names;
    slots_.push_back({slot(x), slot(w), slot(y), slot(bias)});
  }
}

void PreparedCall::run(std::span<const std::uintptr_t> addresses, std::byte* workspace,
                       const Context& context) const {
  if (addresses.size() != tensor_count_)
    reject("addresses", concat(tensor_count_), addresses.size());
  const auto at = [&](std::optional<std::size_t> slot) {
    return slot ? reinterpret_cast<void*>(addresses[*slot]) : nullptr;
  };
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const auto& [x, w, y, bias] = slots_[i];
    schedule_.plans[i]->run({at(x), at(w), at(y), at(bias)}, {workspace, workspace_size()},
                            context);
  }
}

std::vector<Plan> PreparedCall::plans() const {
  std::vector<Plan> plans;
  plans.reserve(schedule_.plans.size());
  for (const auto& plan : schedule_.plans) plans.push_back(*plan);
  return plans;
}

}  // namespace faltung::python
