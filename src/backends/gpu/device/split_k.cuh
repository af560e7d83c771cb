// The second kernel of a weight pass: adds the splits' partial sums in order, and rounds once.
#pragma once

#include "backends/gpu/device/nan_resolver.cuh"

namespace faltung::gpu::kernels {

template <class T>
void reduce_split_k(const Pointers& pointers, const SplitKArguments& arguments) {
  const DeviceProblem& p = arguments.problem;
  const Long weights = p.weights();
  const Long sums = weights + arguments.biases;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const Long index = Long{blockIdx.x} * per_block + threadIdx.x % per_block;

  grid_dependency_wait();
  Sum<T> part = 0;
  if (index < sums) {
    const auto* const column = static_cast<const Sum<T>*>(pointers.workspace) + index;
#pragma unroll 8
    for (int split = lane; split < arguments.splits; split += arguments.lanes) {
      part += column[split * sums];
    }
  }
  Sum<T> sum = sum_over_lanes(part, lane, arguments.lanes, per_block);
  if (__syncthreads_or(sum != sum)) {
    const Sum<T> known = sum_over_lanes(part == part ? part : 0, lane, arguments.lanes, per_block);
    const bool suspect = lane == 0 && index < weights && sum != sum && known == known;
    auto* const resolved =
        reinterpret_cast<Sum<T>*>(shared_memory() + kResolverBytes) + threadIdx.x;
    NanResolver<T>(pointers, p, {Weight::at(p, index)}, suspect ? 1 : 0, resolved).resolve();
    if (suspect) sum = *resolved;
  }

  if (lane != 0 || index >= sums) return;
  T* const target =
      index < weights ? Weight::at(p, index).address<T>(pointers, p)
                      : static_cast<T*>(pointers.bias) + (index - weights) * p.epilogue.bias_stride;
  write_gradient(target, sum, p.epilogue.accumulate);
}

}  // namespace faltung::gpu::kernels
