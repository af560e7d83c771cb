// The split-K reduction for partial sums that lie by filter, tap and channel. It loads four at a
// time, and so takes microseconds less than that of device/split_k.cuh.
#pragma once

#include "backends/gpu/device/split_k.cuh"
#include "backends/gpu/families/weight_runs/matrix_run.cuh"

namespace faltung::gpu::kernels {

/// Adds the partial sums in a fixed order, and rounds once. The last threads have the bias's. With
/// kInPacks, a run of weights is adjacent and aligned.
template <class T, bool kInPacks>
void reduce_runs(const Pointers& pointers, const WeightRunsArguments& arguments) {
  constexpr int kRun = WeightRunsArguments::kRun;
  const DeviceProblem& p = arguments.problem;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const int index = blockIdx.x * per_block + threadIdx.x % per_block;
  const bool is_weight = index < arguments.threads;
  const bool exists = Long{index} * kRun < arguments.split_size;
  const MatrixRun<kRun> run(arguments, index);

  const Pointers targets = gradient_targets(pointers, arguments.backward);
  T* const first = is_weight ? run.first(arguments).template address<T>(targets, p)
                             : static_cast<T*>(targets.bias) +
                                   (index - arguments.threads) * kRun * p.epilogue.bias_stride;

  grid_dependency_wait();
  const float* const partials =
      static_cast<const float*>(pointers.workspace) + (is_weight ? run.offset : index * kRun);
  const auto own = SplitSums<float, kRun>::of_lane(
      partials, arguments.split_size, exists ? arguments.splits : 0, lane, arguments.lanes);
  const auto sums = add_up_lanes<T>(pointers, p, own, lane, arguments.lanes, is_weight, [&] {
    return WeightRun{run.first(arguments), /*along_inputs=*/true};
  });
  if (lane != 0 || !exists) return;

  if (kInPacks && is_weight && !p.epilogue.accumulate)
    return Pack<T, kRun>::of(sums.words).store(first);
  const Long stride = is_weight ? p.w.channel : p.epilogue.bias_stride;
#pragma unroll
  for (int i = 0; i < kRun; ++i) write_gradient(first + i * stride, sums[i], p.epilogue.accumulate);
}

}  // namespace faltung::gpu::kernels
