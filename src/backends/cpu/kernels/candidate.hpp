// Turning a kernel's plan into a candidate for the planner.
#pragma once

#include <memory>
#include <string>

#include "faltung/solver.hpp"

namespace faltung::cpu {

/// Kernel<T> is made from `choice` once, when the candidate is built. T is the type of the sums.
/// It has `workspace_size()`, and a `run` like Executable's.
template <template <class> class Kernel, class Choice>
Candidate candidate_for(std::string recipe, DType dtype, double seconds, Choice choice) {
  const auto executable = [](auto kernel) {
    const auto run = [kernel](const Operands& operands, std::byte* workspace,
                              const Context& context) {
      kernel->run(operands, workspace, context);
    };
    return Executable{run, kernel->workspace_size()};
  };
  return {.recipe = std::move(recipe), .cost = seconds, .build = [=, choice = std::move(choice)] {
            if (dtype == DType::f64)
              return executable(std::make_shared<const Kernel<double>>(choice));
            return executable(std::make_shared<const Kernel<float>>(choice));
          }};
}

}  // namespace faltung::cpu
