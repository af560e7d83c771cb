// The list of all solvers and adapters, and the planner that uses it.
#include "adapters/adapters.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/gpu/gpu.hpp"
#include "backends/metal/metal.hpp"
#include "faltung/planner.hpp"
#include "support/fork.hpp"

namespace faltung {

std::vector<Solver> default_solvers() {
  std::vector<Solver> solvers = cpu::solvers();
  for (Solver& solver : gpu::solvers()) solvers.push_back(std::move(solver));
  for (Solver& solver : metal::solvers()) solvers.push_back(std::move(solver));
  // An adapter may wrap those after it. It supports what it supplies itself, or hands on.
  using enum Feature;
  const std::vector linear{bias, bias_gradient, accumulate};
  const std::vector padded{bias, bias_gradient, accumulate, padding_modes};
  const std::vector fused{bias, bias_gradient, accumulate, padding_modes, residual, activation};
  const auto with = [](std::vector<Feature> features, std::initializer_list<Feature> more) {
    features.insert(features.end(), more);
    return features;
  };
  const std::vector finished{bias, padding_modes, residual, activation, segments, history};
  for (Solver adapter : {
           Solver{.name = "passes",
                  .offer = offer_passes,
                  .supports = with(finished, {backward, prologue})},
           Solver{.name = "prologue",
                  .offer = offer_separate_prologue,
                  .supports = with(fused, {moments, prologue})},
           Solver{.name = "moments",
                  .offer = offer_separate_moments,
                  .supports = with(finished, {next_history, moments, prologue})},
           Solver{.name = "next_history",
                  .offer = offer_next_history,
                  .supports = with(finished, {next_history})},
           Solver{.name = "epilogue", .offer = offer_separate_epilogue, .supports = finished},
           Solver{.name = "history",
                  .offer = offer_history,
                  .supports = with(padded, {activation, history})},
           Solver{.name = "join",
                  .offer = offer_join,
                  .supports = with(padded, {activation, segments, history})},
           Solver{.name = "pad", .offer = offer_pad, .supports = padded},
           Solver{.name = "split", .offer = offer_split, .supports = linear},
           Solver{.name = "align",
                  .offer = offer_align,
                  .supports = with(linear, {activation, segments, history, backward})},
           Solver{.name = "accumulate", .offer = offer_accumulate, .supports = linear},
           Solver{.name = "patches",
                  .offer = offer_patches,
                  .supports = with(linear, {residual, activation})},
           Solver{.name = "relayout", .offer = offer_relayout, .supports = fused},
           Solver{.name = "bias", .offer = offer_separate_bias, .supports = padded},
       }) {
    adapter.kind = Solver::Kind::adapter;
    solvers.push_back(std::move(adapter));
  }
  return solvers;
}

Planner& Planner::global() {
  // Never destroyed: at exit, the GPU libraries that its plans refer to may be gone already.
  return made_once([] { return Planner(default_solvers(), kDefaultCapacity, cache_folder()); });
}

}  // namespace faltung
