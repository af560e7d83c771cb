// The CPU's solver list. A row here is all that tests, benchmarks and tuning need.
#include <algorithm>
#include <limits>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/passes/tile_variants.hpp"
#include "backends/cpu/reference.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/vendors/onednn.hpp"

namespace faltung::cpu {

std::vector<Solver> solvers() {
  using Kind = Solver::Kind;
  using enum Feature;
  const std::vector forward{bias, accumulate, padding_modes, residual, activation};
  const std::vector weight{bias_gradient, accumulate, padding_modes};
  std::vector<Solver> list{
      {.name = "cpu.depthwise", .offer = with_tile_variants(offer_depthwise), .supports = forward},
      {.name = "cpu.depthwise_weight",
       .offer = with_tile_variants(offer_depthwise_weight),
       .supports = weight},
      {.name = "cpu.causal",
       .offer = offer_causal,
       .supports = {bias, bias_gradient, activation, segments, history, backward}},
      {.name = "cpu.gemm", .offer = with_tile_variants(offer_gemm), .supports = forward},
      {.name = "cpu.gemm_weight",
       .offer = with_tile_variants(offer_gemm_weight),
       .supports = weight},
      // Winograd starts again by plain sums on meeting a NaN, and could not take back what it
      // added.
      {.name = "cpu.winograd", .offer = offer_winograd, .supports = {bias}},
      {.name = "cpu.winograd_weight", .offer = offer_winograd_weight, .supports = {bias_gradient}},
#ifdef FALTUNG_ONEDNN
      {.name = "cpu.onednn",
       .kind = Kind::vendor,
       .offer = offer_onednn,
       .library = onednn_version,
       .supports = {bias, bias_gradient}},
#endif
      {.name = "cpu.reference",
       .offer = offer_reference,
       .supports = {bias, bias_gradient, accumulate, padding_modes, residual, activation, segments,
                    history, next_history, backward, moments, prologue}},
      {.name = "cpu.empty",
       .kind = Kind::empty,
       .offer = offer_empty,
       .supports = {bias, bias_gradient, accumulate}},
  };
  for (Solver& solver : list) solver.device = Device::Kind::cpu;
  return list;
}

double vendor_cost(Problem problem) {
  // Own kernels are priced with the bias gradient that costs them most. Otherwise the bias adapter
  // around a vendor's kernel would look cheaper than an own kernel that sums the bias itself.
  if (problem.pass == Pass::weight) problem.bias = Bias::x;
  double least = std::numeric_limits<double>::max();
  for (const Solver& solver : solvers()) {
    if (solver.kind != Solver::Kind::own) continue;
    for (const Candidate& candidate : solver.offer({problem}).candidates) {
      if (!candidate.traits.transform) least = std::min(least, candidate.cost);
    }
  }
  return 1.05 * least;
}

}  // namespace faltung::cpu
