// The CPU's solver list. A row here is all that tests, benchmarks and tuning need.
#include <algorithm>
#include <limits>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/kernels/kernels.hpp"
#include "backends/cpu/onednn.hpp"
#include "backends/cpu/reference.hpp"

namespace faltung::cpu {

std::vector<Solver> solvers() {
  using Kind = Solver::Kind;
  constexpr auto kCpu = Device::Kind::cpu;
  return {
      {"cpu.depthwise", Kind::own, kCpu, offer_depthwise},
      {"cpu.depthwise_weight", Kind::own, kCpu, offer_depthwise_weight},
      {"cpu.gemm", Kind::own, kCpu, offer_gemm},
      {"cpu.gemm_weight", Kind::own, kCpu, offer_gemm_weight},
      {"cpu.winograd", Kind::own, kCpu, offer_winograd},
      {"cpu.winograd_weight", Kind::own, kCpu, offer_winograd_weight},
#ifdef FALTUNG_ONEDNN
      {"cpu.onednn", Kind::vendor, kCpu, offer_onednn, 1, onednn_version},
#endif
      {"cpu.reference", Kind::own, kCpu, offer_reference},
      {"cpu.empty", Kind::empty, kCpu, offer_empty},
  };
}

double vendor_cost(Problem problem) {
  // The dearest bias, or else an adapter that takes it away would put the vendor first.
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
