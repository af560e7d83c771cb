// kernel.cuh for channels-last bf16 and f16 on sm_90, with the TMA for a loader.
//
// A block has only 16 or 32 bytes of each pixel. A warp's loads of such small pieces hold up its
// neighbours' ldmatrix until they are done, but the TMA's go on beside the products.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/jobs.cuh"
#include "backends/gpu/families/depthwise_toeplitz/pixel_boxes.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
void depthwise_bands_tma(const Pointers& pointers, const ToeplitzTmaArguments& maps) {
  constexpr ToeplitzConfig b = kConfig;
  constexpr int kBytes = (b.source.size() + (b.weight_pass ? b.target.size() : 0)) * sizeof(T);
  extern __shared__ __align__(256) char aligned_bytes[];
  Barrier* const landed = reinterpret_cast<Barrier*>(aligned_bytes + b.zeros() * sizeof(T));
  const ToeplitzArguments& arguments = maps.rest;
  const ToeplitzJobs<T, kConfig> jobs{arguments};
  const bool leads = threadIdx.x == 0;
  const auto fetch = [&](int job, int stage) {
    if (!leads || job >= jobs.count) return;
    arrive_expecting(landed + stage, kBytes);
    load_box(jobs.source_box(stage), maps.source, jobs.source_origin(job), landed + stage);
    if constexpr (kConfig.weight_pass)
      load_box(jobs.target_box(stage), maps.target, jobs.target_origin(job), landed + stage);
  };

  for (int stage = 0; stage < b.stages && leads; ++stage) {
    start_barrier(landed + stage, 1);
    fence_proxy_async();
    fetch(stage, stage);
  }
  jobs.write_zeros();
  typename ToeplitzJobs<T, kConfig>::Worker worker(pointers, arguments, jobs.warp);
  __syncthreads();
  if constexpr (!b.weight_pass) {
    if (worker.finishes_directly(pointers, arguments)) {
      // Hazard: the block must not end while the TMA writes to its memory.
      for (int stage = 0; stage < b.stages && stage < jobs.count; ++stage)
        await_phase(landed + stage, 0);
      return;
    }
  }

#pragma unroll 1
  for (int job = 0; job < jobs.count; ++job) {
    const int stage = job & (b.stages - 1);
    // Wait for the pixels, and make rows of them.
    await_phase(landed + stage, job / b.stages % 2);
    transpose_pixels<kConfig, kConfig.source, true>(jobs.source_box(stage));
    if constexpr (b.weight_pass) {
      transpose_pixels<kConfig, kConfig.target, true>(jobs.target_box(stage));
    } else if (leads) {
      await_stored_boxes();
    }
    __syncthreads();
    // Multiply, and hand the stage back to the TMA.
    worker.work(stage);
    fence_proxy_async();
    __syncthreads();
    fetch(job + b.stages, stage);
    if constexpr (!b.weight_pass) {
      // Make pixels of the results, and send them off.
      transpose_pixels<kConfig, kConfig.target, false>(jobs.target_box(0));
      fence_proxy_async();
      __syncthreads();
      if (leads) store_box(jobs.target_box(0), maps.target, jobs.target_origin(job));
    }
  }
  if (!b.weight_pass && leads) await_stored_boxes();
  worker.finish(pointers, arguments);
}

}  // namespace faltung::gpu::kernels
