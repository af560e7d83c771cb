// Depthwise convolution on channels-first tensors, in all three passes and any rank.
//
// A block keeps a few channels and walks a run of boxes: whole planes if they are small, else bands
// of one. While its threads take their tiles from one box in shared memory, the next is on its way.
// Small filters are bound by memory, and from about 5x5 by multiply-adds.
#pragma once

#include "box.cuh"
#include "workers.cuh"

namespace faltung::gpu::kernels {

/// One job: a box of the target, and the box of the source that its windows reach.
template <class T, Stencil kStencil, int kRank, int kCut>
struct BoxPair {
  Box<T, kCut> source;
  Box<T, kCut> target;
  Point shift;  ///< Makes a window's origin relative to the source box.

  BoxPair(const Pointers& pointers, const PlanesArguments& planes,
          const Assignment<kStencil, false>& part, int job)
      : source{planes.stencil.source, planes.source}, target{planes.stencil.target, planes.target} {
    constexpr Stencil s = kStencil;
    const bool odd = (job - part.first_job()) % 2 != 0;
    int source_at[3] = {};
    int target_at[3] = {};
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      source.extent[a] = a < 3 - kRank ? 1 : source.side.extent[a];
      target.extent[a] = a < 3 - kRank ? 1 : target.side.extent[a];
      shift.at[a] = 0;
      if (a > kCut || a < 3 - kRank) continue;

      const StencilAxis axis = s.axes[a];
      const int run = a == 2 ? s.source_run : 1;
      target_at[a] = planes.boxes[a].peel(job) * planes.box[a];
      target.extent[a] = min(planes.box[a], target.extent[a] - target_at[a]);
      const int origin = axis.origin(target_at[a]);
      const int end = origin + axis.reach(target.extent[a]);
      source_at[a] = max(origin, 0) & -run;
      source.extent[a] = max(min((end + run - 1) & -run, source.extent[a]) - source_at[a], 0);
      shift.at[a] = target_at[a] / axis.up * axis.down - source_at[a];
    }

    const int first = s.source_channel(part.first_channel);
    const int last = s.source_channel(part.first_channel + part.channels() - 1);
    source.planes = last - first + s.gathered();
    target.planes = part.channels();
    source.start = odd ? planes.source.start[1] : planes.source.start[0];
    target.start = odd ? planes.target.start[1] : planes.target.start[0];
    source.global = static_cast<T*>(s.reversed ? pointers.y : pointers.x) +
                    source.side.strides.at(job, first, source_at);
    target.global = static_cast<T*>(s.reversed ? pointers.x : pointers.y) +
                    target.side.strides.at(job, part.first_channel, target_at);
  }
};

template <class T, int kCut>
Image<T, int, 1> staged_plane(const Box<T, kCut>& box, int plane) {
  return {.first = box.shared() + plane * box.buffer.plane,
          .channel = box.buffer.plane,
          .slice = box.buffer.slice,
          .row = box.buffer.row,
          .extent = {box.extent[0], box.extent[1], box.extent[2]}};
}

template <class T, int kCut>
Image<T, Long, 1> global_plane(const Box<T, kCut>& box, int plane) {
  const Strides& strides = box.side.strides;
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
  const Assignment<kStencil, false> part(planes.stencil);
  const auto fetch = [&](int job) {
    const Job boxes(pointers, planes, part, job);
    boxes.source.fetch();
    if constexpr (!kWrites) boxes.target.fetch();
  };

  fetch(part.first_job());
  Worker<T, kStencil, false> worker(pointers, part);
  if constexpr (s.reversed) {
    if (worker.finishes_directly(pointers)) return await_copies();
  }
  const int source_plane = s.source_channel(part.channel) - s.source_channel(part.first_channel);
  const int tiles =
      part.active ? planes.tiles[0].value * planes.tiles[1].value * planes.tiles[2].value : 0;

#pragma unroll 1
  for (int job = part.first_job(); job < part.end_job(); ++job) {
    // After this barrier the box is here, and no thread still uses the other buffer.
    await_copies();
    __syncthreads();
    if (job + 1 < part.end_job()) fetch(job + 1);

    const Job boxes(pointers, planes, part, job);
    const auto source = staged_plane(boxes.source, source_plane);
#pragma unroll 1
    for (int tile = part.thread.tile; tile < tiles; tile += planes.stencil.threads.tiles.value) {
      int rest = tile;
      const Point position = peel_position<kStencil>(rest, planes.tiles, kRank);
      Point origin;
#pragma unroll
      for (int a = 0; a < 3; ++a)
        origin.at[a] = s.axes[a].origin(position.at[a]) + boxes.shift.at[a];
      if constexpr (kStaging.target) {
        worker.work(source, origin, staged_plane(boxes.target, part.thread.channel), position);
      } else {
        worker.work(source, origin, global_plane(boxes.target, part.thread.channel), position);
      }
    }

    if constexpr (kWrites && kStaging.target) {
      __syncthreads();
      boxes.target.flush();
    }
  }
  worker.finish(pointers);
}

}  // namespace faltung::gpu::kernels
