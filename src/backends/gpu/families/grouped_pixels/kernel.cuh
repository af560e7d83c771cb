// Channels-last layers with narrow groups in bf16 and f16, down to depthwise ones and up to a
// single group with a few thousand weights. Global memory is the bound.
//
// Boxes of pixels come into a ring of stages as they lie. ldmatrix takes an address for each
// position, so any tap of any tile is one load, and mma.sync multiplies matrices as small as the
// groups are. config.hpp says how the work is shared out.
//
// Here the warps move the boxes themselves. tma_kernel.cuh serves where the TMA can do that.
#pragma once

#include "backends/gpu/families/grouped_pixels/box_cursor.cuh"
#include "backends/gpu/families/grouped_pixels/workers.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedPixelsConfig kConfig>
void grouped_pixels(const Pointers& pointers, const GroupedPixelsArguments& arguments) {
  constexpr GroupedPixelsConfig c = kConfig;
  const PixelSteps<kConfig> steps(arguments);
  BoxCursor<T, kConfig, c.source()> source(source_of<T, kConfig>(pointers), arguments.source);
  BoxCursor<T, kConfig, c.target()> factor(static_cast<T*>(c.reversed ? pointers.x : pointers.y),
                                           arguments.target);
  BoxCursor<T, kConfig, c.target()> target(target_of<T, kConfig>(pointers), arguments.target);

  const auto fetch = [&](int index) {
    if (index < steps.count) {
      if (steps.starts_job(index)) {
        const PixelStep step = steps.at(index);
        source.start(steps.source_origin(step), 0, arguments.source.extent[0]);
        if constexpr (kConfig.has_gradient())
          factor.start(step.job, step.job.at[0], step.job.at[0] + arguments.walk);
      }
      source.load(steps.source_box(index));
      if constexpr (kConfig.has_gradient()) factor.load(steps.factor_box(index));
    }
    end_group_of_copies();
  };
  const auto store = [&](int index) {
    if (steps.starts_job(index)) {
      // The job's first steps complete no slice of its own.
      Origin origin = steps.at(index).job;
      const int first = origin.at[0];
      origin.at[0] -= kConfig.axes[0].kernel - 1;
      target.start(origin, first, first + arguments.walk);
    }
    target.store(steps.results_box(index));
  };

#pragma unroll 1
  for (int step = 0; step < c.stages - 1; ++step) fetch(step);
  PixelWorkers<T, kConfig> workers(pointers, arguments, steps);

#pragma unroll 1
  for (int step = 0;; ++step) {
    // Once this stage has landed, all warps have also left the one before, and written its results.
    await_groups_of_copies<c.stages - 2>();
    __syncthreads();
    fetch(step + c.stages - 1);
    if (c.has_product() && step > 0) store(step - 1);
    if (step == steps.count) break;
    workers.multiply(step);
  }
  workers.finish();
}

}  // namespace faltung::gpu::kernels
