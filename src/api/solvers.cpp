// The list of all solvers and adapters, and the planner that uses it.
#include "adapters/adapters.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/gpu/gpu.hpp"
#include "faltung/planner.hpp"
#include "support/fork.hpp"

namespace faltung {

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

Planner& Planner::global() {
  // Never destroyed: at exit, the GPU libraries that its plans refer to may be gone already.
  return made_once([] { return Planner(default_solvers(), kDefaultCapacity, cache_folder()); });
}

}  // namespace faltung
