// The cost model of the kernels whose warps all do the same, from counts that the host can make.
#pragma once

#include <cstdint>

#include "backends/gpu/model/cost_model.hpp"

namespace faltung::gpu {

inline constexpr int kWarp = 32;
/// Shared memory that the driver keeps for each block.
inline constexpr int kReservedBytes = 1 << 10;

/// The most threads that a multiprocessor holds if each needs this many registers, or zero.
int resident_threads(int registers);

/// Cycles for one unit of a count, unless it says otherwise. Each solver has a table of its own.
struct WorkloadCosts {
  // A scheduler's warps share these, and a multiprocessor's the last two.
  double multiply_add, instruction, copying_instruction, fixed_instruction;
  double shared_cycle, matrix_product;
  /// These are in bytes of a plain copy. Blocks that keep going through many jobs drift apart, and
  /// memory takes their writes less well.
  double byte, drifting_byte, run, split_sector, reread_byte;
  // These are what a warp sits out.
  double lone_multiply_add, lone_instruction, lone_copying, lone_fixed, lone_product;
  double wait, awaited_byte, block;
  double last_block;  ///< The share of a block's time for which the last wave leaves the GPU idle.
  double first_byte, start, reducing, partial_byte, later_instruction;
};

struct Workload {
  const WorkloadCosts* costs = nullptr;
  std::int64_t blocks = 1;
  int threads = kWarp;
  int shared_bytes = 0;
  int resident_threads = 1024;
  double jobs = 1;  ///< In the block that has the most.

  // What one warp does for one job.
  double multiply_adds = 0;
  double instructions = 0;          ///< The others that go with those.
  double copying_instructions = 0;  ///< For boxes in shared memory.
  double shared_cycles = 0;         ///< For which it occupies shared memory or the L1 cache.
  double matrix_products = 0;       ///< Of 16x16 by 16x8, on the tensor cores.
  double waits = 0;                 ///< Trips to memory that it has to sit out.
  double loaded_bytes = 0;          ///< That are on their way together.
  /// And once.
  double fixed_instructions = 0;

  // Of the whole program.
  double bytes = 0;  ///< That must move to or from memory.
  double written_bytes = 0;
  double reread_bytes = 0;        ///< Further bytes that come from the L2 cache.
  double runs = 0;                ///< The separate pieces in which the tensors move.
  double split_sectors = 0;       ///< Of which two blocks each write a part.
  double partial_bytes = 0;       ///< Of sums that a second kernel adds up.
  double later_instructions = 0;  ///< That its warps issue, if that is most of its time.

  /// Zero if a block does not fit.
  [[nodiscard]] int blocks_per_multiprocessor(const Hardware& hardware) const;
  [[nodiscard]] double seconds(const Hardware& hardware) const;
  /// A program that launches `kernel` with these resources, at this cost.
  [[nodiscard]] Program program(std::string options, const Hardware& hardware, Instantiation kernel,
                                std::vector<std::byte> arguments) const;
  /// Sets the bytes that the problem has to move.
  void count_bytes(const Problem& problem);
};

double seconds(const Workload& workload, const Hardware& hardware, const WorkloadCosts& costs);

}  // namespace faltung::gpu
