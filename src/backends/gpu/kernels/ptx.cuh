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

/// This thread's index, read afresh. What is derived from it is then worked out where it is used,
/// rather than held in registers across a loop.
inline int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

inline bool any_in_warp(bool condition) { return __any_sync(~0U, condition) != 0; }

/// The warp loads kCount 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 point to the rows of
/// matrix i. Lane l gets, from each, elements 2 (l % 4) and the next of row l / 4, or of column
/// l / 4 if kTransposed.
template <int kCount, bool kTransposed>
void load_matrices(unsigned* to, const void* row) {
  const unsigned address = shared_address(row);
  if constexpr (kCount == 4 && kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  } else if constexpr (kCount == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  } else if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address));
  }
}

/// What tensor cores multiply. They read 16 bytes of a row at a time: a chunk.
enum class Format { f16, bf16, tf32 };

/// The warp adds the product of 16 rows and 8 columns, each kChunks long, to `c`. Each word holds
/// part of 8 chunks, as load_matrices leaves it; `a` lists its words down, then across. Lane l has
/// columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8, of `c`.
template <int kChunks, Format kFormat>
void multiply_add(float* c, const unsigned* a, const unsigned* b) {
#define FALTUNG_MMA_TWO(shape, type)                                         \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define FALTUNG_MMA_ONE(shape, type)                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type    \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(b[0]))
  if constexpr (kChunks == 2) {
    if constexpr (kFormat == Format::f16) FALTUNG_MMA_TWO("m16n8k16", "f16");
    if constexpr (kFormat == Format::bf16) FALTUNG_MMA_TWO("m16n8k16", "bf16");
    if constexpr (kFormat == Format::tf32) FALTUNG_MMA_TWO("m16n8k8", "tf32");
  } else {
    if constexpr (kFormat == Format::f16) FALTUNG_MMA_ONE("m16n8k8", "f16");
    if constexpr (kFormat == Format::bf16) FALTUNG_MMA_ONE("m16n8k8", "bf16");
    if constexpr (kFormat == Format::tf32) FALTUNG_MMA_ONE("m16n8k4", "tf32");
  }
#undef FALTUNG_MMA_TWO
#undef FALTUNG_MMA_ONE
}

}  // namespace faltung::gpu::kernels
