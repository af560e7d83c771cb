// The second stage of every weight pass: adds the splits' slabs in a fixed order, and rounds once.
#pragma once

#include "direct.cuh"

namespace faltung::gpu::kernels {

/// Tiled kernels round y up with zeros, and zero times a non-finite x is NaN, so a NaN in a slab
/// may have come from outside the weight's window. Such sums are taken again, directly.
/// Thread i of the first `count` has the sum of `weight_of(i)`.
template <class T, class WeightOf>
Sum<T> settle_nans(const Pointers& pointers, const Geometry& p, int count, bool suspect, Sum<T> sum,
                   const WeightOf& weight_of) {
  if (!__syncthreads_or(suspect)) return sum;
  auto* const result = reinterpret_cast<Sum<T>*>(shared_memory());
  for (int i = 0; i < count; ++i) {
    const bool mine = static_cast<int>(threadIdx.x) == i;
    if (!__syncthreads_or(suspect && mine)) continue;
    const Sum<T> exact = weight_gradient<T>(pointers, p, weight_of(i), 0, p.positions());
    if (threadIdx.x == 0) *result = exact;
    __syncthreads();
    if (mine) sum = *result;
  }
  return sum;
}

template <class T>
void add_slabs(const Pointers& pointers, const SlabArguments& arguments) {
  const Geometry& p = arguments.geometry;
  const Long weights = p.weights();
  const Long sums = weights + arguments.biases;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const Long first = Long{blockIdx.x} * per_block;
  const Long index = first + threadIdx.x % per_block;

  await_last_launch();
  Sum<T> sum = 0;
  if (index < sums) {
    const auto* const column = static_cast<const Sum<T>*>(pointers.workspace) + index;
#pragma unroll 8
    for (int split = lane; split < arguments.splits; split += arguments.lanes) {
      sum += column[split * sums];
    }
  }
  sum = sum_over_lanes(sum, lane, arguments.lanes, per_block);
  sum = settle_nans<T>(pointers, p, per_block, lane == 0 && index < weights && sum != sum, sum,
                       [&](int i) { return Weight::at(p, first + i); });

  if (lane != 0 || index >= sums) return;
  T* const target = index < weights
                        ? Weight::at(p, index).address<T>(pointers, p)
                        : static_cast<T*>(pointers.bias) + (index - weights) * p.bias_stride;
  write(target, sum, p.accumulate);
}

}  // namespace faltung::gpu::kernels
