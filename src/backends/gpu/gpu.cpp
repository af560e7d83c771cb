#include "backends/gpu/gpu.hpp"

#include "backends/gpu/cudnn/solver.hpp"
#include "backends/gpu/runtime/execute.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu {

Backend& backend(int index) { return Gpu::at(index); }

std::vector<Solver> solvers() {
  std::vector<Solver> list;
  list.reserve(kOwnSolvers.size() + 1);
  for (const OwnSolver& own : kOwnSolvers) {
    list.push_back(
        {own.name, own.kind, Device::Kind::cuda, std::bind_front(offer_programs, own.propose)});
  }
  list.push_back({"cuda.cudnn", Solver::Kind::vendor, Device::Kind::cuda, cudnn::offer});
  return list;
}

}  // namespace faltung::gpu
