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
#include "problem/operands.hpp"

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
  /// Of a tensor's address it takes only the alignment, and null stands for the full one.
  Call(Operation operation, NamedTensors tensors, const ConvOptions& options,
       const Execution& execution);

  /// One for each pass. They run one after another, and so share a workspace.
  [[nodiscard]] std::span<const std::shared_ptr<const Plan>> plans() const { return plans_; }
  [[nodiscard]] std::size_t workspace_size() const;
  /// Whether it should be made anew before it runs: background tuning has a better plan or wants a
  /// turn, or a stopgap would be captured into a graph. The stream is seldom asked for.
  [[nodiscard]] bool is_stale(const std::function<void*()>& stream) const;

  /// One for each tensor that the call was made with, in their order.
  using Addresses = std::span<void* const>;

  /// Throws ArgumentError if an address is null or less aligned than was planned for, or if an
  /// output overlaps another tensor. `run` takes that for granted, as fresh outputs allow.
  void check(Addresses addresses) const;
  /// The checked addresses of these tensors, which must be like those that the call was made with.
  [[nodiscard]] std::vector<void*> addresses_of(const NamedTensors& tensors) const;

  void run(Addresses addresses, std::span<std::byte> workspace, const Context& context) const;
  /// Runs in a workspace from the context's allocator. If there is no room for that and the policy
  /// is not deterministic, it plans again by estimate with less, down to none.
  void run(Addresses addresses, const Context& context) const;

 private:
  /// For each operand of a pass, the index of the tensor that plays it.
  using Roles = std::array<std::optional<std::size_t>, kOperands.size()>;
  /// What the passes ask of one tensor.
  struct Use {
    int alignment = 0;  ///< Zero if no pass touches it.
    bool written = false;
  };

  /// If the steps are both gradients and one kernel might do them quicker, the problem for that.
  [[nodiscard]] std::optional<Problem> rival_of(std::span<const Problem> problems) const;
  /// Takes the plan for that problem in place of the two.
  void fuse(std::shared_ptr<const Plan> backward);

  /// With at most a quarter of the workspace. Nothing if some pass cannot do with that.
  [[nodiscard]] std::optional<Call> with_less_workspace(const Context& context) const;

  NamedTensors tensors_;
  Policy policy_;
  Planner* planner_;
  std::vector<Use> uses_;
  std::vector<Roles> roles_;
  std::vector<std::shared_ptr<const Plan>> plans_;
  /// The rival's plan, if that only runs the other two. It may be a stopgap while they are not.
  std::shared_ptr<const Plan> rival_;
};

}  // namespace faltung
