// Depthwise convolution with large filters on tensor cores: bf16 and f16, stride one, any rank, and
// either layout on either side.
//
// A block keeps a few channels, with one warp or more for each, and walks a run of boxes. While the
// warps multiply what is in the trays, the next box is on its way into registers. Up to about 13x13
// it is bound by memory and by shared memory, and beyond that by the tensor cores.
#pragma once

#include "band_correlator.cuh"
#include "band_gradient.cuh"
#include "tray.cuh"

namespace faltung::gpu::kernels {

template <class T, Bands kBands, template <class, Bands> class Worker>
void depthwise_bands(const Pointers& pointers, const BandsArguments& arguments) {
  constexpr Bands b = kBands;
  constexpr bool kWrites = Worker<T, kBands>::kWritesTarget;
  constexpr bool kReadsTarget = !kWrites || b.accumulate;
  const BandWarp<kBands> warp(arguments);
  T* const shared = reinterpret_cast<T*>(shared_memory());
  Carrier<T, kBands.source, b.threads()> source(
      b.reversed ? pointers.y : pointers.x, arguments.source, arguments, shared + b.source_start());
  Carrier<T, kBands.target, b.threads()> target(
      b.reversed ? pointers.x : pointers.y, arguments.target, arguments, shared + b.target_start());

  const auto corner_of = [&](int job) {
    constexpr Tray tray = kBands.target;
    Corner corner{.channel = warp.first_channel};
#pragma unroll
    for (int a = 2; a >= 0; --a) corner.at[a] = arguments.boxes[a].peel(job) * tray.extent[a];
    corner.sample = job * tray.samples;
    return corner;
  };
  const auto fetch = [&](int job) {
    constexpr Bands bands = kBands;
    Corner corner = corner_of(job);
    if constexpr (kReadsTarget) target.fetch(corner);
#pragma unroll
    for (int a = 0; a < 3; ++a) corner.at[a] = bands.origin(a, corner.at[a]);
    source.fetch(corner);
  };

  const int first = warp.split * arguments.jobs_per_split;
  const int end = min(first + arguments.jobs_per_split, arguments.jobs);
  fetch(first);
  for (int i = threadIdx.x; i < b.source_start(); i += b.threads()) shared[i] = {};
  Worker<T, kBands> worker(pointers, arguments, warp);
  if constexpr (b.reversed) {
    if (worker.finishes_directly(pointers, arguments)) return;
  }

#pragma unroll 1
  for (int job = first; job < end; ++job) {
    source.deposit();
    if constexpr (kReadsTarget) target.deposit();
    __syncthreads();
    if (job + 1 < end) fetch(job + 1);
    worker.work();
    __syncthreads();
    if constexpr (kWrites) target.flush(corner_of(job));
  }
  worker.finish(pointers, arguments);
}

}  // namespace faltung::gpu::kernels
