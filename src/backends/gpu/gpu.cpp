#include "backends/gpu/gpu.hpp"

#include "backends/gpu/cudnn/api.hpp"
#include "backends/gpu/cudnn/solver.hpp"
#include "backends/gpu/runtime/execute.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu {

Backend& backend(int index) { return Gpu::at(index); }

std::vector<Solver> solvers() {
  std::vector<Solver> list;
  list.reserve(kOwnSolvers.size() + 1);
  for (const OwnSolver& own : kOwnSolvers) {
    list.push_back({.name = own.name,
                    .kind = own.kind,
                    .device = Device::Kind::cuda,
                    .offer = std::bind_front(offer_programs, own.propose),
                    .library = compiler_version});
  }
  list.push_back({.name = "cuda.cudnn",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::cuda,
                  .offer = cudnn::offer,
                  .library = cudnn::version});
  return list;
}

}  // namespace faltung::gpu
