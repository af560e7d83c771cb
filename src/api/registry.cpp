// The one place that knows every backend and adapter.
#include "adapters/adapters.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/gpu/gpu.hpp"
#include "core/backend.hpp"
#include "core/text.hpp"

namespace faltung {

Backend& backend_of(Device device) {
  if (device.kind != Device::Kind::cpu) return gpu::backend(device);
  if (device != Device::cpu()) reject("device", "index 0 for the CPU", device.index);
  return cpu::backend();
}

std::vector<Solver> default_solvers() {
  std::vector<Solver> solvers = cpu::solvers();
  for (Solver& solver : gpu::solvers()) solvers.push_back(std::move(solver));
  // An adapter may wrap those after it.
  solvers.push_back({.name = "split", .kind = Solver::Kind::adapter, .offer = offer_split});
  solvers.push_back({.name = "align", .kind = Solver::Kind::adapter, .offer = offer_align});
  solvers.push_back({.name = "relayout", .kind = Solver::Kind::adapter, .offer = offer_relayout});
  solvers.push_back({.name = "bias", .kind = Solver::Kind::adapter, .offer = offer_separate_bias});
  return solvers;
}

}  // namespace faltung
