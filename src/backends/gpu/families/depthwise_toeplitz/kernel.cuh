// Depthwise convolution with large filters on tensor cores: bf16, f16 and f32, stride one, any
// rank, and either layout on either side.
//
// A block keeps a few channels, with one warp or more for each, and goes through its boxes. With
// two stages, the next box is on its way while the warps multiply this one. Up to about 13x13 it is
// bound by memory, and beyond that by the tensor cores.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/jobs.cuh"
#include "backends/gpu/families/depthwise_toeplitz/plane_loader.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
void depthwise_bands(const Pointers& pointers, const ToeplitzArguments& arguments) {
  constexpr ToeplitzConfig b = kConfig;
  constexpr bool kReadsTarget = b.weight_pass || b.accumulate;
  const bool reversed = arguments.problem.epilogue.writes_x;
  const ToeplitzJobs<T, kConfig> jobs{arguments};
  PlaneLoader<T, kConfig.source, kHasBorders> source(reversed ? pointers.y : pointers.x,
                                                     arguments.source, arguments);
  PlaneLoader<T, kConfig.target, false> target(reversed ? pointers.x : pointers.y, arguments.target,
                                               arguments);
  const auto fetch = [&](int job, int stage) {
    if constexpr (kReadsTarget) target.fetch(jobs.target_origin(job), jobs.target_box(stage));
    source.fetch(jobs.source_origin(job), jobs.source_box(stage));
  };

  fetch(0, 0);
  jobs.write_zeros();
  typename ToeplitzJobs<T, kConfig>::Worker worker(pointers, arguments, jobs.warp);
  if constexpr (!b.weight_pass) {
    if (worker.finishes_directly(pointers, arguments)) return await_copies();
  }

#pragma unroll 1
  for (int job = 0; job < jobs.count; ++job) {
    const int stage = job & (b.stages - 1);
    // Wait until the box is in shared memory.
    source.deposit(jobs.source_box(stage));
    if constexpr (kReadsTarget) target.deposit(jobs.target_box(stage));
    __syncthreads();
    // Multiply it, and start loading the next one as soon as there is room for that.
    if (b.stages == 2 && job + 1 < jobs.count) fetch(job + 1, stage ^ 1);
    worker.work(stage);
    __syncthreads();
    if (b.stages == 1 && job + 1 < jobs.count) fetch(job + 1, 0);
    if constexpr (!b.weight_pass) target.flush(jobs.target_origin(job), jobs.target_box(0));
  }
  worker.finish(pointers, arguments);
}

}  // namespace faltung::gpu::kernels
