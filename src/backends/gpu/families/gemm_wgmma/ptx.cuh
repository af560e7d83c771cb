// The instructions of sm_90a that only this family uses.
#pragma once

#include "backends/gpu/device/wgmma.cuh"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

/// A bit for each lane of the warp that meets the condition.
inline unsigned lanes_with(bool condition) { return __ballot_sync(~0U, condition); }

/// Barriers for the threads of one warpgroup. The block's own has the number zero.
inline void await_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}
inline bool any_in_warpgroup(int warpgroup, bool condition) {
  unsigned any;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.b32 own, %2, 0;\n"
      "bar.red.or.pred any, %1, 128, own; selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(warpgroup + 1), "r"(int{condition})
      : "memory");
  return same_in_warp(any) != 0;
}

}  // namespace faltung::gpu::kernels
