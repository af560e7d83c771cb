// The slots of shared memory through which producers hand stages to consumers. Turn i uses slot
// i % kSlots. Each slot has one barrier that says it is full, and one that says it is free.
#pragma once

#include "gemm.hpp"
#include "ptx.cuh"

namespace faltung::gpu::kernels {

template <unsigned kSlots>
class Turn {
 public:
  explicit Turn(unsigned index) : slot_(index % kSlots), parity_(index / kSlots % 2) {}

  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare(int consumer_threads) {
    for (unsigned i = 0; i < kSlots; ++i) {
      start_barrier(Turn(i).full(), kTeamThreads);
      start_barrier(Turn(i).free(), consumer_threads);
    }
  }

  unsigned slot() const { return slot_; }
  Barrier* full() const { return reinterpret_cast<Barrier*>(shared_memory()) + slot_; }

  /// For every thread of the producing team.
  void await_room() const { await_phase(free(), parity_ ^ 1); }
  template <bool kAfterCopies>
  void publish() const {
    if constexpr (kAfterCopies) hold_for_copies(full());
    arrive(full());
  }

  /// For every consumer thread.
  void await_stage() const { await_phase(full(), parity_); }
  void release() const { arrive(free()); }

 private:
  Barrier* free() const { return full() + kMostSlots; }

  unsigned slot_;
  unsigned parity_;
};

/// Lets alternating consumers through the ring in order. Without it, one could take the end of an
/// earlier phase of a slot's barrier for the one that it awaits.
template <unsigned kTeams>
class Baton {
 public:
  explicit Baton(unsigned job) : job_(job) {}

  /// As for Turn.
  static void prepare() {
    for (unsigned i = 0; i < kTeams; ++i) start_barrier(Baton(i).barrier(), kTeamThreads);
  }

  /// Returns once the job before has seen its last stage.
  void take() const {
    if (kTeams > 1 && job_ > 0) await_phase(Baton(job_ - 1).barrier(), (job_ - 1) / kTeams % 2);
  }
  void pass() const {
    if (kTeams > 1) arrive(barrier());
  }

 private:
  Barrier* barrier() const {
    return reinterpret_cast<Barrier*>(shared_memory()) + 2 * kMostSlots + job_ % kTeams;
  }

  unsigned job_;
};

/// A whole kernel: each team of the block produces or consumes, once all have prepared.
template <Crew kCrew, class Worker>
void run_crew(const Worker& worker) {
  if (threadIdx.x == 0) {
    Turn<kCrew.slots>::prepare(kCrew.consumers_per_job() * kTeamThreads);
    if (kCrew.alternating) Baton<kCrew.consumers>::prepare();
  }
  worker.prepare();
  if constexpr (kCrew.warpgroups) show_to_async_units();
  __syncthreads();

  const int team = same_in_warp(threadIdx.x / kTeamThreads);
  if (team >= kCrew.consumers) {
    if constexpr (kCrew.producer_registers > 0) give_up_registers<kCrew.producer_registers>();
    worker.produce(team - kCrew.consumers);
    await_copies();
  } else {
    if constexpr (kCrew.consumer_registers > 0) take_registers<kCrew.consumer_registers>();
    worker.consume(team);
  }
}

}  // namespace faltung::gpu::kernels
