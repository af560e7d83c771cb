#include "api/call.hpp"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "core/backend.hpp"
#include "core/text.hpp"

namespace faltung {
namespace {

template <class Tensors>
using Field = std::pair<std::string_view, Tensor Tensors::*>;

template <class Tensors>
Tensors gather(const NamedTensors& named, std::initializer_list<Field<Tensors>> fields) {
  Tensors tensors;
  for (const auto& given : named) {
    const auto* field = std::find_if(fields.begin(), fields.end(),
                                     [&](const auto& each) { return each.first == given.first; });
    if (field == fields.end()) reject(given.first, "no such tensor in this operation", "one");
    tensors.*field->second = given.second;
  }
  return tensors;
}

}  // namespace

std::vector<Step> lower(Operation operation, const NamedTensors& tensors,
                        const ConvOptions& options) {
  if (operation == Operation::forward) {
    using T = ConvTensors;
    return lower(gather<T>(tensors, {{"x", &T::x}, {"w", &T::w}, {"bias", &T::bias}, {"y", &T::y}}),
                 options);
  }
  if (operation == Operation::backward) {
    using T = BackwardTensors;
    return lower(gather<T>(tensors, {{"x", &T::x},
                                     {"w", &T::w},
                                     {"dy", &T::dy},
                                     {"dx", &T::dx},
                                     {"dw", &T::dw},
                                     {"db", &T::db}}),
                 options);
  }
  using T = DoubleBackwardTensors;
  return lower(gather<T>(tensors, {{"x", &T::x},
                                   {"w", &T::w},
                                   {"dy", &T::dy},
                                   {"ddx", &T::ddx},
                                   {"ddw", &T::ddw},
                                   {"ddb", &T::ddb},
                                   {"ddy", &T::ddy},
                                   {"dx", &T::dx},
                                   {"dw", &T::dw}}),
               options);
}

Schedule schedule(std::span<const Step> steps, Device device, const Execution& execution) {
  Planner& planner = execution.planner != nullptr ? *execution.planner : Planner::global();
  std::vector<Problem> problems(steps.size());
  std::ranges::transform(steps, problems.begin(), &Step::problem);
  Schedule result{planner.plan(problems, device, execution.policy, execution.context)};
  for (const auto& plan : result.plans) {
    result.workspace_size = std::max(result.workspace_size, plan->workspace_size());
  }
  return result;
}

void run(std::span<const Step> steps, Device device, const Execution& execution) {
  const auto [plans, workspace_size] = schedule(steps, device, execution);
  const Buffer workspace(workspace_size, device, execution.context);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    plans[i]->run(steps[i].operands, workspace.bytes(), execution.context);
  }
}

}  // namespace faltung
