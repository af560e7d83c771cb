// All the PTX in the library, each instruction behind a name. It needs sm_80 or later.
#pragma once

namespace faltung::gpu::kernels {

/// The block's shared memory, aligned to 16 bytes.
inline char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

inline float f16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// These round to nearest even, and put `low` into the low half.
inline unsigned floats_to_f16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}

inline unsigned floats_to_bf16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}

/// Hides how a value came about, so that the compiler uses it as it is.
inline unsigned opaque(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Starts filling 16 aligned bytes of shared memory: `bytes` from global memory, then zeros.
inline void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

/// Waits for this thread's copies. Other threads see them after a barrier.
inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace faltung::gpu::kernels
