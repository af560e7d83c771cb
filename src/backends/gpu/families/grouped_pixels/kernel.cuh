// Channels-last layers with narrow groups in bf16 and f16, down to depthwise ones and up to a
// single group with a few thousand weights. Global memory is the bound.
//
// Boxes of pixels come into a ring of stages as they lie. ldmatrix takes an address for each
// position, so any tap of any tile is one load, and mma.sync multiplies matrices as small as the
// groups are. config.hpp says how the work is shared out.
#pragma once

#include "backends/gpu/families/grouped_pixels/gradient.cuh"
#include "backends/gpu/families/grouped_pixels/product.cuh"

namespace faltung::gpu::kernels {

/// In the place of a worker that the pass does not have.
struct NoWorker {
  explicit NoWorker(const auto&... /*arguments*/) {}
};

template <class T, GroupedPixelsConfig kConfig>
void grouped_pixels(const Pointers& pointers, const GroupedPixelsArguments& arguments) {
  constexpr GroupedPixelsConfig c = kConfig;
  constexpr bool kHasProduct = c.product_parts > 0;
  constexpr bool kHasGradient = c.gradient_parts > 0;
  constexpr int kStageBytes = c.stage_bytes();
  constexpr int kSourceBytes = c.source().bytes();
  const PixelSteps<kConfig> steps(arguments);
  const auto stage_of = [](unsigned step) {
    return shared_memory() + step % kConfig.stages * kStageBytes;
  };
  const auto fetch = [&](int index) {
    if (index < steps.count) {
      const auto* const x = static_cast<const T*>(pointers.x);
      const auto* const y = static_cast<const T*>(pointers.y);
      const PixelStep step = steps.at(index);
      BoxShare<kConfig, kConfig.source()>().load(stage_of(index), kConfig.reversed ? y : x,
                                                 arguments.source,
                                                 steps.source_origin(step));
      if constexpr (kHasGradient) {
        BoxShare<kConfig, kConfig.target()>().load(
            stage_of(index) + kSourceBytes, kConfig.reversed ? x : y, arguments.target, steps.target_origin(step, 0));
      }
    }
    end_group_of_copies();
  };

#pragma unroll 1
  for (int step = 0; step < c.stages - 1; ++step) fetch(step);
  Select<kHasProduct, PixelProduct<T, kConfig>, NoWorker> product(pointers, arguments, steps);
  Select<kHasGradient, PixelGradient<T, kConfig>, NoWorker> gradient(pointers, arguments, steps);

#pragma unroll 1
  for (int step = 0;; ++step) {
    // Once this stage has landed, all warps have also left the one before, and written its results.
    await_groups_of_copies<c.stages - 2>();
    __syncthreads();
    fetch(step + c.stages - 1);
    if constexpr (kHasProduct) {
      if (step > 0) product.store(step - 1);
    }
    if (step == steps.count) break;
    if constexpr (kHasProduct) product.multiply(step, stage_of(step));
    if constexpr (kHasGradient) gradient.multiply(step, stage_of(step), stage_of(step) + kSourceBytes);
  }

  if constexpr (kHasGradient) {
    launch_dependents();
    __syncthreads();  // Hazard: the sums may take the place of results.
    gradient.leave_partials();
  }
  if constexpr (kHasProduct) product.repair();
}

}  // namespace faltung::gpu::kernels
