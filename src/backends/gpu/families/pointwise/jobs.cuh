// What both kernels' pipelines have in common: the order of the jobs, and the stages.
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

/// In a TF32 weight pass, a producer rounds its part of the right tile before it commits a stage.
/// It stays a few k-tiles behind its copies, so that it seldom has to wait for them.
template <PointwiseConfig kConfig>
class RoundingCommit {
 public:
  /// Follows the copies of each k-tile. `started` counts that one too.
  static void keep_up(unsigned started) {
    end_group_of_copies();
    await_groups_of_copies<kLag>();
    if (started > kLag) commit(started - 1 - kLag);
  }

  static void finish(unsigned started) {
    await_copies();
#pragma unroll 1
    for (unsigned i = started - min(started, kLag); i < started; ++i) commit(i);
  }

 private:
  static constexpr unsigned kLag = kConfig.pipeline.stages - 2;

  static void commit(unsigned iteration) {
    constexpr SwizzledTile kLeft = kConfig.left();
    const PipelineState<kConfig.pipeline.stages> state(iteration);
    round_tile<kConfig.right(), kConfig.right_vector>(stage_start<kConfig>(state) + kLeft.bytes());
    // Hazard: wgmma reads what ordinary stores wrote.
    fence_proxy_async();
    state.template producer_commit<false>();
  }
};

}  // namespace faltung::gpu::kernels
