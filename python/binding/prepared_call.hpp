// A call whose checking and planning are done, and which then runs on bare addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "api/call.hpp"

namespace faltung::python {

class PreparedCall {
 public:
  PreparedCall(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
               const Execution& execution);

  /// `addresses` stand for the tensors that the call was made with, and come in their order. Each
  /// must be at least as aligned as the first time.
  void run(std::span<const std::uintptr_t> addresses, std::byte* workspace,
           const Context& context) const;

  [[nodiscard]] std::size_t workspace_size() const { return schedule_.workspace_size; }
  [[nodiscard]] std::vector<Plan> plans() const;

 private:
  /// For each part of a step, the index of the address that plays it.
  struct Slots {
    std::optional<std::size_t> x, w, y, bias;
  };

  Schedule schedule_;
  std::vector<Slots> slots_;
  std::size_t tensor_count_;
};

}  // namespace faltung::python
