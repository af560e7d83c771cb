// The part of ptx.cuh that portable kernels use, for AMD's GPUs. None of it depends on the width of
// a wave, and a kernel that uses more does not compile.
#pragma once

#include "backends/gpu/device/emulated.cuh"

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

inline float quick_exp(float value) { return __expf(value); }
inline float quick_inverse(float value) { return __fdividef(1, value); }

inline unsigned opaque(unsigned value) { return value; }
template <class T>
T* opaque_global(T* address) {
  return address;
}

/// No launch starts early.
inline void launch_dependents() {}
inline void grid_dependency_wait() {}
inline void prefetch_bulk(const void* /*global*/, int /*bytes*/) {}

inline int fresh_thread_index() { return threadIdx.x; }

enum class Format { f16, bf16, tf32 };

}  // namespace faltung::gpu::kernels
