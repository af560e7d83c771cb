// Depthwise convolution on channels-first tensors, in all passes and any rank.
//
// A block keeps a few channels through all its boxes: whole planes if they are small, else bands
// of one. While its threads take their tiles from one box in shared memory, the next is on its way.
// Small filters are bound by memory, and from about 5x5 by multiply-adds. What a thread does with a
// tile is left to a Worker: StencilForward, StencilWeightGrad or StencilBackward.
#pragma once

#include "backends/gpu/families/depthwise_stencil/backward.cuh"
#include "backends/gpu/families/depthwise_stencil/box_loader.cuh"
#include "backends/gpu/families/depthwise_stencil/forward.cuh"
#include "backends/gpu/families/depthwise_stencil/weight_grad.cuh"

namespace faltung::gpu::kernels {

/// One job: a box of the target, and the box of the source that its windows reach.
template <class T, Stencil kStencil, int kRank, int kCut>
struct BoxPair {
  BoxLoader<T, kCut> source;
  BoxLoader<T, kCut> target;
  Point shift;    ///< Makes a window's origin relative to the source box.
  Point start{};  ///< Of the target box.

  BoxPair(const Pointers& pointers, const PlanesArguments& planes,
          const ThreadWork<kStencil, false>& thread_work, int job, bool odd)
      : source{planes.stencil.source, planes.source}, target{planes.stencil.target, planes.target} {
    constexpr Stencil s = kStencil;
    int source_at[3] = {};
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      source.extent[a] = a < 3 - kRank ? 1 : source.ref.extent[a];
      target.extent[a] = a < 3 - kRank ? 1 : target.ref.extent[a];
      shift.at[a] = 0;
      if (a > kCut || a < 3 - kRank) continue;

      const StencilAxis axis = s.axes[a];
      const int run = a == 2 ? s.source_run : 1;
      start.at[a] = planes.boxes[a].divmod(job) * planes.box[a];
      target.extent[a] = min(planes.box[a], target.extent[a] - start.at[a]);
      const int origin = axis.origin(start.at[a]);
      const int end = origin + axis.reach(target.extent[a]);
      source_at[a] = max(origin, 0) & -run;
      source.extent[a] = max(min((end + run - 1) & -run, source.extent[a]) - source_at[a], 0);
      shift.at[a] = start.at[a] / axis.up * axis.down - source_at[a];
    }

    const int first = s.source_channel(thread_work.first_channel);
    const int last = s.source_channel(thread_work.first_channel + thread_work.channels() - 1);
    source.planes = last - first + s.gathered();
    target.planes = thread_work.channels();
    source.start = odd ? planes.source.start[1] : planes.source.start[0];
    target.start = odd ? planes.target.start[1] : planes.target.start[0];
    source.global = static_cast<T*>(s.reversed ? pointers.y : pointers.x) +
                    source.ref.strides.at(job, first, source_at);
    target.global = target_of<T, kStencil>(pointers) +
                    target.ref.strides.at(job, thread_work.first_channel, start.at);
  }
};

template <class T, int kCut>
Image<T, int, 1> staged_plane(const BoxLoader<T, kCut>& box, int plane) {
  return {.first = box.shared() + plane * box.buffer.plane,
          .channel = box.buffer.plane,
          .slice = box.buffer.slice,
          .row = box.buffer.row,
          .extent = {box.extent[0], box.extent[1], box.extent[2]}};
}

template <class T, int kCut>
Image<T, Long, 1> global_plane(const BoxLoader<T, kCut>& box, int plane) {
  const Strides& strides = box.ref.strides;
  return {.first = box.global + plane * strides.channel,
          .channel = strides.channel,
          .slice = strides.spatial[0],
          .row = strides.spatial[1],
          .extent = {box.extent[0], box.extent[1], box.extent[2]}};
}

template <class T, Stencil kStencil, int kRank, template <class, Stencil, bool> class Worker,
          Staging kStaging>
void depthwise_planes(const Pointers& pointers, const PlanesArguments& planes) {
  using Job = BoxPair<T, kStencil, kRank, kStaging.cut>;
  constexpr Stencil s = kStencil;
  constexpr bool kWrites = Worker<T, kStencil, false>::kWritesTarget;
  const ThreadWork<kStencil, false> thread_work(planes.stencil);
  const auto fetch = [&](int job, bool odd) {
    Job boxes(pointers, planes, thread_work, job, odd);
    boxes.source.fetch();
    // The backward pass stages x in the target's place. Both have one layout.
    if constexpr (kStencil.backward)
      boxes.target.global =
          static_cast<T*>(pointers.x) + (boxes.target.global - static_cast<T*>(pointers.dx));
    if constexpr (Worker<T, kStencil, false>::kReadsTiles) boxes.target.fetch();
  };

  fetch(thread_work.first_job(1), false);
  Worker<T, kStencil, false> worker(pointers, thread_work);
  bool stores = true;
  if constexpr (s.reversed) {
    if (worker.has_non_finite_weight()) {
      Pointers of_data = pointers;
      of_data.x = target_of<T, kStencil>(pointers);
      data_pass_directly<T>(of_data, planes.stencil.problem, thread_work.first_channel,
                            thread_work.channels(), thread_work.block.tile,
                            planes.stencil.grid.tiles.value);
      if (!s.backward) return await_copies();
      stores = false;
    }
  }
  const int source_plane =
      s.source_channel(thread_work.channel) - s.source_channel(thread_work.first_channel);
  const int tiles = thread_work.active
                        ? planes.tiles[0].value * planes.tiles[1].value * planes.tiles[2].value
                        : 0;

  const int step = thread_work.job_step(1);
  bool odd = false;
#pragma unroll 1
  for (int job = thread_work.first_job(1); job < thread_work.end_job(); job += step, odd = !odd) {
    // After this barrier the box is here, and no thread still uses the other buffer.
    await_copies();
    __syncthreads();
    if (job + step < thread_work.end_job()) fetch(job + step, !odd);

    const Job boxes(pointers, planes, thread_work, job, odd);
    const auto source = staged_plane(boxes.source, source_plane);
#pragma unroll 1
    for (int tile = thread_work.thread.tile; tile < tiles;
         tile += planes.stencil.threads.tiles.value) {
      int rest = tile;
      const Point position = tile_position<kStencil>(rest, planes.tiles, kRank);
      Point origin;
      Point in_whole;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        origin.at[a] = s.axes[a].origin(position.at[a]) + boxes.shift.at[a];
        in_whole.at[a] = boxes.start.at[a] + position.at[a];
      }
      const Ends ends = thread_work.ends_at(in_whole);
      const auto staged = staged_plane(boxes.target, thread_work.thread.channel);
      const auto target = [&] {
        if constexpr (kStaging.target) {
          return staged;
        } else {
          auto plane = global_plane(boxes.target, thread_work.thread.channel);
          if (!stores) plane.extent[2] = 0;
          return plane;
        }
      }();
      if constexpr (s.backward) {
        worker.work(source, origin, staged, target, position, ends);
      } else {
        worker.work(source, origin, target, position, ends);
      }
    }

    if constexpr (kWrites && kStaging.target) {
      __syncthreads();
      if (stores) boxes.target.flush();
    }
  }
  worker.finish(pointers);
}

}  // namespace faltung::gpu::kernels
