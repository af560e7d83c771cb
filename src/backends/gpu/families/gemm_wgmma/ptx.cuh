// The instructions of sm_90a that only this family uses. The product itself has a list of
// registers that depends on the tile, so the host writes it (see instruction.hpp).
#pragma once

#include "backends/gpu/device/tma.cuh"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

/// The words of a Descriptor. The high one is a constant.
struct WgmmaOperand {
  unsigned low, high;
};

/// Where the tiles start in shared memory.
inline char* tiles() {
  char* const after_barriers = shared_memory() + kWgmmaHeadBytes;
  return after_barriers + -shared_address(after_barriers) % kTileAlignment;
}

/// The same as wgmma counts addresses: in chunks. Sums of these are the cheapest way to each
/// operand, and the time between two products is short.
inline int tiles_in_chunks() { return shared_address(tiles()) % (1U << 18) / kChunkBytes; }

/// An operand of swizzled lines. Its groups of lines are `group_bytes` apart. If the lines run
/// along the rows or columns of the product, rather than along the sum, the next line's worth of
/// those is `panel_bytes` on.
template <int kLineBytes>
WgmmaOperand describe_lines(int start, int group_bytes, int panel_bytes = kChunkBytes) {
  constexpr unsigned kSwizzle = kLineBytes == 128 ? 1 : kLineBytes == 64 ? 2 : 3;
  return {start + (panel_bytes / unsigned{kChunkBytes} << 16),
          group_bytes / kChunkBytes | kSwizzle << 30};
}

/// A bit for each lane of the warp that meets the condition.
inline unsigned lanes_with(bool condition) { return __ballot_sync(~0U, condition); }

/// Fills each half of a word with the top bit of one byte: of `low` and of `high`.
inline unsigned spread_signs(unsigned low, unsigned high, int byte) {
  unsigned word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(0xcc88 + byte * 0x1111));
  return word;
}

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

/// Waits for all products, after which their sums may be read.
template <int kMatrices, int kCount>
void await_products(float (&sums)[kMatrices][kCount]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kMatrices * kCount; ++i) pin(sums[i / kCount][i % kCount]);
}

}  // namespace faltung::gpu::kernels
