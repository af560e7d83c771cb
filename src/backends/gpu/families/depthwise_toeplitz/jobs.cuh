// A block's jobs, which it counts from zero, and where their boxes lie.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/forward.cuh"
#include "backends/gpu/families/depthwise_toeplitz/weight_grad.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
struct ToeplitzJobs {
  using Worker =
      Select<kConfig.weight_pass, ToeplitzWeightGrad<T, kConfig>, ToeplitzForward<T, kConfig>>;

  const ToeplitzArguments& arguments;
  ToeplitzWarp<kConfig> warp{arguments};
  int count = arguments.splits.divide(arguments.jobs - warp.split - 1) + 1;

  static T* shared() { return reinterpret_cast<T*>(shared_memory()); }
  static T* source_box(int stage) {
    constexpr ToeplitzConfig b = kConfig;
    return shared() + b.source_start() + (b.source.async ? stage * b.source.size() : 0);
  }
  static T* target_box(int stage) {
    constexpr ToeplitzConfig b = kConfig;
    return shared() + b.target_start() + (b.target.async ? stage * b.target.size() : 0);
  }
  static void write_zeros() {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll 1
    for (int i = threadIdx.x; i < b.zeros(); i += b.threads()) shared()[i] = {};
  }

  /// Only an axis with a halo can have several boxes.
  Origin target_origin(int job) const {
    constexpr ToeplitzConfig b = kConfig;
    job = job * arguments.splits.value + warp.split;
    Origin origin{.channel = warp.first_channel};
    if (b.axes[2].haloed)
      origin.at[2] = arguments.boxes[2].divmod(job) * b.target.extent[kColumnAxis];
    if (b.axes[1].haloed) origin.at[1] = arguments.boxes[1].divmod(job) * b.target.extent[kRowAxis];
    if (b.axes[0].haloed)
      origin.at[0] = arguments.boxes[0].divmod(job) * b.target.extent[kDepthAxis];
    origin.sample = job * b.target.extent[kSampleAxis];
    return origin;
  }
  Origin source_origin(int job) const {
    constexpr ToeplitzConfig b = kConfig;
    const auto [sample, channel, at] = target_origin(job);
    return {
        sample, channel, {at[0] - b.axes[0].lead, at[1] - b.axes[1].lead, at[2] - b.axes[2].lead}};
  }
};

}  // namespace faltung::gpu::kernels
