// A model of a kernel's time, from counts that the host can make. Its constants are rough values
// for an H100; it only has to rank programs well enough for the planner's short list.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

inline constexpr int kWarp = 32;
/// Shared memory that the driver keeps for each block.
inline constexpr int kReservedBytes = 1 << 10;

/// The most threads that a multiprocessor holds if each needs this many registers, or zero.
int resident_threads(int registers);

/// A maximum that still feels the lesser terms, as imperfect overlap does.
template <class... Terms>
double smooth_max(Terms... terms) {
  return std::cbrt(((terms * terms * terms) + ...));
}

/// The same with sixth powers, for work that overlaps almost perfectly.
template <class... Terms>
double sharper_max(Terms... terms) {
  return std::sqrt(smooth_max((terms * terms)...));
}

struct Workload {
  std::int64_t blocks = 1;
  int threads = kWarp;
  int shared_bytes = 0;
  int resident_threads = 1024;
  double instructions = 0;   ///< Instructions that one warp issues, from start to end.
  double shared_cycles = 0;  ///< Cycles for which one warp occupies shared memory or the L1 cache.
  double matrix_products = 0;  ///< Products of 16x16 by 16x8 that one warp gives the tensor cores.
  double waits = 0;            ///< Trips to memory that one warp has to sit out.
  double bytes = 0;            ///< Bytes that must move to or from memory.
  double reread_bytes = 0;     ///< Further bytes that come from the L2 cache.

  /// Zero if a block does not fit.
  [[nodiscard]] int blocks_per_multiprocessor(const Hardware& hardware) const;
  [[nodiscard]] double seconds(const Hardware& hardware) const;
  /// A program that launches `kernel` with these resources, at this cost.
  [[nodiscard]] Program program(std::string options, const Hardware& hardware, Instantiation kernel,
                                std::vector<std::byte> arguments) const;
};

}  // namespace faltung::gpu
