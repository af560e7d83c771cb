// The convolution functions: lower the call, plan every step, and only then run them.
#include "faltung/conv.hpp"

#include <algorithm>

#include "api/geometry.hpp"
#include "core/backend.hpp"

namespace faltung {
namespace {

void run(const std::vector<Step>& steps, Device device, const Execution& execution) {
  Planner& planner = execution.planner != nullptr ? *execution.planner : Planner::global();
  std::vector<std::shared_ptr<const Plan>> plans;
  std::size_t workspace_size = 0;
  for (const Step& step : steps) {
    plans.push_back(planner.plan(step.problem, device, execution.policy, execution.context));
    workspace_size = std::max(workspace_size, plans.back()->workspace_size());
  }
  const Buffer workspace(workspace_size, device, execution.context);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    plans[i]->run(steps[i].operands, workspace.bytes(), execution.context);
  }
}

}  // namespace

Dims conv_output_sizes(const Dims& x_sizes, const Dims& w_sizes, const ConvOptions& options) {
  return resolve_geometry({"x", x_sizes}, {"w", w_sizes}, options).output_sizes;
}

void conv(const ConvTensors& tensors, const ConvOptions& options, const Execution& execution) {
  run(lower(tensors, options), tensors.y.device, execution);
}

void conv_transpose(const ConvTensors& tensors, ConvOptions options, const Execution& execution) {
  options.transposed = true;
  conv(tensors, options, execution);
}

void conv_backward(const BackwardTensors& tensors, const ConvOptions& options,
                   const Execution& execution) {
  run(lower(tensors, options), tensors.dy.device, execution);
}

void conv_double_backward(const DoubleBackwardTensors& tensors, const ConvOptions& options,
                          const Execution& execution) {
  const Tensor& either = tensors.dx.given() ? tensors.dx : tensors.dw;
  const Tensor& output = tensors.ddy.given() ? tensors.ddy : either;
  run(lower(tensors, options), output.device, execution);
}

}  // namespace faltung
