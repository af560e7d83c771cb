// The part of ptx.cuh that the Toeplitz kernels use, after the PTX manual, for the runner with
// waves of 32.
#pragma once

#include "backends/gpu/device/amdgcn.cuh"

// NOLINTBEGIN(*-reserved-identifier, readability-identifier-naming)
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}
// NOLINTEND(*-reserved-identifier, readability-identifier-naming)
inline float fabsf(float value) { return __builtin_fabsf(value); }

namespace faltung::gpu::kernels {

template <class Value>
Value load_afresh(const Value* shared) {
  return *shared;
}

template <class T>
T* advance(T* pointer, int count, int bytes) {
  return pointer + 1LL * count * bytes / static_cast<int>(sizeof(T));
}

template <int kBytes>
void copy_or_clear(void* shared, const void* global, bool copy) {
  struct alignas(kBytes) Bytes {
    char each[kBytes];
  };
  *static_cast<Bytes*>(shared) = copy ? *static_cast<const Bytes*>(global) : Bytes{};
}

inline void await_warp() { runner_wave_sum(0); }
inline bool any_in_warp(bool condition) { return runner_wave_sum(condition ? 1 : 0) > 0; }

inline unsigned round_to_tf32(float value) {
  const auto bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}

/// Each lane brings a value, and gets all 32. They last until the warp's next wait but one.
template <class Value>
const Value* gather_in_warp(const Value& own) {
  static Value boards[2][1024];
  static bool turns[1024];
  Value* const board = boards[turns[threadIdx.x] ^= true];
  board[threadIdx.x] = own;
  await_warp();
  return board + threadIdx.x / 32 * 32;
}

template <int kCount, bool kTransposed>
void load_matrices(unsigned* to, const void* row) {
  struct alignas(16) Row {
    unsigned short elements[8];
  };
  const unsigned lane = threadIdx.x % 32;
  const Row* const rows = gather_in_warp(lane < 8 * kCount ? *static_cast<const Row*>(row) : Row{});
  for (int matrix = 0; matrix < kCount; ++matrix) {
    const auto element = [&](unsigned along) -> unsigned {
      return kTransposed ? rows[8 * matrix + along].elements[lane / 4]
                         : rows[8 * matrix + lane / 4].elements[along];
    };
    to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
  }
}

/// Like the tensor cores, it rounds each sum towards zero.
template <int kChunks, Format kFormat>
__attribute__((no_sanitize("address", "alignment"), noinline)) void multiply_add(
    float* c, const unsigned* a, const unsigned* b) {
  constexpr int kEach = kFormat == Format::tf32 ? 1 : 2;
  struct Operands {
    float rows[2][kChunks * kEach];
    float column[kChunks * kEach];
  } own;
  const auto element = [](unsigned word, int i) {
    if (kFormat == Format::f16) return f16_to_float(word >> 16 * i);
    return __uint_as_float(kFormat == Format::tf32 ? word & 0xffffe000 : word >> 16 * i << 16);
  };
  for (int k = 0; k < kChunks * kEach; ++k) {
    for (int half = 0; half < 2; ++half)
      own.rows[half][k] = element(a[k / kEach * 2 + half], k % kEach);
    own.column[k] = element(b[k / kEach], k % kEach);
  }
  const Operands* const lanes = gather_in_warp(own);
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const Operands* const row = lanes + lane / 4 * 4;
    const Operands* const column = lanes + (lane % 4 * 2 + i % 2) * 4;
    double sum = c[i];
    for (int part = 0; part < 4; ++part) {
      for (int k = 0; k < kChunks * kEach; ++k)
        sum += double{row[part].rows[i / 2][k]} * column[part].column[k];
    }
    c[i] = static_cast<float>(sum);
    if (__builtin_fabs(c[i]) > __builtin_fabs(sum))
      c[i] = __uint_as_float(__builtin_bit_cast(unsigned, c[i]) - 1);
  }
}

}  // namespace faltung::gpu::kernels
