#include "backends/cpu/passes/weight_pass.hpp"

namespace faltung::cpu {

WeightLayouts::WeightLayouts(WeightScheme chosen)
    : scheme(std::move(chosen)),
      x(scheme.stencil, scheme.x, scheme.grid.tile),
      y(reading_target(scheme.stencil), scheme.y, swap_channels(scheme.grid.tile)),
      sums(scheme.stencil, scheme.sums, scheme.grid.tile) {}

std::vector<Candidate> weight_candidates(WeightScheme scheme, const WeightKernel& kernel) {
  constexpr double kRegionCycles = 400;
  const Stencil& stencil = scheme.stencil;
  const Stencil reader = reading_target(stencil);
  const SourceModel x(stencil, scheme.x);
  const SourceModel y(reader, scheme.y);

  const bool has_bias_pass = scheme.problem.bias != Bias::none && !scheme.sums_bias();
  std::vector<Candidate> candidates;
  for (const bool split : {true, false}) {
    const auto splits = [&](const Grid& grid) { return split ? SplitSum::splits_for(grid) : 1; };
    const auto model = [&](const Grid& grid) {
      const Nest of_y = swap_channels(grid.tile);
      const WeightLayout sums(stencil, scheme.sums, grid.tile);
      return SplitSum::estimate(
          grid, splits(grid),
          {.region_cycles =
               kRegionCycles + x.cycles(grid.tile) + y.cycles(of_y) + kernel.cycles(grid),
           .store_cycles = sums.transfer(grid.tile).cycles(stencil.dtype),
           .partial_bytes = static_cast<double>(sums.elements()) * stencil.sum_bytes(),
           .other_bytes = x.bytes(grid.tile) + y.bytes(of_y)});
    };
    std::string recipe = kernel.recipe;
    if (!split) recipe += recipe.empty() ? "unsplit" : ",unsplit";
    const auto tilings = list_tilings(stencil.extents, kernel.granules, model, scheme.runners_up);
    const auto bias_pass =
        has_bias_pass ? std::optional(bias_gradient(scheme.problem, split)) : std::nullopt;
    for (const Tiling& tiling : tilings) {
      scheme.grid = tiling.grid;
      scheme.splits = splits(tiling.grid);
      Candidate candidate = kernel.candidate(recipe + tiling.option, tiling.seconds, scheme);
      if (bias_pass) candidate = followed_by(candidate, *bias_pass);
      candidates.push_back(std::move(candidate));
    }
    if (splits(tilings.front().grid) == 1 && !has_bias_pass) break;
  }
  return candidates;
}

}  // namespace faltung::cpu
