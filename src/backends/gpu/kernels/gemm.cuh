// Implicit GEMM on tensor cores: bf16, f16 and TF32; any rank, stride, dilation and groups; either
// layout on either side. gemm.hpp says how a convolution becomes a product.
//
// A block stays for many jobs. Its producers fill a ring of panels, and its consumers multiply
// them, so loading never waits for a product or an epilogue. Wide layers are bound by the tensor
// cores, narrow ones by shared memory, and thin and grouped ones by global memory.
#pragma once

#include "gemm_correlator.cuh"
#include "gemm_gradient.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm, template <class, Gemm> class Worker>
void gemm(const Pointers& pointers, const GemmArguments& arguments) {
  constexpr Crew crew = kGemm.crew;
  const Worker<T, kGemm> worker(pointers, arguments);
  if (threadIdx.x == 0) {
    Turn<crew.slots>::prepare(crew.consumers_per_job() * kTeamThreads);
    if (crew.alternating) Baton<crew.consumers>::prepare();
  }
  worker.prepare();
  if constexpr (crew.warpgroups) show_to_async_units();
  __syncthreads();

  const int team = same_in_warp(threadIdx.x / kTeamThreads);
  if (team >= crew.consumers) {
    if constexpr (crew.producer_registers > 0) give_up_registers<crew.producer_registers>();
    worker.produce(team - crew.consumers);
    await_copies();
  } else {
    if constexpr (crew.consumer_registers > 0) take_registers<crew.consumer_registers>();
    worker.consume(team);
  }
}

}  // namespace faltung::gpu::kernels
