// kernel.cuh on sm_90, for pixels of whole chunks. One thread has the TMA bring the boxes, and
// another has it take the results away, so the warps do little but multiply.
#pragma once

#include "backends/gpu/device/tma.cuh"
#include "backends/gpu/families/grouped_pixels/workers.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedPixelsConfig kConfig>
void grouped_pixels_tma(const Pointers& pointers, const GroupedPixelsTmaArguments& maps) {
  constexpr GroupedPixelsConfig c = kConfig;
  constexpr int kBytes =
      c.source().moved_bytes() + (c.has_gradient() ? c.target().moved_bytes() : 0);
  extern __shared__ __align__(kTileAlignment) char aligned_bytes[];
  Barrier* const landed = reinterpret_cast<Barrier*>(aligned_bytes + c.barriers_start());
  const GroupedPixelsArguments& arguments = maps.rest;
  const PixelSteps<kConfig> steps(arguments);
  const bool fetches = threadIdx.x == 0;
  const bool stores = c.has_product() && threadIdx.x == c.threads() - 32;

  const auto fetch = [&](int index) {
    if (index >= steps.count) return;
    const PixelStep step = steps.at(index);
    Barrier* const barrier = landed + unsigned(index) % kConfig.stages;
    arrive_expecting(barrier, kBytes);
    load_box(steps.source_box(index), maps.source, steps.source_origin(step), barrier);
    if constexpr (kConfig.has_gradient())
      load_box(steps.factor_box(index), maps.others[0], steps.target_origin(step, 0), barrier);
  };

#pragma unroll 1
  for (int stage = 0; stage < c.stages && fetches; ++stage) {
    start_barrier(landed + stage, 1);
    fence_proxy_async();
    fetch(stage);
  }
  if (stores) prefetch_map(maps.others[c.has_gradient()]);
  PixelWorkers<T, kConfig> workers(pointers, arguments, steps);
  __syncthreads();

#pragma unroll 1
  for (unsigned step = 0; step < steps.count; ++step) {
    await_phase(landed + step % c.stages, step / c.stages % 2);
    workers.multiply(step);
    // Hazard: the TMA reads what ordinary stores wrote, and the next step writes over the results
    // of the one before.
    if constexpr (c.has_product()) fence_proxy_async();
    if (stores) await_stored_boxes();
    __syncthreads();
    if (fetches) fetch(step + c.stages);
    if (!stores) continue;
    const Origin origin = steps.target_origin(steps.at(step), c.axes[0].kernel - 1);
    if (origin.at[0] >= 0)
      store_box(steps.results_box(step), maps.others[c.has_gradient()], origin);
  }
  if (stores) await_written_boxes();
  workers.finish();
}

}  // namespace faltung::gpu::kernels
