// The CPU's solver list. A row here is all that tests, benchmarks and tuning need.
#include "backends/cpu/cpu.hpp"
#include "backends/cpu/reference.hpp"

namespace faltung::cpu {

Offer offer_empty(const Request& request);

std::vector<Solver> solvers() {
  using Kind = Solver::Kind;
  constexpr auto kCpu = Device::Kind::cpu;
  return {
      {"cpu.reference", Kind::own, kCpu, offer_reference},
      {"cpu.empty", Kind::empty, kCpu, offer_empty},
  };
}

}  // namespace faltung::cpu
