#include "api/call.hpp"

#include <algorithm>
#include <optional>
#include <string_view>

#include "api/arguments.hpp"
#include "api/fields.hpp"
#include "backends/backend.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

template <class Tensors>
Tensors gather(const NamedTensors& named) {
  Tensors tensors;
  for (const auto& [name, tensor] : named) {
    const auto& fields = kFields<Tensors>;
    const auto field = std::ranges::find(fields, name, &Field<Tensors>::name);
    if (field == fields.end()) reject(name, "no such tensor in this operation", "one");
    tensors.*field->member = tensor;
  }
  return tensors;
}

Planner& planner_of(const Execution& execution) {
  return execution.planner != nullptr ? *execution.planner : Planner::global();
}

std::optional<std::size_t> index_of(const NamedTensors& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  return found == tensors.end() ? std::nullopt
                                : std::optional<std::size_t>(found - tensors.begin());
}

/// The stride of an axis with one element means nothing, and no stride of an empty tensor does.
bool is_like(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.device != b.device || a.sizes != b.sizes) return false;
  for (std::size_t i = 0; i < a.sizes.size() && has_elements(a); ++i) {
    if (a.sizes[i] > 1 && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

std::string describe(const Tensor& tensor) {
  return concat(to_string(tensor.dtype), " of sizes ", bracketed(tensor.sizes), " and strides ",
                bracketed(tensor.strides), " on ", to_string(tensor.device));
}

}  // namespace

std::vector<Step> lower(Operation operation, const NamedTensors& tensors,
                        const ConvOptions& options) {
  if (operation == Operation::forward) return lower(gather<ConvTensors>(tensors), options);
  if (operation == Operation::backward) return lower(gather<BackwardTensors>(tensors), options);
  return lower(gather<DoubleBackwardTensors>(tensors), options);
}

Call::Call(Operation operation, NamedTensors tensors, const ConvOptions& options,
           const Execution& execution)
    : tensors_(std::move(tensors)), uses_(tensors_.size()) {
  std::vector<Problem> problems;
  for (const Step& step : lower(operation, tensors_, options)) {
    const Problem& problem = problems.emplace_back(step.problem);
    const auto use = [&](std::string_view name, int alignment, bool written) {
      const std::optional<std::size_t> index = index_of(tensors_, name);
      if (!index) return index;
      uses_[*index].alignment = std::max(uses_[*index].alignment, alignment);
      uses_[*index].written |= written;
      return index;
    };
    Roles& roles = roles_.emplace_back();
    for (const Operand operand : kOperands) {
      member(roles, operand) = use(member(step.names, operand), member(problem, operand).alignment,
                                   operand == written(problem));
    }
    roles.bias = use(step.names.bias, std::min(problem.bias_alignment, size_of(problem.dtype)),
                     problem.pass == Pass::weight);
  }
  if (problems.empty()) return;
  plans_ = planner_of(execution).plan(problems, tensors_.front().second.device, execution.policy,
                                      execution.context);
}

std::size_t Call::workspace_size() const {
  std::size_t size = 0;
  for (const auto& plan : plans_) size = std::max(size, plan->workspace_size());
  return size;
}

std::vector<void*> Call::addresses_of(const NamedTensors& tensors) const {
  std::vector<void*> addresses(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const std::string& name = tensors_[i].first;
    if (uses_[i].alignment > 0 && !index_of(tensors, name)) reject(name, "a tensor", "none");
  }
  for (const auto& [name, tensor] : tensors) {
    const std::optional<std::size_t> index = index_of(tensors_, name);
    if (!index) reject(name, "no tensor, as when the plan was made", "one");
    const Tensor& planned = tensors_[*index].second;
    if (!is_like(tensor, planned)) reject(name, describe(planned), describe(tensor));
    addresses[*index] = tensor.data;
    if (!has_elements(tensor)) continue;
    if (tensor.data == nullptr) reject(name, "a pointer to its elements", "null");
    if (const int wanted = uses_[*index].alignment; alignment_of(tensor.data) < wanted) {
      reject(name, concat("an address aligned to ", wanted, " bytes"), tensor.data);
    }
  }
  for (const auto& [name, tensor] : tensors) {
    if (!uses_[*index_of(tensors_, name)].written) continue;
    for (const auto& [other_name, other] : tensors)
      require_apart({name, &tensor}, {other_name, &other});
  }
  return addresses;
}

void Call::run(std::span<void* const> addresses, std::span<std::byte> workspace,
               const Context& context) const {
  if (addresses.size() != tensors_.size()) {
    reject("addresses", concat(tensors_.size()), addresses.size());
  }
  // Each plan checks its own share too, but by then an earlier one may have written its output.
  const std::size_t needed = workspace_size();
  const auto start = reinterpret_cast<std::uintptr_t>(workspace.data());
  if (needed > 0 && (workspace.size() < needed || start == 0 || start % kWorkspaceAlignment != 0)) {
    reject("workspace", concat(needed, " bytes, aligned to ", kWorkspaceAlignment),
           concat(workspace.size(), " at ", static_cast<void*>(workspace.data())));
  }
  const auto at = [&](std::optional<std::size_t> index) {
    return index ? addresses[*index] : nullptr;
  };
  for (std::size_t i = 0; i < plans_.size(); ++i) {
    const auto& [x, w, y, bias] = roles_[i];
    plans_[i]->run({at(x), at(w), at(y), at(bias)}, workspace, context);
  }
}

std::optional<Call> Call::with_less_workspace(Execution execution) const try {
  execution.policy.search = Search::estimate;
  execution.policy.max_workspace = workspace_size() / 4;
  Call lean = *this;
  for (auto& plan : lean.plans_) {
    if (plan->workspace_size() <= execution.policy.max_workspace) continue;
    plan = planner_of(execution).plan(plan->problem(), plan->device(), execution.policy,
                                      execution.context);
  }
  return lean;
} catch (const UnsupportedError&) {
  return std::nullopt;
}

void run_once(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
              const Execution& execution) {
  Call call(operation, tensors, options, execution);
  if (call.plans().empty()) return;
  std::optional<Buffer> workspace;
  while (!workspace) {
    try {
      workspace.emplace(call.workspace_size(), tensors.front().second.device, execution.context);
    } catch (const OutOfMemoryError&) {
      if (execution.policy.deterministic) throw;  // Another plan would give other bits.
      std::optional<Call> lean = call.with_less_workspace(execution);
      if (!lean) throw;
      call = *std::move(lean);
    }
  }
  std::vector<void*> addresses(tensors.size());
  std::ranges::transform(tensors, addresses.begin(),
                         [](const auto& each) { return each.second.data; });
  call.run(addresses, workspace->bytes(), execution.context);
}

}  // namespace faltung
