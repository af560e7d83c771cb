// The end of a weight pass whose threads each hold sums for the same weights: they pass them
// through shared memory, so that one thread can add up all the shares of a weight.
#pragma once

#include "backends/gpu/device/elements.cuh"

namespace faltung::gpu::kernels {

/// Lays out kAtOnce of every thread's `sums` at a time, and calls `add_up(first, count, rows)`. Sum
/// `first + i` of thread t is then `rows[i * pitch + t]`. A pitch of one more than the block's
/// threads keeps a thread's sums in different banks. The whole block calls this.
template <int kAtOnce, class S, int kSums, class AddUp>
void exchange_sums(const S (&sums)[kSums], int pitch, const AddUp& add_up) {
  auto* const rows = reinterpret_cast<S*>(shared_memory());
#pragma unroll
  for (int first = 0; first < kSums; first += kAtOnce) {
    const int count = kSums - first < kAtOnce ? kSums - first : kAtOnce;
    __syncthreads();  // Other threads may still be reading what lies there.
#pragma unroll
    for (int i = 0; i < count; ++i) rows[i * pitch + threadIdx.x] = sums[first + i];
    __syncthreads();
    add_up(first, count, rows);
  }
}

}  // namespace faltung::gpu::kernels
