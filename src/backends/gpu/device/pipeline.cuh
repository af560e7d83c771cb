// A warp-specialised pipeline. Producer warpgroups copy k-tiles into a ring of stages in shared
// memory, while consumer warpgroups multiply those that have arrived. Iteration i uses stage
// i % kStages, and each stage has two barriers:
//
//   producer:  acquire (wait until empty) -> copy     -> commit (arrive at full)
//   consumer:  wait (until full)          -> multiply -> release (arrive at empty)
#pragma once

#include "backends/gpu/device/pipeline.hpp"
#include "backends/gpu/device/ptx.cuh"

namespace faltung::gpu::kernels {

/// The barriers lie at the start of shared memory: a ring's, the OrderBarrier's, and then those of
/// further rings, if operands go through stages of their own.
template <unsigned kStages, unsigned kRing = 0>
class PipelineState {
 public:
  explicit PipelineState(unsigned index) : stage_(index % kStages), parity_(index / kStages % 2) {}

  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare(int committing_threads, int releasing_threads) {
    for (unsigned i = 0; i < kStages; ++i) {
      start_barrier(PipelineState(i).full(), committing_threads);
      start_barrier(PipelineState(i).empty(), releasing_threads);
    }
  }

  unsigned stage() const { return stage_; }
  Barrier* full() const {
    return reinterpret_cast<Barrier*>(shared_memory()) + kRing * kBarriersPerRing + stage_;
  }

  void producer_acquire() const { await_phase(empty(), parity_ ^ 1); }
  template <bool kAfterCopies>
  void producer_commit() const {
    if constexpr (kAfterCopies) cp_async_arrive(full());
    arrive(full());
  }

  void consumer_wait() const { await_phase(full(), parity_); }
  void consumer_release() const { arrive(empty()); }

 private:
  Barrier* empty() const { return full() + kMaxStages; }

  unsigned stage_;
  unsigned parity_;
};

/// Lets ping-pong consumers through the pipeline in order. Without it, one could take the end of an
/// earlier phase of a stage's barrier for the one that it awaits.
template <unsigned kWarpgroups>
class OrderBarrier {
 public:
  explicit OrderBarrier(unsigned job) : job_(job) {}

  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare() {
    for (unsigned i = 0; i < kWarpgroups; ++i)
      start_barrier(OrderBarrier(i).barrier(), kWarpgroupThreads);
  }

  /// Returns once the job before has seen its last k-tile.
  void wait() const {
    if (kWarpgroups > 1 && job_ > 0)
      await_phase(OrderBarrier(job_ - 1).barrier(), (job_ - 1) / kWarpgroups % 2);
  }
  void signal() const {
    if (kWarpgroups > 1) arrive(barrier());
  }

 private:
  Barrier* barrier() const {
    return reinterpret_cast<Barrier*>(shared_memory()) + 2 * kMaxStages + job_ % kWarpgroups;
  }

  unsigned job_;
};

/// A whole kernel: each warpgroup of the block produces or consumes, once all have prepared. The
/// worker starts the barriers of its stages.
template <PipelineConfig kPipeline, class Worker>
void run_warpgroups(const Worker& worker) {
  if (kPipeline.ping_pong && threadIdx.x == 0) OrderBarrier<kPipeline.consumers>::prepare();
  worker.prepare();
  if constexpr (kPipeline.wgmma) fence_proxy_async();
  __syncthreads();

  const int warpgroup = same_in_warp(threadIdx.x / kWarpgroupThreads);
  if (warpgroup >= kPipeline.consumers) {
    if constexpr (kPipeline.producer_registers > 0)
      give_up_registers<kPipeline.producer_registers>();
    worker.produce(warpgroup - kPipeline.consumers);
    await_copies();
  } else {
    if constexpr (kPipeline.consumer_registers > 0) take_registers<kPipeline.consumer_registers>();
    worker.consume(warpgroup);
  }
}

/// The same with one ring, whose stages whole warpgroups commit and release.
template <PipelineConfig kPipeline, class Worker>
void run_pipeline(const Worker& worker) {
  if (threadIdx.x == 0) {
    PipelineState<kPipeline.stages>::prepare(kWarpgroupThreads,
                                             kPipeline.consumers_per_job() * kWarpgroupThreads);
  }
  run_warpgroups<kPipeline>(worker);
}

}  // namespace faltung::gpu::kernels
