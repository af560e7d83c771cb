// A call of any of the three operations, for interfaces that learn only at run time which it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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

/// A plan for each step of a call. They run one after another, and so share a workspace.
struct Schedule {
  std::vector<std::shared_ptr<const Plan>> plans;
  std::size_t workspace_size = 0;
};

Schedule schedule(std::span<const Step> steps, Device device, const Execution& execution);

/// Plans every step, and only then runs them. If there is no room for the workspace, it plans
/// again with less, down to none.
void run(std::span<const Step> steps, Device device, const Execution& execution);

}  // namespace faltung
