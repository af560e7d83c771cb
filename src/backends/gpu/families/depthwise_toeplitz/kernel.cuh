// Depthwise convolution with large filters on tensor cores: bf16 and f16, stride one, any rank, and
// either layout on either side.
//
// A block keeps a few channels, with one warp or more for each, and walks a run of boxes. While the
// warps multiply the box in shared memory, the next is on its way into registers. Up to about 13x13
// it is bound by memory and by shared memory, and beyond that by the tensor cores.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/forward.cuh"
#include "backends/gpu/families/depthwise_toeplitz/plane_loader.cuh"
#include "backends/gpu/families/depthwise_toeplitz/weight_grad.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig, template <class, ToeplitzConfig> class Worker>
void depthwise_bands(const Pointers& pointers, const ToeplitzArguments& arguments) {
  constexpr ToeplitzConfig b = kConfig;
  constexpr bool kWrites = Worker<T, kConfig>::kWritesTarget;
  constexpr bool kReadsTarget = !kWrites || b.accumulate;
  const ToeplitzWarp<kConfig> warp(arguments);
  T* const shared = reinterpret_cast<T*>(shared_memory());
  PlaneLoader<T, kConfig.source, b.threads(), kHasBorders> source(
      b.reversed ? pointers.y : pointers.x, arguments.source, arguments, shared + b.source_start());
  PlaneLoader<T, kConfig.target, b.threads(), false> target(
      b.reversed ? pointers.x : pointers.y, arguments.target, arguments, shared + b.target_start());

  const auto origin_of = [&](int job) {
    constexpr SmemPlanes planes = kConfig.target;
    Origin origin{.channel = warp.first_channel};
#pragma unroll
    for (int a = 2; a >= 0; --a) origin.at[a] = arguments.boxes[a].divmod(job) * planes.extent[a];
    origin.sample = job * planes.samples;
    return origin;
  };
  const auto fetch = [&](int job) {
    constexpr ToeplitzConfig config = kConfig;
    Origin origin = origin_of(job);
    if constexpr (kReadsTarget) target.fetch(origin);
#pragma unroll
    for (int a = 0; a < 3; ++a) origin.at[a] = config.origin(a, origin.at[a]);
    source.fetch(origin);
  };

  const int first = warp.split * arguments.jobs_per_split;
  const int end = min(first + arguments.jobs_per_split, arguments.jobs);
  fetch(first);
  for (int i = threadIdx.x; i < b.source_start(); i += b.threads()) shared[i] = {};
  Worker<T, kConfig> worker(pointers, arguments, warp);
  if constexpr (b.reversed) {
    if (worker.finishes_directly(pointers, arguments)) return;
  }

#pragma unroll 1
  for (int job = first; job < end; ++job) {
    // Move the waiting box from registers to shared memory.
    source.deposit();
    if constexpr (kReadsTarget) target.deposit();
    __syncthreads();
    // Start loading the next box, and multiply this one meanwhile.
    if (job + 1 < end) fetch(job + 1);
    worker.work();
    __syncthreads();
    if constexpr (kWrites) target.flush(origin_of(job));
  }
  worker.finish(pointers, arguments);
}

}  // namespace faltung::gpu::kernels
