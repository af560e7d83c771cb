// Depthwise convolution with large filters on tensor cores: bf16, f16 and f32, stride one, any
// rank, and either layout on either side.
//
// A block keeps a few channels, with one warp or more for each, and walks a run of boxes. With two
// stages, the next box is on its way while the warps multiply this one. Up to about 13x13 it is
// bound by memory, and beyond that by the tensor cores.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/forward.cuh"
#include "backends/gpu/families/depthwise_toeplitz/plane_loader.cuh"
#include "backends/gpu/families/depthwise_toeplitz/weight_grad.cuh"

namespace faltung::gpu::kernels {

template <class T, SmemPlanes kPlanes, int kStart>
T* box_at(int stage) {
  constexpr int kSize = kPlanes.async ? kPlanes.size() : 0;
  return reinterpret_cast<T*>(shared_memory()) + kStart + stage * kSize;
}

/// Where a job's target box starts. Only an axis with a halo can have several.
template <ToeplitzConfig kConfig>
Origin origin_of(const ToeplitzArguments& arguments, const ToeplitzWarp<kConfig>& warp, int job) {
  constexpr ToeplitzConfig b = kConfig;
  Origin origin{.channel = warp.first_channel};
  if (b.axes[2].haloed)
    origin.at[2] = arguments.boxes[2].divmod(job) * b.target.extent[kColumnAxis];
  if (b.axes[1].haloed) origin.at[1] = arguments.boxes[1].divmod(job) * b.target.extent[kRowAxis];
  if (b.axes[0].haloed) origin.at[0] = arguments.boxes[0].divmod(job) * b.target.extent[kDepthAxis];
  origin.sample = job * b.target.extent[kSampleAxis];
  return origin;
}

template <class T, ToeplitzConfig kConfig>
void depthwise_bands(const Pointers& pointers, const ToeplitzArguments& arguments) {
  constexpr ToeplitzConfig b = kConfig;
  constexpr bool kReadsTarget = b.weight_pass || b.accumulate;
  const bool reversed = arguments.problem.epilogue.writes_x;
  const ToeplitzWarp<kConfig> warp(arguments);
  T* const shared = reinterpret_cast<T*>(shared_memory());
  PlaneLoader<T, kConfig.source, kHasBorders> source(reversed ? pointers.y : pointers.x,
                                                     arguments.source, arguments);
  PlaneLoader<T, kConfig.target, false> target(reversed ? pointers.x : pointers.y, arguments.target,
                                               arguments);

  const auto source_box = [&](int stage) {
    return box_at<T, kConfig.source, kConfig.source_start()>(stage);
  };
  const auto target_box = [&](int stage) {
    return box_at<T, kConfig.target, kConfig.target_start()>(stage);
  };
  const auto fetch = [&](int job, int stage) {
    constexpr ToeplitzConfig config = kConfig;
    Origin origin = origin_of<kConfig>(arguments, warp, job);
    if constexpr (kReadsTarget) target.fetch(origin, target_box(stage));
    origin.at[0] -= config.axes[0].lead;
    origin.at[1] -= config.axes[1].lead;
    origin.at[2] -= config.axes[2].lead;
    source.fetch(origin, source_box(stage));
  };

  const int first = warp.split * arguments.jobs_per_split;
  const int end = min(first + arguments.jobs_per_split, arguments.jobs);
  fetch(first, 0);
  for (int i = threadIdx.x; i < b.source_start(); i += b.threads()) shared[i] = {};
  Select<b.weight_pass, ToeplitzWeightGrad<T, kConfig>, ToeplitzForward<T, kConfig>> worker(
      pointers, arguments, warp);
  if constexpr (!b.weight_pass) {
    if (worker.finishes_directly(pointers, arguments)) return await_copies();
  }

#pragma unroll 1
  for (int job = first; job < end; ++job) {
    const int stage = (job - first) & (b.stages - 1);
    // Wait until the box is in shared memory.
    source.deposit(source_box(stage));
    if constexpr (kReadsTarget) target.deposit(target_box(stage));
    __syncthreads();
    // Multiply it, and start loading the next one as soon as there is room for that.
    if (b.stages == 2 && job + 1 < end) fetch(job + 1, stage ^ 1);
    worker.work(stage);
    __syncthreads();
    if (b.stages == 1 && job + 1 < end) fetch(job + 1, 0);
    if constexpr (!b.weight_pass)
      target.flush(origin_of<kConfig>(arguments, warp, job), target_box(0));
  }
  worker.finish(pointers, arguments);
}

}  // namespace faltung::gpu::kernels
