// The solver `planar`: channels-first layers on sm_90a, at any stride, as an implicit GEMM that
// transposes nothing. config.hpp says how a convolution becomes a product.
//
// Blocks are persistent. A producer warpgroup brings rows of the source into shared memory, and
// consumer warpgroups pick their operands from those. Wide layers are bound by the tensor cores,
// and those with under 64 columns by shared memory.
#include "backends/gpu/families/gemm_planar/schedules.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu {
namespace planar {
namespace {

template <class Kind>
ProgramOffer offer(const Problem& problem, const Hardware& hardware, const Recipe& wanted) {
  return shortlist_among<Kind>(
      [&](const Visit<Kind>& visit) { for_each_schedule(problem, hardware, wanted, visit); },
      wanted, [&](const Kind& schedule) { return program_of(problem, schedule); });
}

}  // namespace
}  // namespace planar

ProgramOffer offer_gemm_planar(const Problem& problem, const Hardware& hardware,
                               const Recipe& wanted) {
  using namespace planar;
  if (hardware.capability != 90) return ProgramOffer::decline("it needs sm_90a");
  const Problem merged = with_merged_axes(problem);
  const bool is_weight_pass = problem.pass == Pass::weight;
  std::string reason = refusal(merged);
  if (reason.empty())
    reason = is_weight_pass ? weight_grad_refusal(merged) : forward_refusal(merged);
  if (!reason.empty()) return ProgramOffer::decline(reason);
  return is_weight_pass ? offer<GradSchedule>(merged, hardware, wanted)
                        : offer<ForwardSchedule>(merged, hardware, wanted);
}

}  // namespace faltung::gpu
