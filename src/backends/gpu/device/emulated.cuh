// Plain code for instructions that came with sm_80, for NVIDIA's earlier GPUs and for AMD's.
#pragma once

namespace faltung::gpu::kernels {

inline unsigned floats_to_bf16x2(float low, float high) {
  const auto round = [](float value) -> unsigned {
    const auto bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

/// Done at once, so there is nothing to await.
inline void copy_async(void* shared, const void* global, int bytes) {
  struct alignas(16) Chunk {
    unsigned words[4];
  };
  if (bytes == 16) {
    *static_cast<Chunk*>(shared) = *static_cast<const Chunk*>(global);
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 16; ++i) {
    static_cast<char*>(shared)[i] = i < bytes ? static_cast<const char*>(global)[i] : 0;
  }
}

inline void await_copies() {}

}  // namespace faltung::gpu::kernels
