// Turning a kernel's plan into a candidate for the planner.
#pragma once

#include <memory>
#include <string>

#include "backends/cpu/simd/processor.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "faltung/solver.hpp"

namespace faltung::cpu {

/// What every kernel's scheme starts from: a problem, as a stencil that is cut into tiles.
struct TiledProblem {
  TiledProblem(const Problem& problem, Stencil stencil)
      : problem(problem), stencil(std::move(stencil)) {}
  TiledProblem(const Request& request, Stencil stencil)
      : problem(request.problem),
        stencil(std::move(stencil)),
        runners_up(request.is_exhaustive ||
                   request.wanted_recipe.find(kTileOption) != std::string::npos) {}

  [[nodiscard]] int lanes() const { return processor.lanes(stencil.dtype); }

  Problem problem;
  Stencil stencil;
  bool runners_up = false;  ///< Whether more tilings than the best are to be offered.
  Processor processor = current_processor();
  Grid grid;
};

template <class Kernel>
Executable executable_of(const std::shared_ptr<const Kernel>& kernel) {
  const auto run = [kernel](const Operands& operands, std::byte* workspace,
                            const Context& context) { kernel->run(operands, workspace, context); };
  return {run, kernel->workspace_size()};
}

/// Kernel<T> is made from `scheme` once, when the candidate is built. T is the type of the sums.
/// It has `workspace_size()`, and a `run` like Executable's.
template <template <class> class Kernel, class Scheme>
Candidate candidate_for(const std::string& recipe, double seconds, const Scheme& scheme) {
  const auto build = [scheme] {
    return scheme.problem.dtype == DType::f64
               ? executable_of(std::make_shared<const Kernel<double>>(scheme))
               : executable_of(std::make_shared<const Kernel<float>>(scheme));
  };
  return {.recipe = recipe, .cost = seconds, .build = build};
}

}  // namespace faltung::cpu
