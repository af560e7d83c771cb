// One call of the forward, backward or double backward operation: the passes that it comes to, and
// their plans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "faltung/conv.hpp"

namespace faltung {

enum class Operation : std::uint8_t { forward, backward, double_backward };

/// The tensors that are given, under the names that conv.hpp has for them, in any order.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// Also throws ArgumentError for a tensor that has no part in the operation.
std::vector<Step> lower(Operation operation, const NamedTensors& tensors,
                        const ConvOptions& options);

/// An operation that has been checked and planned for tensors of given shapes. It is immutable, and
/// runs on any addresses. The C, C++ and Python interfaces all go through it.
class Call {
 public:
  /// Of the tensors' addresses it keeps only the alignment. It does not touch their elements.
  Call(Operation operation, NamedTensors tensors, const ConvOptions& options,
       const Execution& execution);

  /// One for each pass. They run one after another, and so share a workspace.
  [[nodiscard]] std::span<const std::shared_ptr<const Plan>> plans() const { return plans_; }
  [[nodiscard]] std::size_t workspace_size() const;

  /// Where these tensors lie, in the order that `run` takes. Throws ArgumentError unless they are
  /// like those that the call was made with, at least as aligned, and no output overlaps another.
  [[nodiscard]] std::vector<void*> addresses_of(const NamedTensors& tensors) const;

  /// `addresses` stand for the tensors that the call was made with, in their order. A caller that
  /// does not have them from `addresses_of` must know that they would pass its checks.
  void run(std::span<void* const> addresses, std::span<std::byte> workspace,
           const Context& context) const;

  /// The call with at most a quarter of the workspace, planned by estimate. Nothing if some pass
  /// cannot do with that.
  [[nodiscard]] std::optional<Call> with_less_workspace(Execution execution) const;

 private:
  /// For each operand of a pass, the index of the tensor that plays it.
  struct Roles {
    std::optional<std::size_t> x, w, y, bias;
  };
  /// What the passes ask of one tensor.
  struct Use {
    int alignment = 0;  ///< Zero if no pass touches it.
    bool written = false;
  };

  NamedTensors tensors_;
  std::vector<Use> uses_;
  std::vector<Roles> roles_;
  std::vector<std::shared_ptr<const Plan>> plans_;
};

/// Makes a call and runs it, in a workspace from the context's allocator. If there is no room for
/// that and the policy is not deterministic, it plans again with less, down to none.
void run_once(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
              const Execution& execution);

}  // namespace faltung
