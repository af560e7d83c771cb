// Packs the weights for a forward or data pass that cannot read them in place.
#pragma once

#include "backends/gpu/device/pipeline.hpp"
#include "backends/gpu/families/weight_runs/matrix_run.cuh"

namespace faltung::gpu::kernels {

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

}  // namespace faltung::gpu::kernels
