// The part of ptx.cuh that portable kernels use, for AMD's GPUs. None of it depends on the width of
// a wave, and a kernel that uses more does not compile.
#pragma once

namespace faltung::gpu::kernels {

inline char* shared_memory() {
  extern __shared__ __attribute__((aligned(16))) char bytes[];
  return bytes;
}

inline float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned floats_to_f16x2(float low, float high) {
  const auto round = [](float value) -> unsigned {
    return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
  };
  return round(low) | round(high) << 16;
}

inline unsigned floats_to_bf16x2(float low, float high) {
  const auto round = [](float value) -> unsigned {
    const auto bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline unsigned opaque(unsigned value) { return value; }

/// Done at once, so there is nothing to await.
inline void copy_async(void* shared, const void* global, int bytes) {
  if (bytes == 16) {
    __builtin_memcpy(__builtin_assume_aligned(shared, 16), __builtin_assume_aligned(global, 16),
                     16);
    return;
  }
  for (int i = 0; i < 16; ++i) {
    static_cast<char*>(shared)[i] = i < bytes ? static_cast<const char*>(global)[i] : 0;
  }
}

inline void await_copies() {}

/// No launch starts early.
inline void await_last_launch() {}

inline int fresh_thread_index() { return threadIdx.x; }

enum class Format { f16, bf16 };

}  // namespace faltung::gpu::kernels
