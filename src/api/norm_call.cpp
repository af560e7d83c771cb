#include "api/norm_call.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "api/arguments.hpp"
#include "planner/norms/norms.hpp"
#include "problem/activation.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

std::optional<NormOperand> role_of(std::string_view name) {
  if (name.empty()) return std::nullopt;
  const auto* found =
      std::ranges::find(kNormOperands, name, [](NormOperand each) { return to_string(each); });
  if (found == kNormOperands.end()) reject(name, "no such tensor in a norm", "one");
  return *found;
}

/// As five axes, with no stride along an extent of one. A vector's axis is the channel.
View view_of(const Dims& sizes, const Dims& strides) {
  View shape{{1, 1, 1, 1, 1}};
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::size_t axis = sizes.size() == 1 ? 1 : i;
    shape.sizes.at(axis) = sizes[i];
    shape.strides.at(axis) = sizes[i] == 1 ? 0 : strides[i];
  }
  return shape;
}

/// From the tensor to the form in which the kernels take it.
Copy to_dense(const Tensor& tensor, NormOperand operand, Channels order) {
  const View given = view_of(tensor.sizes, tensor.strides);
  const Dims dense = dense_strides(tensor.sizes, is_like_x(operand) ? order : Channels::first);
  // Vectors are read one element at a time.
  const int alignment = alignment_of(tensor.data);
  const bool is_enough = !is_like_x(operand) && alignment >= size_of(tensor.dtype);
  return {.dtype = tensor.dtype,
          .sizes = given.sizes,
          .from = layout_with(given.strides, is_enough ? Layout::kFullAlignment : alignment),
          .to = layout_with(view_of(tensor.sizes, dense).strides)};
}

Dims sizes_of(const Norm& norm, NormOperand operand, const Dims& x_sizes) {
  if (is_like_x(operand)) return x_sizes;
  const bool is_matrix = operand >= NormOperand::mean && norm.statistics == Statistics::sample;
  if (operand >= NormOperand::moments)
    return is_matrix ? Dims{2, norm.batch, norm.channels} : Dims{2, norm.channels};
  return is_matrix ? Dims{norm.batch, norm.channels / norm.group_size} : Dims{norm.channels};
}

Norm lower(const NamedTensors& tensors, const NormOptions& options) {
  if (tensors.empty()) reject("x", "a tensor", "none");
  const auto& [first_name, first] = tensors.front();
  check_tensors({{first_name, &first}}, {});
  if (first.sizes.size() < 2 || !has_elements(first)) {
    reject(first_name, "some elements, along at least 2 axes", bracketed(first.sizes));
  }
  Norm norm{.backward = options.backward,
            .dtype = first.dtype,
            .batch = first.sizes[0],
            .channels = first.sizes[1],
            .positions = std::reduce(first.sizes.begin() + 2, first.sizes.end(), int64_t{1},
                                     std::multiplies()),
            .statistics = options.statistics,
            .group_size = options.group_size,
            .activation = canonical(options.activation)};
  if (norm.channels > 1 && norm.positions > 1 && first.strides[1] == 1) norm.order = Channels::last;
  for (const auto& [name, tensor] : tensors) {
    const std::optional<NormOperand> operand = role_of(name);
    if (!operand) continue;
    norm.operands |= bit(*operand);
    if (!is_like_x(*operand) && tensor.dtype == norm.dtype && size_of(norm.dtype) == 2) {
      norm.narrow |= bit(*operand);
    }
  }
  check(norm);

  for (const auto& [name, tensor] : tensors) {
    const std::optional<NormOperand> operand = role_of(name);
    if (!operand) continue;
    const Argument argument{name, &tensor};
    norm.writes(*operand) ? check_tensors({}, {argument}) : check_tensors({argument}, {});
    require_sizes({argument}, sizes_of(norm, *operand, first.sizes));
    require_kind(argument, norm.dtype_of(*operand), first.device);
  }
  return norm;
}

}  // namespace

std::optional<NormCall> NormCall::make(const NamedTensors& tensors, const NormOptions& options,
                                       const Policy& policy, const Context& context) {
  NormCall call;
  call.norm_ = lower(tensors, options);
  const Norm& norm = call.norm_;
  const Device device = tensors.front().second.device;
  Backend& backend = backend_of(device);
  const NormCandidate candidate = backend.offer_norm(norm);
  std::optional<NormFunction> run = build_norm(norm, candidate, device, policy, context);
  if (!run) return std::nullopt;
  call.run_ = *std::move(run);
  call.workspace_size_ = candidate.workspace_size;

  for (const auto& [name, tensor] : tensors) {
    const std::optional<NormOperand> operand = call.roles_.emplace_back(role_of(name));
    if (!operand) continue;
    Copy copy = to_dense(tensor, *operand, norm.order);
    if (copy.from == copy.to) continue;
    copy.from.alignment = alignment_of(tensor.data);
    Staged& staged = call.staged_.emplace_back(
        Staged{*operand, static_cast<std::size_t>(round_up(call.workspace_size_, 256))});
    call.workspace_size_ = staged.offset + norm.elements_of(*operand) * size_of(tensor.dtype);
    if (norm.reads(*operand)) staged.copy_in = backend.build_copy(copy);
    std::swap(copy.from, copy.to);
    if (norm.writes(*operand)) staged.copy_out = backend.build_copy(copy);
  }
  if (call.workspace_size_ > policy.max_workspace) {
    throw UnsupportedError(concat("it needs a workspace of ", call.workspace_size_, " bytes"));
  }
  call.recipe_ =
      call.staged_.empty() ? candidate.recipe : concat("relayout(", candidate.recipe, ')');
  return call;
}

void NormCall::run(Call::Addresses addresses, double momentum, double eps,
                   std::span<std::byte> workspace, const Context& context) const {
  NormOperands given{.momentum = momentum, .eps = eps};
  for (std::size_t i = 0; i < roles_.size(); ++i) {
    if (roles_[i]) given[*roles_[i]] = addresses[i];
  }
  NormOperands dense = given;
  for (const auto& [operand, offset, copy_in, copy_out] : staged_) {
    dense[operand] = &workspace[offset];
    if (copy_in) copy_in(given[operand], dense[operand], context);
  }
  run_(dense, workspace.data(), context);
  for (const auto& [operand, offset, copy_in, copy_out] : staged_) {
    if (copy_out) copy_out(dense[operand], given[operand], context);
  }
}

}  // namespace faltung
