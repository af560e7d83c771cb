// The second kernel of a weight pass: adds the splits' partial sums in order, and rounds once.
#pragma once

#include "backends/gpu/device/nan_resolver.cuh"

namespace faltung::gpu::kernels {

/// Adds up the parts that `lanes` threads have of kCount weights, and decides each NaN among the
/// totals, which the first lane gets. The whole block calls this. `run()` says which weights they
/// are, if they `are_weights` at all.
template <class T, int kCount, class Run>
void add_up_lanes(const Pointers& pointers, const DeviceProblem& p, Sum<T> (&sums)[kCount],
                  int lane, int lanes, bool are_weights, const Run& run) {
  const int per_block = blockDim.x / lanes;
  Sum<T> known[kCount];  // Without the parts that are NaN.
  unsigned suspects = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    known[i] = sums[i] == sums[i] ? sums[i] : 0;
    sums[i] = sum_over_lanes(sums[i], lane, lanes, per_block);
    suspects |= sums[i] != sums[i] && lane == 0 && are_weights ? 1U << i : 0;
  }
  if (!__syncthreads_or(suspects != 0)) return;

#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    known[i] = sum_over_lanes(known[i], lane, lanes, per_block);
    if (known[i] != known[i]) suspects &= ~(1U << i);
  }
  auto* const resolved = reinterpret_cast<Sum<T>*>(shared_memory() + kResolverBytes) + threadIdx.x;
  NanResolver<T>(pointers, p, run(), suspects, resolved).resolve();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((suspects >> i & 1) != 0) sums[i] = resolved[i * blockDim.x];
  }
}

/// A bias gradient alone has no NaN to decide, and without that the kernel compiles in a tenth of
/// the time. A first step waits for it.
template <class T, bool kHasWeights>
void reduce_split_k(const Pointers& pointers, const SplitKArguments& arguments) {
  const DeviceProblem& p = arguments.problem;
  const Long weights = kHasWeights ? p.weights() : 0;
  const Long sums = weights + arguments.biases;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const Long index = Long{blockIdx.x} * per_block + threadIdx.x % per_block;

  Pointers targets = pointers;
  if (arguments.backward) {
    targets.w = pointers.dw;
    targets.bias = pointers.db;
  }
  T* const target = index >= weights
                        ? static_cast<T*>(targets.bias) + (index - weights) * p.epilogue.bias_stride
                    : arguments.dense ? static_cast<T*>(targets.w) + index
                                      : Weight::at(p, index).address<T>(targets, p);

  grid_dependency_wait();
  Sum<T> sum[1] = {};
  if (index < sums) {
    const auto* const column = static_cast<const Sum<T>*>(pointers.workspace) + index;
#pragma unroll 8
    for (int split = lane; split < arguments.splits; split += arguments.lanes) {
      sum[0] += column[split * sums];
    }
  }
  if constexpr (kHasWeights) {
    add_up_lanes<T>(pointers, p, sum, lane, arguments.lanes, index < weights,
                    [&] { return WeightRun{Weight::at(p, index)}; });
  } else {
    sum[0] = sum_over_lanes(sum[0], lane, arguments.lanes, per_block);
  }

  if (lane == 0 && index < sums) write_gradient(target, sum[0], p.epilogue.accumulate);
}

}  // namespace faltung::gpu::kernels
