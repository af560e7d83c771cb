// A call whose checking and planning are done, and which then runs on bare addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "faltung/faltung.hpp"

namespace faltung::python {

enum class Operation : std::uint8_t { forward, backward, double_backward };

/// The tensors of a call under the names that conv.hpp gives them, in an order of the caller's.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// faltung::lower for the operation's own set of tensors.
std::vector<Step> lower(Operation operation, const NamedTensors& tensors,
                        const ConvOptions& options);

class Call {
 public:
  Call(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
       const Execution& execution);

  /// `addresses` stand for the tensors that the call was made with, and come in their order. Each
  /// must be at least as aligned as the first time.
  void run(std::span<const std::uintptr_t> addresses, std::byte* workspace,
           const Context& context) const;

  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }
  [[nodiscard]] std::vector<Plan> plans() const;

 private:
  /// An index into the addresses, for a part that some tensor plays.
  using Slot = std::optional<std::size_t>;

  struct PlannedStep {
    std::shared_ptr<const Plan> plan;
    Slot x, w, y, bias;
  };

  std::vector<PlannedStep> steps_;
  std::size_t tensor_count_;
  std::size_t workspace_size_ = 0;
};

}  // namespace faltung::python
