// What a lane holds of an operand of the tensor cores, and products of those that keep the accuracy
// of their elements.
//
// An f32 is split into a TF32 head and a tail of 2^-11 of its size at most. One product multiplies
// the heads. A second, in bf16, multiplies each tail by the other operand's head. What is left out
// is below 2^-20 of each term.
#pragma once

#include "backends/gpu/device/window_sum.cuh"

namespace faltung::gpu::kernels {

/// The left operand has four words, and the right one two.
template <class T, int kWords>
struct alignas(4 * kWords) Fragment {
  Fragment() = default;
  explicit Fragment(const unsigned* elements) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = elements[i];
  }

  unsigned words[kWords];
};

template <int kWords>
struct alignas(16) Fragment<f32, kWords> {
  Fragment() = default;
  explicit Fragment(const unsigned* elements) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float element = __uint_as_float(elements[i]);
      words[i] = round_to_tf32(element);
      const float head = __uint_as_float(words[i]);
      const float tail = element - head;
      crossed[i] = kWords == 4 ? bf16::pair(tail, head) : bf16::pair(head, tail);
    }
  }

  /// An element that is infinite, or rounds to that, has a NaN for its tail. This drops the tail.
  void keep_infinities(const unsigned* elements) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (is_finite(bf16::low(crossed[i])) && is_finite(bf16::high(crossed[i]))) continue;
      words[i] = elements[i];
      crossed[i] = 0;
    }
  }

  unsigned words[kWords];
  unsigned crossed[kWords];
};

template <class T>
void add_product(float* sums, const Fragment<T, 4>& left, const Fragment<T, 2>& right) {
  if constexpr (sizeof(T) == 4) {
    multiply_add<2, Format::bf16>(sums, left.crossed, right.crossed);
    multiply_add<2, Format::tf32>(sums, left.words, right.words);
  } else {
    multiply_add<2, T::kFormat>(sums, left.words, right.words);
  }
}

/// Lets `multiply` add a few products to the sums. Tensor cores round towards zero at each step,
/// which f32 would show in a long chain. So its chains start from zero, and plain adders join them.
template <class T, int kCount, class Multiply>
void add_chain(float (&sums)[kCount][4], const Multiply& multiply) {
  if constexpr (sizeof(T) == 4) {
    float chain[kCount][4] = {};
    multiply(chain);
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] += chain[i / 4][i % 4];
  } else {
    multiply(sums);
  }
}

}  // namespace faltung::gpu::kernels
