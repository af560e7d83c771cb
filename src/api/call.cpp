#include "api/call.hpp"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "backends/backend.hpp"
#include "support/text.hpp"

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

/// Plans anew, by estimate, the steps that need over a quarter of the workspace. Nothing if one of
/// them cannot do with less.
std::optional<Schedule> with_less_workspace(Schedule chosen, std::span<const Step> steps,
                                            Device device, Execution execution) try {
  execution.policy.search = Search::estimate;
  execution.policy.max_workspace = std::exchange(chosen.workspace_size, 0) / 4;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (chosen.plans[i]->workspace_size() > execution.policy.max_workspace) {
      chosen.plans[i] = schedule(steps.subspan(i, 1), device, execution).plans.front();
    }
    chosen.workspace_size = std::max(chosen.workspace_size, chosen.plans[i]->workspace_size());
  }
  return chosen;
} catch (const UnsupportedError&) {
  return std::nullopt;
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
  Schedule chosen = schedule(steps, device, execution);
  std::optional<Buffer> workspace;
  while (!workspace) {
    try {
      workspace.emplace(chosen.workspace_size, device, execution.context);
    } catch (const OutOfMemoryError&) {
      if (execution.policy.deterministic) throw;  // Another plan would give other bits.
      std::optional<Schedule> frugal = with_less_workspace(chosen, steps, device, execution);
      if (!frugal) throw;
      chosen = *std::move(frugal);
    }
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    chosen.plans[i]->run(steps[i].operands, workspace->bytes(), execution.context);
  }
}

}  // namespace faltung
