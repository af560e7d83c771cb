// The PTX that families share, each instruction behind a name. Before sm_80, a kernel may use only
// the part that amdgcn.cuh has too.
#pragma once

#if __CUDA_ARCH__ < 800
#include "backends/gpu/device/emulated.cuh"
#endif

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
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(low), "f"(high));
#endif
  return bits;
}

#if __CUDA_ARCH__ >= 800
inline unsigned floats_to_bf16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}

/// Each is one instruction, and lets a NaN through.
inline float at_least(float z, float least) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(least));
  return z;
}
inline float at_most(float z, float most) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(most));
  return z;
}
#endif

/// The hardware's approximations. They are off by a few units in the last place, and take a
/// subnormal number for zero.
inline float quick_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504F));
  return value;
}
inline float quick_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Hides how a value came about, so that the compiler uses it as it is.
inline unsigned opaque(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

/// The same at each call. What is derived from it is then worked out where it is used, rather than
/// held in registers across a loop.
inline int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Hides how an address in global memory came about. NVRTC otherwise stores a pack of f32 at the
/// very start of a row one element at a time.
template <class T>
T* opaque_global(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

/// `count` steps of `bytes` on from an address in global memory, in one instruction. Left to itself
/// the compiler takes up to four.
template <class T>
T* advance(T* pointer, int count, int bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "r"(bytes));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// Loads 16 aligned bytes, or else gives zeros without touching `global`. It takes no branch, and
/// asks the L2 cache for the neighbouring bytes too.
inline void load_or_clear(unsigned (&words)[4], const void* global, bool load) {
  asm volatile(
      "{ .reg .pred load; setp.ne.b32 load, %5, 0;\n"
      "mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;\n"
      "@load ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=&r"(words[0]), "=&r"(words[1]), "=&r"(words[2]), "=&r"(words[3])
      : "l"(global), "r"(int{load}));
}

/// Stores aligned words, or half of one, if it should. It takes no branch.
template <class Word, int kCount>
void store_if(void* global, const Word (&words)[kCount], bool store) {
#define FALTUNG_STORE_IF(text, ...)                                                  \
  asm volatile("{ .reg .pred store; setp.ne.b32 store, %1, 0; @store st.global" text \
               "; }" ::"l"(global),                                                  \
               "r"(int{store}), __VA_ARGS__                                          \
               : "memory")
  if constexpr (sizeof(Word) == 2) {
    FALTUNG_STORE_IF(".b16 [%0], %2", "h"(words[0]));
  } else {
    const auto word = [&](int i) { return __builtin_bit_cast(unsigned, words[i % kCount]); };
    if constexpr (kCount == 1) FALTUNG_STORE_IF(".b32 [%0], %2", "r"(word(0)));
    if constexpr (kCount == 2)
      FALTUNG_STORE_IF(".v2.b32 [%0], {%2, %3}", "r"(word(0)), "r"(word(1)));
    if constexpr (kCount == 4) {
      FALTUNG_STORE_IF(".v4.b32 [%0], {%2, %3, %4, %5}", "r"(word(0)), "r"(word(1)), "r"(word(2)),
                       "r"(word(3)));
    }
  }
#undef FALTUNG_STORE_IF
}

/// Starts bringing the sector at this address into the L2 cache.
inline void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

/// The same for a multiple of 16 aligned bytes. Before sm_90 it does nothing.
inline void prefetch_bulk([[maybe_unused]] const void* global, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Reads 16 bytes of shared memory at each call, where the compiler would keep them in registers.
template <class Value>
Value load_afresh(const Value* shared) {
  struct {
    unsigned a, b, c, d;
  } words;
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.a), "=r"(words.b), "=r"(words.c), "=r"(words.d)
               : "r"(shared_address(shared)));
  return __builtin_bit_cast(Value, words);
}

#if __CUDA_ARCH__ >= 800
/// Starts filling 16 aligned bytes of shared memory: `bytes` from global memory, then zeros.
inline void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

/// Starts copying 4, 8 or 16 aligned bytes, or else writing zeros without touching `global`. The
/// L2 cache is asked for the neighbouring bytes too.
template <int kBytes>
void copy_or_clear(void* shared, const void* global, bool copy) {
#define FALTUNG_COPY(cache)                                                             \
  asm volatile(                                                                         \
      "{ .reg .pred clear; setp.eq.b32 clear, %3, 0;\n"                                 \
      "cp.async." cache                                                                 \
      ".shared.global.L2::256B [%0], [%1], %2, clear; }" ::"r"(shared_address(shared)), \
      "l"(global), "n"(kBytes), "r"(int{copy})                                          \
      : "memory")
  if constexpr (kBytes == 16) {
    FALTUNG_COPY("cg");
  } else {
    FALTUNG_COPY("ca");
  }
#undef FALTUNG_COPY
}

/// Waits for this thread's copies. Other threads see them after a barrier.
inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A thread's copies can form groups, and it can wait for all but the latest few of those.
inline void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPendingGroups>
void await_groups_of_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}
#endif

/// This thread's index, read afresh. What is derived from it is then worked out where it is used,
/// rather than held in registers across a loop.
inline int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

