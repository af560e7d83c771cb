#include "backends/gpu/model/workload.hpp"

#include <algorithm>
#include <cmath>

namespace faltung::gpu {
namespace {

constexpr int kRegisters = 64 << 10;
constexpr int kMaxResidentBlocks = 16;
constexpr int kSchedulers = 4;

constexpr double kWaitSeconds = 0.7e-6;
constexpr double kMatrixCycles = 1.7;
constexpr double kRereadPrice = 0.3;
/// Cycles between one warp's instructions, if nothing else runs.
constexpr double kLoneWarpCycles = 1.8;

}  // namespace

int resident_threads(int registers) {
  for (const int threads : {1024, 768, 640, 512, 384, 256}) {
    if (registers <= kRegisters / threads / 8 * 8) return threads;
  }
  return 0;
}

int Workload::blocks_per_multiprocessor(const Hardware& hardware) const {
  return std::min({resident_threads / threads, kMaxResidentBlocks,
                   (hardware.shared_bytes + kReservedBytes) / (shared_bytes + kReservedBytes)});
}

void Workload::count_bytes(const Problem& problem) {
  bytes = bytes_moved(problem);
  written_bytes =
 static_cast<double>(view(problem, written(problem)).elements()) * size_of(problem.dtype);
}

double seconds(const Workload& w, const Hardware& hardware, const WorkloadCosts&) { return w.seconds(hardware); }

double Workload::seconds(const Hardware& hardware) const {
  const double per_multiprocessor =
      std::ceil(static_cast<double>(blocks) / hardware.multiprocessors);
  const double warps = per_multiprocessor * threads / kWarp;
  const double instructions = fixed_instructions + jobs * (multiply_adds + this->instructions + copying_instructions);
  const double shared_cycles = jobs * this->shared_cycles, matrix_products = jobs * this->matrix_products, waits = 2 + jobs * this->waits;
  const double waves = std::ceil(per_multiprocessor / blocks_per_multiprocessor(hardware));

  const double issuing = warps * instructions / kSchedulers / hardware.clock;
  const double sharing = warps * shared_cycles / hardware.clock;
  const double moving = (bytes + kRereadPrice * reread_bytes) / hardware.bandwidth;
  const double waiting =
      waves * (kLoneWarpCycles * instructions / hardware.clock + waits * kWaitSeconds);
  const double multiplying = warps * matrix_products * kMatrixCycles / hardware.clock;
  return (partial_bytes > 0 ? kLaunchSeconds + 2 * partial_bytes / hardware.bandwidth : 0) + kLaunchSeconds + smooth_max(multiplying, issuing, sharing, moving, waiting);
}

Program Workload::program(std::string options, const Hardware& hardware, Instantiation kernel,
                          std::vector<std::byte> arguments) const {
  kernel.resident_threads = resident_threads;
  return {.options = std::move(options),
          .cost = seconds(hardware),
          .estimate = estimate_of<WorkloadCosts>(*this),
          .launches = {{.source = instantiate(kernel),
                        .blocks = blocks,
                        .threads = threads,
                        .shared_bytes = shared_bytes,
                        .arguments = std::move(arguments)}}};
}

}  // namespace faltung::gpu
