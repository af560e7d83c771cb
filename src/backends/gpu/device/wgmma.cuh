// The operands of wgmma that lie in shared memory as swizzled lines. The product itself has a list
// of registers that depends on the tile, so the host writes it (see codegen/wgmma_text.hpp).
#pragma once

#include "backends/gpu/device/tma.cuh"
#include "backends/gpu/device/wgmma.hpp"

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

/// The word in a register of its own.
inline unsigned copy_of(unsigned word) {
  asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(word));
  return word;
}

/// Waits for all products, after which their sums may be read.
template <int kMatrices, int kCount>
void await_products(float (&sums)[kMatrices][kCount]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kMatrices * kCount; ++i) pin(sums[i / kCount][i % kCount]);
}

}  // namespace faltung::gpu::kernels
