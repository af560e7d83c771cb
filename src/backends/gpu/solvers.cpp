#include "backends/gpu/gpu.hpp"

#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "backends/gpu/vendors/cublaslt/api.hpp"
#include "backends/gpu/vendors/cublaslt/solver.hpp"
#include "backends/gpu/vendors/cudnn/api.hpp"
#include "backends/gpu/vendors/cudnn/solver.hpp"
#include "backends/gpu/vendors/miopen/solver.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

void add_own_solvers(std::vector<Solver>& list, Device::Kind device, std::string_view prefix) {
  for (const OwnSolver& own : kOwnSolvers) {
    list.push_back({.name = concat(prefix, '.', own.name),
                    .kind = own.kind,
                    .device = device,
                    .offer = std::bind_front(offer_candidates, own),
                    .revision = own.revision,
                    .library = [device] { return compiler_version(device); }});
  }
}

}  // namespace

Backend& backend(Device device) { return Gpu::at(device); }

int device_count(Device::Kind kind) { return driver_for(kind).device_count(); }

std::vector<Solver> solvers() {
  std::vector<Solver> list;
  add_own_solvers(list, Device::Kind::cuda, "cuda");
  list.push_back({.name = "cuda.cublaslt",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::cuda,
                  .offer = cublaslt::offer,
                  .library = cublaslt::version});
  list.push_back({.name = "cuda.cudnn",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::cuda,
                  .offer = cudnn::offer,
                  .library = cudnn::version});
  if (!amd_is_wanted()) return list;

  add_own_solvers(list, Device::Kind::hip, "hip");
  list.push_back({.name = "hip.miopen",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::hip,
                  .offer = miopen::offer,
                  .library = miopen::version});
  return list;
}

}  // namespace faltung::gpu
