#include "api/call.hpp"

#include <algorithm>
#include <optional>
#include <string_view>

#include "api/arguments.hpp"
#include "api/fields.hpp"
#include "backends/backend.hpp"
#include "backends/gpu/gpu.hpp"
#include "planner/apart.hpp"
#include "planner/key.hpp"
#include "problem/backward.hpp"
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
    : tensors_(std::move(tensors)),
      policy_(execution.policy),
      planner_(execution.planner != nullptr ? execution.planner : &Planner::global()),
      uses_(tensors_.size()) {
  std::vector<Problem> problems;
  for (const Step& step : lower(operation, tensors_, options)) {
    problems.push_back(step.problem);
    Roles& roles = roles_.emplace_back();
    for (const Operand operand : kOperands) {
      const std::optional<std::size_t> index = index_of(tensors_, member(step.names, operand));
      if (!index) continue;
      roles[static_cast<std::size_t>(operand)] = index;
      Use& use = uses_[*index];
      use.alignment = std::max(use.alignment, layout_of(step.problem, operand).alignment);
      use.written |= is_written(step.problem, operand);
    }
  }
  if (problems.empty()) return;
  const Device device = tensors_.front().second.device;
  const std::optional<Problem> rival =
      operation == Operation::backward ? rival_of(problems) : std::nullopt;
  if (rival) problems.push_back(*rival);
  plans_ = planner_->plan(problems, device, policy_, execution.context);
  if (!rival) return;
  rival_ = plans_.back();
  plans_.pop_back();
  if (!runs_apart(*rival_)) fuse(std::exchange(rival_, nullptr));
}

std::optional<Problem> Call::rival_of(std::span<const Problem> problems) const {
  const Device device = tensors_.front().second.device;
  const bool is_gpu = device.kind == Device::Kind::cuda || device.kind == Device::Kind::hip;
  if (!is_gpu || problems.size() != 2) return {};
  const std::optional<Problem> backward = backward_of(problems[0], problems[1]);
  const bool may_win = backward && gpu::has_one_kernel_for(*backward) &&
                       races_its_passes(PlanKey::of(*backward, device, policy_, 0));
  return may_win ? backward : std::nullopt;
}

void Call::fuse(std::shared_ptr<const Plan> backward) {
  using enum Operand;
  const auto at = [](Roles& roles, Operand operand) -> auto& {
    return roles[static_cast<std::size_t>(operand)];
  };
  Roles& data = roles_[0];
  Roles& weight = roles_[1];
  at(data, dx) = std::exchange(at(data, x), at(weight, x));
  at(data, dw) = at(weight, w);
  at(data, db) = at(weight, bias);
  at(data, primal).reset();
  roles_.pop_back();
  plans_ = {std::move(backward)};
}

bool Call::is_stale(const std::function<void*()>& stream) const {
  if (!is_in_background(policy_) || plans_.empty()) return false;
  if (std::ranges::any_of(plans_, &Plan::is_outdated) || (rival_ && rival_->is_outdated()))
    return true;
  const Device device = plans_.front()->device();
  const bool has_stopgap =
      std::ranges::any_of(plans_, &Plan::is_stopgap) || (rival_ && rival_->is_stopgap());
  const bool wants_turn = planner_->wants_turn(device);
  if (!has_stopgap && !wants_turn) return false;
  return backend_of(device).is_capturing({.stream = stream()}) ? has_stopgap : wants_turn;
}

std::size_t Call::workspace_size() const {
  std::size_t size = 0;
  for (const auto& plan : plans_) size = std::max(size, plan->workspace_size());
  return size;
}

void Call::check(Addresses addresses) const {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const auto& [name, tensor] = tensors_[i];
    if (uses_[i].alignment == 0 || !has_elements(tensor)) continue;
    if (addresses[i] == nullptr) reject(name, "a pointer to its elements", "null");
    if (alignment_of(addresses[i]) < uses_[i].alignment) {
      reject(name, concat("an address aligned to ", uses_[i].alignment, " bytes"), addresses[i]);
    }
    for (std::size_t j = 0; uses_[i].written && j < tensors_.size(); ++j) {
      require_apart({name, &tensor}, addresses[i], {tensors_[j].first, &tensors_[j].second},
                    addresses[j]);
    }
  }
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
  }
  check(addresses);
  return addresses;
}

void Call::run(Addresses addresses, std::span<std::byte> workspace, const Context& context) const {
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
  for (std::size_t i = 0; i < plans_.size(); ++i) {
    Operands operands;
    for (const Operand operand : kOperands) {
      if (const auto index = roles_[i][static_cast<std::size_t>(operand)]) {
        member(operands, operand) = addresses[*index];
      }
    }
    plans_[i]->run(operands, workspace, context);
  }
}

void Call::run(Addresses addresses, const Context& context) const {
  if (workspace_size() == 0) return run(addresses, {}, context);
  std::optional<Buffer> workspace;
  try {
    workspace.emplace(workspace_size(), plans_.front()->device(), context);
  } catch (const OutOfMemoryError&) {
    // Under `deterministic`, another plan would give other bits.
    const auto lean = policy_.deterministic ? std::nullopt : with_less_workspace(context);
    if (!lean) throw;
    return lean->run(addresses, context);
  }
  run(addresses, workspace->bytes(), context);
}

std::optional<Call> Call::with_less_workspace(const Context& context) const try {
  Call lean = *this;
  lean.policy_.search = Search::estimate;
  lean.policy_.max_workspace = workspace_size() / 4;
  for (auto& plan : lean.plans_) {
    if (plan->workspace_size() <= lean.policy_.max_workspace) continue;
    plan = planner_->plan(plan->problem(), plan->device(), lean.policy_, context);
  }
  return lean;
} catch (const UnsupportedError&) {
  return std::nullopt;
}

}  // namespace faltung
