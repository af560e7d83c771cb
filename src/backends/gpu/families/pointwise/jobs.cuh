// What both kernels' pipelines have in common: the order of the jobs, the stages and the producer.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/device/swizzled_tile.cuh"
#include "backends/gpu/families/pointwise/config.hpp"

namespace faltung::gpu::kernels {

/// One tile of the product, over one split of the terms.
struct PointwiseJob {
  int row;
  int column;
  int split;
};

/// Neighbouring jobs run at the same time, so they share the positions that they read.
template <PointwiseConfig kConfig>
PointwiseJob pointwise_job(const PointwiseArguments& arguments, int index) {
  PointwiseJob job;
  if constexpr (kConfig.transposed)
    job.column = arguments.column_tiles.divmod(index) * kConfig.columns;
  job.row = arguments.row_tiles.divmod(index) * kConfig.pipeline.rows();
  if constexpr (!kConfig.transposed)
    job.column = arguments.column_tiles.divmod(index) * kConfig.columns;
  job.split = index;
  return job;
}

/// A stage holds the left tile, and then the right one.
template <PointwiseConfig kConfig>
char* stage_start(const PipelineState<kConfig.pipeline.stages>& state) {
  constexpr int kStart = kConfig.stages_start();
  constexpr int kBytes = kConfig.stage_bytes();
  char* const start = shared_memory() + kStart;
  return start + -shared_address(start) % SwizzledTile::kAlignment + state.stage() * kBytes;
}

/// Rounds this thread's part of the right tile to TF32, and commits the stage.
template <PointwiseConfig kConfig>
void commit_rounded(unsigned iteration) {
  constexpr SwizzledTile kLeft = kConfig.left();
  const PipelineState<kConfig.pipeline.stages> state(iteration);
  round_tile<kConfig.right(), kConfig.right_vector>(stage_start<kConfig>(state) + kLeft.bytes());
  // Hazard: wgmma reads what ordinary stores wrote.
  fence_proxy_async();
  state.template producer_commit<false>();
}

/// The producer's whole work. `fill(state, job, k_tile)` starts copying both operands into a stage.
template <class T, PointwiseConfig kConfig, class Fill>
void produce_k_tiles(const PointwiseArguments& arguments, const Fill& fill) {
  constexpr bool kRounds = sizeof(T) == 4 && kConfig.weight_pass;
  // The k-tiles that are on their way while the producer rounds an earlier one.
  constexpr unsigned kLag = kConfig.pipeline.stages - 2;
  unsigned iterations = 0;
  for (int index = blockIdx.x; index < arguments.jobs; index += gridDim.x) {
    const PointwiseJob job = pointwise_job<kConfig>(arguments, index);
#pragma unroll 1
    for (int k_tile = 0; k_tile < arguments.k_tiles; ++k_tile) {
      const PipelineState<kConfig.pipeline.stages> state(iterations++);
      // Wait for an empty stage, start the copies, and hand the stage to the consumers.
      state.producer_acquire();
      fill(state, job, job.split * arguments.k_tiles + k_tile);
      if constexpr (kRounds) {
        end_group_of_copies();
        await_groups_of_copies<kLag>();
        if (iterations > kLag) commit_rounded<kConfig>(iterations - 1 - kLag);
      } else {
        // Hazard: wgmma reads what ordinary stores wrote.
        if constexpr (kConfig.loads_registers()) fence_proxy_async();
        state.template producer_commit<true>();
      }
    }
  }
  if constexpr (kRounds) {
    await_copies();
#pragma unroll 1
    for (unsigned i = iterations - min(iterations, kLag); i < iterations; ++i)
      commit_rounded<kConfig>(i);
  }
  if constexpr (kConfig.weight_pass) launch_dependents();
}

}  // namespace faltung::gpu::kernels
