#include "call.hpp"

#include <algorithm>
#include <string_view>

namespace faltung::python {
namespace {

std::optional<std::size_t> position(const NamedTensors& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  if (found == tensors.end()) return std::nullopt;
  return found - tensors.begin();
}

}  // namespace

std::vector<Step> lower(Operation operation, const NamedTensors& tensors,
                        const ConvOptions& options) {
  const auto get = [&](std::string_view name) {
    const auto index = position(tensors, name);
    return index ? tensors[*index].second : Tensor{};
  };
  if (operation == Operation::forward) {
    return lower(ConvTensors{.x = get("x"), .w = get("w"), .bias = get("bias"), .y = get("y")},
                 options);
  }
  if (operation == Operation::backward) {
    return lower(BackwardTensors{.x = get("x"),
                                 .w = get("w"),
                                 .dy = get("dy"),
                                 .dx = get("dx"),
                                 .dw = get("dw"),
                                 .db = get("db")},
                 options);
  }
  return lower(DoubleBackwardTensors{.x = get("x"),
                                     .w = get("w"),
                                     .dy = get("dy"),
                                     .ddx = get("ddx"),
                                     .ddw = get("ddw"),
                                     .ddb = get("ddb"),
                                     .ddy = get("ddy"),
                                     .dx = get("dx"),
                                     .dw = get("dw")},
               options);
}

Call::Call(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
           const Execution& execution)
    : tensor_count_(tensors.size()) {
  Planner& planner = execution.planner != nullptr ? *execution.planner : Planner::global();
  for (const Step& step : lower(operation, tensors, options)) {
    const Device device = tensors.front().second.device;
    auto plan = planner.plan(step.problem, device, execution.policy, execution.context);
    workspace_size_ = std::max(workspace_size_, plan->workspace_size());
    steps_.push_back({.plan = std::move(plan),
                      .x = position(tensors, step.names.x),
                      .w = position(tensors, step.names.w),
                      .y = position(tensors, step.names.y),
                      .bias = position(tensors, step.names.bias)});
  }
}

void Call::run(std::span<const std::uintptr_t> addresses, std::byte* workspace,
               const Context& context) const {
  if (addresses.size() != tensor_count_) {
    throw ArgumentError("addresses: expected " + std::to_string(tensor_count_) + ", got " +
                        std::to_string(addresses.size()));
  }
  const auto at = [&](Slot slot) {
    return slot ? reinterpret_cast<void*>(addresses[*slot]) : nullptr;
  };
  for (const PlannedStep& step : steps_) {
    step.plan->run({.x = at(step.x), .w = at(step.w), .y = at(step.y), .bias = at(step.bias)},
                   {workspace, workspace_size_}, context);
  }
}

std::vector<Plan> Call::plans() const {
  std::vector<Plan> plans;
  plans.reserve(steps_.size());
  for (const PlannedStep& step : steps_) plans.push_back(*step.plan);
  return plans;
}

}  // namespace faltung::python