inline void await_warp() { __syncwarp(); }

/// A barrier for the block's first kThreads, which are whole warps.
template <int kThreads>
void await_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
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

/// Rounds to nearest, where tensor cores would cut off.
inline unsigned round_to_tf32(float value) {
  unsigned bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

/// The value of the lane whose index differs from this one's in the bits of `mask`.
inline float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0U, value, mask); }

/// Lets the compiler know that all lanes have this value.
inline int same_in_warp(int value) { return __shfl_sync(~0U, value, 0); }

/// A dependent launch (see Launch) may start once every block of the one before has called the
/// first of these, and calls the second before it reads what that one writes.
inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lies in shared memory. A phase ends when `arrivals` threads have arrived and no copy holds it.
using Barrier = unsigned long long;

inline void start_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

inline void arrive(Barrier* barrier) {
  asm volatile(
      "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
      : "memory");
}

/// The phase lasts until the copies that this thread has started are done.
inline void cp_async_arrive(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

/// Returns once the current phase's number no longer has this parity.
inline void await_phase(Barrier* barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred over; again:\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
#else
      "mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
#endif
      "@!over bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// The rest needs sm_90a.

/// Makes the phase last until copies of so many bytes are done too.
inline void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// Starts copying a multiple of 16 aligned bytes, which the barrier expects.
inline void load_bytes(void* shared, const void* global, int bytes, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

/// Orders ordinary writes to shared memory before bulk copies and warpgroup products.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// A whole warpgroup calls these, with the number of registers that each thread is to have.
template <int kRegisters>
void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// wgmma runs asynchronously, in groups. Its registers are written before the fence, and left alone
/// until the wait.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPendingGroups>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}
/// Keeps the compiler from moving uses of a sum before this point.
inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

/// Names an operand in shared memory (see CoreMatrices). Adding one moves it by 16 bytes.
using Descriptor = unsigned long long;
/// Marks an operand as lines of 128 bytes, whose chunks are swizzled.
inline constexpr Descriptor kSwizzledLines = 1ULL << 62;

inline Descriptor describe_operand(const void* start, int along, int across) {
  return Descriptor{static_cast<unsigned>(across) / 16} << 32 |
         (along / 16U << 16 | shared_address(start) % (1U << 18) / 16);
}

#define FALTUNG_SUMS_4(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define FALTUNG_SUMS_8(i) FALTUNG_SUMS_4(i), FALTUNG_SUMS_4((i) + 4)
#define FALTUNG_SUMS_16(i) FALTUNG_SUMS_8(i), FALTUNG_SUMS_8((i) + 8)
#define FALTUNG_SUMS_32(i) FALTUNG_SUMS_16(i), FALTUNG_SUMS_16((i) + 16)
#define FALTUNG_SUMS_64(i) FALTUNG_SUMS_32(i), FALTUNG_SUMS_32((i) + 32)
#define FALTUNG_NAMES_4 "%0, %1, %2, %3"
#define FALTUNG_NAMES_8 FALTUNG_NAMES_4 ", %4, %5, %6, %7"
#define FALTUNG_NAMES_16 FALTUNG_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FALTUNG_NAMES_32 \
  FALTUNG_NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FALTUNG_NAMES_64                                                             \
  FALTUNG_NAMES_32                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FALTUNG_WGMMA_AS(shape, types, count, operands)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape ".f32." types " {" FALTUNG_NAMES_##count \
               "}, " operands ";"                                                                 \
               : FALTUNG_SUMS_##count(0)                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposed ? 1 : 0))
#define FALTUNG_WGMMA(columns, count, operands, transposed)                                  \
  if constexpr (kColumns == (columns) && kFormat == Format::f16)                             \
    FALTUNG_WGMMA_AS(#columns "k16", "f16.f16", count, operands ", 1, 1, 1, " transposed);   \
  if constexpr (kColumns == (columns) && kFormat == Format::bf16)                            \
    FALTUNG_WGMMA_AS(#columns "k16", "bf16.bf16", count, operands ", 1, 1, 1, " transposed); \
  if constexpr (kColumns == (columns) && kFormat == Format::tf32)                            \
  FALTUNG_WGMMA_AS(#columns "k8", "tf32.tf32", count, operands ", 1, 1, 1")

/// Each of a warpgroup's four warps does what multiply_add<2> does, for kColumns / 8 sets of
/// columns.
template <int kColumns, Format kFormat, bool kTransposed>
void wgmma_multiply_add(float* c, const unsigned* a, Descriptor b) {
  FALTUNG_WGMMA(8, 4, "{%4, %5, %6, %7}, %8", "%9");
  FALTUNG_WGMMA(16, 8, "{%8, %9, %10, %11}, %12", "%13");
  FALTUNG_WGMMA(32, 16, "{%16, %17, %18, %19}, %20", "%21");
  FALTUNG_WGMMA(64, 32, "{%32, %33, %34, %35}, %36", "%37");
  FALTUNG_WGMMA(128, 64, "{%64, %65, %66, %67}, %68", "%69");
}

}  // namespace faltung::gpu::kernels
