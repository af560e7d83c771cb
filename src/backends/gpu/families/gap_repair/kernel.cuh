// The repair after a pass on joined sequences, with a block for each channel of x. On finite data a
// block reads its channel's weights and ends, so the launch is most of the cost.
#pragma once

#include "backends/gap_repair.hpp"
#include "backends/gpu/device/elements.cuh"

namespace faltung::gpu::kernels {

template <class T>
struct Unaligned {
  struct Bytes {
    char bytes[sizeof(T)];
  };

  static double load(const void* tensor, Long offset) {
    const Bytes bytes = static_cast<const Bytes*>(tensor)[offset];
    return __builtin_bit_cast(Pack<T, 1>, bytes)[0];
  }
  static void store(void* tensor, Long offset, double value) {
    const auto sum = static_cast<Sum<T>>(value);
    const auto element = Pack<T, 1>::of(&sum);
    static_cast<Bytes*>(tensor)[offset] = __builtin_bit_cast(Bytes, element);
  }
};

template <class T>
void repair_gaps(const Pointers& pointers, const GapRepair& repair) {
  const ChannelRepair<Unaligned<T>> share(
      repair, {pointers.x, pointers.w, pointers.y, pointers.residual, pointers.segments},
      blockIdx.x, threadIdx.x, blockDim.x);
  share.run([](bool flag) { return __syncthreads_or(flag) != 0; });
}

}  // namespace faltung::gpu::kernels
