// The element types, and packs of them that move in one access.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#ifdef __HIP__
#include "backends/gpu/device/amdgcn.cuh"
#else
#include "backends/gpu/device/ptx.cuh"
#endif

namespace faltung::gpu::kernels {

using f32 = float;
using f64 = double;

struct bf16 {
  static constexpr Format kFormat = Format::bf16;
  static constexpr unsigned kOnes = 0x3f803f80;  ///< A pair of them.

  unsigned short bits;

  static float low(unsigned pair) { return __uint_as_float(pair << 16); }
  static float high(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }
  static unsigned pair(float low, float high) { return floats_to_bf16x2(low, high); }
};

struct f16 {
  static constexpr Format kFormat = Format::f16;
  static constexpr unsigned kOnes = 0x3c003c00;

  unsigned short bits;

  static float low(unsigned pair) { return f16_to_float(static_cast<unsigned short>(pair)); }
  static float high(unsigned pair) { return low(pair >> 16); }
  static unsigned pair(float low, float high) { return floats_to_f16x2(low, high); }
};

template <bool kCondition, class Yes, class No>
struct Choice {
  using Type = Yes;
};
template <class Yes, class No>
struct Choice<false, Yes, No> {
  using Type = No;
};
template <bool kCondition, class Yes, class No>
using Select = typename Choice<kCondition, Yes, No>::Type;

/// The type in which sums of T are kept.
template <class T>
using Sum = Select<sizeof(T) == 8, double, float>;

/// N adjacent elements. Pairs of 16-bit ones are held as words, so that they share a register.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr int kPerWord = sizeof(T) == 2 && N > 1 ? 2 : 1;
  using Word = Select<sizeof(T) == 2, Select<N == 1, unsigned short, unsigned>, T>;

  Word words[N / kPerWord];

  static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  void store(T* to) const {
    // As one integer, since the compiler tends to split a store of two words.
    using Whole = Select<sizeof(Pack) == 8, unsigned long long, Pack>;
    *reinterpret_cast<Whole*>(to) = __builtin_bit_cast(Whole, *this);
  }

  Sum<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return i % 2 == 0 ? T::low(words[i / 2]) : T::high(words[i / 2]);
    } else {
      return words[i];
    }
  }

  /// Rounds N sums.
  static Pack of(const Sum<T>* sums) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / kPerWord; ++i) {
      if constexpr (sizeof(T) == 2) {
        pack.words[i] = static_cast<Word>(T::pair(sums[2 * i], N > 1 ? sums[2 * i + 1] : 0));
      } else {
        pack.words[i] = sums[i];
      }
    }
    return pack;
  }
};

template <class T>
Sum<T> read(const T* element) {
  return Pack<T, 1>::load(element)[0];
}

/// Stores a gradient of the weight pass. The other passes store through an Epilogue.
template <class T>
void write_gradient(T* element, Sum<T> sum, bool accumulate) {
  if (accumulate) sum += read(element);
  Pack<T, 1>::of(&sum).store(element);
}

/// A long sum, kept in blocks so that its rounding error grows slowly.
template <class S>
struct BlockedSum {
  static constexpr int kBlock = 512;

  S done = 0;
  S block = 0;
  int count = 0;

  void add(S term) {
    block += term;
    if (++count % kBlock != 0) return;
    done += block;
    block = 0;
  }
  S total() const { return done + block; }
};

/// Adds up `value` over the `lanes` threads that are `stride` apart, in a fixed order; the first of
/// them gets the total. `lanes` is a power of two. Every thread of the block must call this.
template <class S>
S sum_over_lanes(S value, int lane, int lanes, int stride) {
  S* const mine = reinterpret_cast<S*>(shared_memory()) + threadIdx.x;
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) *mine = value;
    __syncthreads();
    if (lane < half) value += mine[half * stride];
  }
  __syncthreads();  // The next call writes the same places.
  return value;
}

}  // namespace faltung::gpu::kernels
