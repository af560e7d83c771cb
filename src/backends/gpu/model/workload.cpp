#include "backends/gpu/model/workload.hpp"

#include <algorithm>
#include <cmath>

#include "support/integers.hpp"

namespace faltung::gpu {
namespace {

constexpr int kRegisters = 64 << 10;
constexpr int kMaxResidentBlocks = 16;
constexpr int kSchedulers = 4;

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

double Workload::seconds(const Hardware& hardware) const {
  return gpu::seconds(*this, hardware, *costs);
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

double seconds(const Workload& w, const Hardware& hardware, const WorkloadCosts& costs) {
  // All but `memory` are for one multiprocessor.
  const auto blocks = static_cast<double>(ceil_div(w.blocks, hardware.multiprocessors));
  const double resident = std::clamp<double>(w.blocks_per_multiprocessor(hardware), 1, blocks);
  const double waves = blocks / resident;
  const double warps = 1.0 * w.threads / kWarp;

  const double issuing =
      waves * std::ceil(resident * warps / kSchedulers) *
      (costs.fixed_instruction * w.fixed_instructions +
       w.jobs * (costs.multiply_add * w.multiply_adds + costs.instruction * w.instructions +
                 costs.copying_instruction * w.copying_instructions));
  const double sharing = blocks * warps * w.jobs * costs.shared_cycle * w.shared_cycles;
  const double multiplying = blocks * warps * w.jobs * costs.matrix_product * w.matrix_products;
  const double memory =
      copy_cycles(costs.byte * w.bytes + costs.drifting_byte * w.written_bytes * (1 - 1 / w.jobs) +
                      costs.run * w.runs + costs.split_sector * w.split_sectors,
                  hardware);
  const double rereading = copy_cycles(costs.reread_byte * w.reread_bytes, hardware);

  const double job =
      costs.lone_multiply_add * w.multiply_adds + costs.lone_instruction * w.instructions +
      costs.lone_copying * w.copying_instructions + costs.lone_product * w.matrix_products +
      costs.wait * w.waits + costs.awaited_byte * warps * w.loaded_bytes;
  const double block = costs.block + costs.lone_fixed * w.fixed_instructions + w.jobs * job;

  double cycles =
      smooth_max(issuing, sharing, multiplying, memory, rereading, std::ceil(waves) * block) +
      costs.start + costs.first_byte * resident * warps * w.loaded_bytes;
  if (waves > 1) cycles += costs.last_block * block;
  if (w.partial_bytes > 0) {
    cycles +=
        costs.reducing + costs.partial_byte * w.partial_bytes +
        costs.later_instruction * w.later_instructions / kSchedulers / hardware.multiprocessors;
  }
  return cycles / hardware.clock;
}

}  // namespace faltung::gpu
