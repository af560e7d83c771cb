// The second kernel of a weight pass: adds the splits' partial sums in order, and rounds once.
#pragma once

#include "backends/gpu/device/nan_resolver.cuh"

namespace faltung::gpu::kernels {

/// Sums of kCount adjacent weights.
template <class S, int kCount>
struct SplitSums : Pack<S, kCount> {
  void operator+=(const Pack<S, kCount>& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) this->words[i] += other[i];
  }

  /// Adds a lane's part: `load(split)` for the splits from `lane` on, in steps of `lanes`.
  template <int kInFlight, class Load>
  void add_splits(int splits, int lane, int lanes, const Load& load) {
#pragma unroll 1
    for (int first = lane; first < splits; first += kInFlight * lanes) {
      // Hazard: an unrolled loop would test for its end between the loads, and wait for each.
      Pack<S, kCount> parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int split = first + i * lanes;
        if (split < splits) parts[i] = load(split);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) *this += parts[i];
    }
  }

  /// That part of splits which lie `stride` sums apart.
  static SplitSums of_lane(const S* partials, Long stride, int splits, int lane, int lanes) {
    SplitSums sums{};
    sums.template add_splits<8>(splits, lane, lanes, [&](int split) {
      return Pack<S, kCount>::load(partials + split * stride);
    });
    return sums;
  }
};

/// Adds up the parts that `lanes` threads have of kCount weights, and decides each NaN among the
/// totals, which the first lane gets. The whole block calls this. `run()` says which weights they
/// are, if they `are_weights` at all.
template <class T, int kCount, class Run>
SplitSums<Sum<T>, kCount> add_up_lanes(const Pointers& pointers, const DeviceProblem& p,
                                       SplitSums<Sum<T>, kCount> own, int lane, int lanes,
                                       bool are_weights, const Run& run) {
  const int per_block = blockDim.x / lanes;
  auto sums = sum_over_lanes(own, lane, lanes, per_block);
  unsigned suspects = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    suspects |= sums[i] != sums[i] && lane == 0 && are_weights ? 1U << i : 0;
  if (!__syncthreads_or(suspects != 0)) return sums;

#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // Without the parts that are NaN.
    const Sum<T> known = sum_over_lanes(own[i] == own[i] ? own[i] : 0, lane, lanes, per_block);
    if (known != known) suspects &= ~(1U << i);
  }
  auto* const resolved = reinterpret_cast<Sum<T>*>(shared_memory() + kResolverBytes) + threadIdx.x;
  NanResolver<T>(pointers, p, run(), suspects, resolved).resolve();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((suspects >> i & 1) != 0) sums.words[i] = resolved[i * blockDim.x];
  }
  return sums;
}

/// With w and the bias where a reduction writes, which in a backward pass is dw and db.
inline Pointers gradient_targets(Pointers pointers, bool backward) {
  if (backward) pointers.w = pointers.dw, pointers.bias = pointers.db;
  return pointers;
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

  const Pointers targets = gradient_targets(pointers, arguments.backward);
  T* const target = index >= weights
                        ? static_cast<T*>(targets.bias) + (index - weights) * p.epilogue.bias_stride
                    : arguments.dense ? static_cast<T*>(targets.w) + index
                                      : Weight::at(p, index).address<T>(targets, p);

  grid_dependency_wait();
  auto sum =
      SplitSums<Sum<T>, 1>::of_lane(static_cast<const Sum<T>*>(pointers.workspace) + index, sums,
                                    index < sums ? arguments.splits : 0, lane, arguments.lanes);
  if constexpr (kHasWeights) {
    sum = add_up_lanes<T>(pointers, p, sum, lane, arguments.lanes, index < weights,
                          [&] { return WeightRun{Weight::at(p, index)}; });
  } else {
    sum = sum_over_lanes(sum, lane, arguments.lanes, per_block);
  }

  if (lane == 0 && index < sums) write_gradient(target, sum[0], p.epilogue.accumulate);
}

}  // namespace faltung::gpu::kernels
