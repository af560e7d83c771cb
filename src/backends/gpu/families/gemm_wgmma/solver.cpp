// The solver `wgmma`: channels-last dense and grouped layers on sm_90a, as an implicit GEMM whose
// operands both stay in shared memory. config.hpp says how a convolution becomes a product.
//
// Blocks are persistent. A producer warpgroup has the TMA copy boxes, and consumer warpgroups
// multiply. Wide layers are bound by the tensor cores, and pointwise and narrow ones by global
// memory.
#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu {
namespace wgmma {
namespace {

template <class Kind>
ProgramOffer offer(const Layer& layer, const Hardware& hardware, const Recipe& wanted) {
  return shortlist_among<Kind>(
      [&](const Visit<Kind>& visit) { for_each_schedule(layer, hardware, wanted, visit); }, wanted,
      [&](const Kind& schedule) { return program_of(layer, schedule); });
}

}  // namespace

}  // namespace wgmma

ProgramOffer offer_gemm_wgmma(const Problem& problem, const Hardware& hardware,
                              const Recipe& wanted) {
  using namespace wgmma;
  if (hardware.capability != 90) return ProgramOffer::decline("it needs sm_90a");
  const Layer layer(with_merged_axes(problem));
  if (std::string reason = layer.refusal(); !reason.empty()) return ProgramOffer::decline(reason);
  return problem.pass == Pass::weight ? offer<GradSchedule>(layer, hardware, wanted)
                                      : offer<ForwardSchedule>(layer, hardware, wanted);
}

}  // namespace faltung::gpu
