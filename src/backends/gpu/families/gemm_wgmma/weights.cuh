// Between the weight tensor and a matrix whose rows hold all taps, and each tap all its channels:
// packing before a forward or data pass, and the split-K reduction after the weight pass.
#pragma once

#include "backends/gpu/device/split_k.cuh"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

/// A thread's run of kRun channels.
template <int kRun>
struct MatrixRun {
  int row, tap, channel;
  int offset;  ///< In the matrix.

  MatrixRun(const WeightRunsArguments& arguments, int index) : row(index) {
    const int run = arguments.inner_runs.divmod(row);
    tap = arguments.taps.divmod(row);
    channel = (arguments.outer_runs.divmod(row) * arguments.inner_runs.value + run) * kRun;
    const int runs = arguments.outer_runs.value * arguments.inner_runs.value;
    offset = (row * arguments.taps.value + tap) * runs * kRun + channel;
  }

  Weight first(const WeightRunsArguments& arguments) const {
    int depth = tap;
    const int width = arguments.width.divmod(depth);
    const int height = arguments.height.divmod(depth);
    return {{depth, height, width},
            arguments.reversed ? row : channel,
            arguments.reversed ? channel : row};
  }
};

/// With kGrouped a row has the channels of its bundle, and zeros for those of other groups.
template <class T, bool kGrouped>
void wgmma_pack(const Pointers& pointers, const WeightRunsArguments& arguments) {
  constexpr int kRun = kChunkBytes / sizeof(T);
  const DeviceProblem& p = arguments.problem;
  launch_dependents();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= arguments.threads) return;

  const MatrixRun<kRun> run(arguments, index);
  const auto terms = static_cast<int>(arguments.reversed ? p.out_channels : p.in_channels);
  Weight weight = run.first(arguments);
  int term = run.channel;  // Within the row's group.
  if constexpr (kGrouped) {
    int group = run.row;
    const int row = arguments.group_rows.divmod(group);
    int bundle = group;
    term -= arguments.bundled_groups.divmod(bundle) * terms;
    weight.in_channel = arguments.reversed ? row : term;
    weight.out_channel = arguments.reversed ? group * terms + term : run.row;
  }
  const T* const first = weight.address<T>(pointers, p);
  const Long stride = arguments.reversed ? p.w.outer : p.w.channel;
  float values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = within(term + i, terms) ? read(first + i * stride) : 0;
  Pack<T, kRun>::of(values).store(static_cast<T*>(pointers.workspace) + run.offset);
}

/// Adds the partial sums in a fixed order, and rounds once. The last threads have the bias's. With
/// kInPacks, a run of weights is adjacent and aligned.
template <class T, bool kInPacks>
void wgmma_reduce(const Pointers& pointers, const WeightRunsArguments& arguments) {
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
