// The shape of a producer-consumer pipeline (see pipeline.cuh), which the host chooses.
#pragma once

namespace faltung::gpu::kernels {

/// Tensor cores read a row in chunks, two for each step of a sum.
inline constexpr int kChunkBytes = 16;
/// Four warps are a warpgroup. They multiply matrices of 64 rows, 16 for each.
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
/// The most stages that a pipeline can have.
inline constexpr int kMaxStages = 8;
/// Two for each stage, and one for each consumer.
inline constexpr int kBarriersPerRing = 2 * kMaxStages + 4;

/// How a block's threads and shared memory are used.
struct PipelineConfig {
  bool wgmma = false;  ///< Whether it multiplies with wgmma, rather than mma.sync.
  int consumers = 1;   ///< Warpgroups that multiply.
  /// Whether they take turns at whole jobs, rather than sharing each. Then one can store while
  /// another multiplies.
  bool ping_pong = false;
  int producers = 1;  ///< Warpgroups that take turns at filling the stages.
  int matrices = 1;   ///< Matrices of 64 rows that each consumer accumulates.
  int steps_at_once = 1;
  int held_words = 32;  ///< Registers in which a producer's loads wait.
  /// If not zero, producers hand registers over to consumers until each has this many.
  int consumer_registers = 0;
  int producer_registers = 0;
  int stages = 2;
  int resident_k_tiles = 0;  ///< If not zero, all k-tiles' weights stay in shared memory.

  [[nodiscard]] constexpr int threads() const {
    return (consumers + producers) * kWarpgroupThreads;
  }
  [[nodiscard]] constexpr int consumers_per_job() const { return ping_pong ? 1 : consumers; }
  [[nodiscard]] constexpr int rows() const {
    return consumers_per_job() * matrices * kWarpgroupRows;
  }
};

}  // namespace faltung::gpu::kernels
