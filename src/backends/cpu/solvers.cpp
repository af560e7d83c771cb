// The CPU's solver list. A row here is all that tests, benchmarks and tuning need.
#include "backends/cpu/cpu.hpp"
#include "backends/cpu/kernels/kernels.hpp"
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
      {"cpu.reference", Kind::own, kCpu, offer_reference},
      {"cpu.empty", Kind::empty, kCpu, offer_empty},
  };
}

}  // namespace faltung::cpu
