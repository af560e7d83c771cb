// Depthwise convolution on channels-last tensors, in all passes and any rank.
//
// Neighbouring threads take neighbouring channels of the same tile, so every access is coalesced
// and windows come straight from global memory; the caches serve their overlap. A block keeps
// its channels through all its tiles. Small filters are bound by memory, and from about 5x5 by
// multiply-adds. What a thread does with a tile is left to a Worker: StencilForward,
// StencilWeightGrad or StencilBackward.
#pragma once

#include "backends/gpu/families/depthwise_stencil/backward.cuh"
#include "backends/gpu/families/depthwise_stencil/forward.cuh"
#include "backends/gpu/families/depthwise_stencil/weight_grad.cuh"

namespace faltung::gpu::kernels {

/// Calls `visit(sample, position)` for each of a thread's tiles.
template <int kRank, Stencil kStencil, class Visit>
void for_each_pixel_tile(const ThreadWork<kStencil, true>& thread_work,
                         const PixelsArguments& pixels, const Visit& visit) {
  const int end = thread_work.active ? thread_work.end_job() : 0;
  const int lanes = pixels.stencil.threads.tiles.value;
#pragma unroll 1
  for (int job = thread_work.first_job(lanes) + thread_work.thread.tile; job < end;
       job += thread_work.job_step(lanes)) {
    int n = job;
    const Point position = tile_position<kStencil>(n, pixels.tiles, kRank);
    visit(n, position);
  }
}

template <class T, int kRank, int kPixel>
Image<T, Long, kPixel> pixel_image(void* tensor, const TensorRef& ref, int n, int channel) {
  return {.first = static_cast<T*>(tensor) + n * ref.strides.outer + channel,
          .channel = 1,
          .slice = ref.strides.spatial[0],
          .row = ref.strides.spatial[1],
          .extent = {kRank > 2 ? ref.extent[0] : 1, kRank > 1 ? ref.extent[1] : 1, ref.extent[2]}};
}

template <class T, int kRank, int kPixel, Stencil kStencil>
Image<T, Long, kPixel> source_image(const Pointers& pointers,
                                    const ThreadWork<kStencil, true>& thread_work, int n) {
  constexpr Stencil s = kStencil;
  return pixel_image<T, kRank, kPixel>(s.reversed ? pointers.y : pointers.x,
                                       thread_work.arguments.source, n,
                                       s.source_channel(thread_work.channel));
}

/// Where the window of the tile at this position starts.
template <Stencil kStencil>
Point origin_of(const Point& position) {
  constexpr Stencil s = kStencil;
  return {s.axes[0].origin(position.at[0]), s.axes[1].origin(position.at[1]),
          s.axes[2].origin(position.at[2])};
}

/// kSourcePixel and kTargetPixel are the strides along a row. Knowing them here turns the addresses
/// within a row into constants, and ties the binary to a layer's channels but not to its size.
template <class T, Stencil kStencil, int kRank, template <class, Stencil, bool> class Worker,
          int kSourcePixel, int kTargetPixel>
void depthwise_pixels(const Pointers& pointers, const PixelsArguments& pixels) {
  const StencilArguments& arguments = pixels.stencil;
  const ThreadWork<kStencil, true> thread_work(arguments);
  Worker<T, kStencil, true> worker(pointers, thread_work);
  const auto for_each_tile = [&](const auto& visit) {
    for_each_pixel_tile<kRank>(thread_work, pixels, visit);
  };
  const auto work_directly = [&] {
    if constexpr (kStencil.reversed)
      for_each_tile(
          [&](int n, const Point& position) { worker.work_directly(pointers, n, position); });
  };
  bool goes_by_formula = false;
  if constexpr (kStencil.reversed) {
    goes_by_formula = worker.has_non_finite_weight();
    if (goes_by_formula && !kStencil.backward) {
      work_directly();
      return worker.finish(pointers);
    }
  } else {
    __syncthreads();
  }

  for_each_tile([&](int n, const Point& position) {
    const Point origin = origin_of<kStencil>(position);
    const auto source = source_image<T, kRank, kSourcePixel>(pointers, thread_work, n);
    const auto tiles_of = [&](void* tensor) {
      return pixel_image<T, kRank, kTargetPixel>(tensor, arguments.target, n, thread_work.channel);
    };
    const auto target = tiles_of(target_of<T, kStencil>(pointers));
    const Ends ends = thread_work.ends_at(position);
    if constexpr (kStencil.backward) {
      worker.work(source, origin, tiles_of(pointers.x), target, position, ends);
    } else {
      worker.work(source, origin, target, position, ends);
    }
  });
  if constexpr (kStencil.backward) {
    if (goes_by_formula) {
      worker.restart(pointers);
      work_directly();
    }
  }
  worker.finish(pointers);
}

}  // namespace faltung::gpu::kernels
