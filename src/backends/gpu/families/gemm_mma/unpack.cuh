// The split-K reduction after the weight pass, from the matrices of an implicit GEMM to the weight
// tensor. Deciding a NaN makes it slow to compile, so one kernel serves all shapes.
#pragma once

#include "backends/gpu/device/split_k.cuh"
#include "backends/gpu/families/gemm_mma/config.hpp"

namespace faltung::gpu::kernels {

/// The terms in the partial sums of a run of weights: one for each split, and each position of a
/// cell that the tap serves.
class PartialSums {
 public:
  PartialSums(const GemmUnpackArguments& arguments, int index) : arguments_(arguments) {
    if (arguments.taps_first) tap_[0] = arguments.taps.divmod(index);
    source_ = arguments.source_channels.divmod(index);
    if (!arguments.taps_first) tap_[0] = arguments.taps.divmod(index);
    tap_[2] = arguments.axes[2].kernel.divmod(tap_[0]);
    tap_[1] = arguments.axes[1].kernel.divmod(tap_[0]);
    target_ = arguments.runs.divmod(index) * arguments.run;
    group_ = index;
  }

  /// The weights of the run that exist.
  int count() const {
    const GemmArguments& work = arguments_.work;
    return group_ < work.problem.groups ? min(arguments_.run, work.target_channels - target_) : 0;
  }

  WeightRun run() const {
    const bool reversed = arguments_.reversed;
    return {{{tap_[0], tap_[1], tap_[2]},
             reversed ? target_ : source_,
             group_ * arguments_.work.problem.out_channels + (reversed ? source_ : target_)},
            reversed};
  }

  /// Adds those of the splits `lane`, `lane + lanes` and so on.
  void add_to(SplitSums<float, kLongestRun>& sums, const float* partials, int lane) const {
    const GemmUnpackArguments& g = arguments_;
    const GemmArguments& work = g.work;
    int bundle = group_;
    const int group = g.bundle.divmod(bundle);
    int plane_block = group * work.source_channels + source_;
    const int in_chunk = g.plane_width.divmod(plane_block);
    const int plane = g.planes.divmod(plane_block);
    int column_block = group * work.target_channels + target_;
    int column = g.column_channels.divmod(column_block);
    const int first_k_tile =
        (bundle * work.column_blocks.value + column_block) * work.k_tiles.value;

#pragma unroll 1
    for (int p = 0; p < g.positions; ++p, column += g.column_channels.value) {
      int position[3] = {p};
      position[2] = g.axes[2].cell.divmod(position[0]);
      position[1] = g.axes[1].cell.divmod(position[0]);
      bool is_met = true;
      int k_tile = 0;
      int chunk = 0;
      int folded = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        int j = window_position(a, position[a]);
        is_met &= j >= 0;
        if (a == 2) folded = g.fold.divmod(j);
        chunk = chunk * g.axes[a].part.value + g.axes[a].part.divmod(j);
        k_tile = k_tile * work.parts[a].value + j;
      }
      if (!is_met) continue;
      k_tile = first_k_tile + k_tile * work.plane_blocks.value + plane_block;
      chunk = chunk * g.planes.value + plane;
      const int row = (chunk * g.fold.value + folded) * g.plane_width.value + in_chunk;
      add_column(sums, partials + (Long{k_tile} * g.columns + column) * g.rows + row, lane);
    }
  }

 private:
  /// The position of a window that the tap joins with position p of its cell, or a negative number.
  int window_position(int a, int p) const {
    const CellAxis& cells = arguments_.work.axes[a];
    const DeviceProblem::Axis& axis = arguments_.work.problem.axes[a];
    const FastDivmod& stride = arguments_.axes[a].stride;
    const int reach = tap_[a] * static_cast<int>(axis.dilation) - static_cast<int>(axis.pad);
    const int target = p - cells.shift;
    int source = target * stride.value + reach + cells.pad;
    if (arguments_.reversed) {
      source = target - reach + cells.pad * stride.value;
      if (source < 0 || stride.divmod(source) != 0) return -1;
    }
    return source < 0 ? -1 : arguments_.axes[a].window_step.divide(source);
  }

  void add_column(SplitSums<float, kLongestRun>& sums, const float* terms, int lane) const {
    const GemmUnpackArguments& g = arguments_;
    // All that comes before needs nothing of the product, which may still be under way.
    grid_dependency_wait();
    sums.add_splits<8>(g.work.splits, lane, g.lanes, [&](int split) {
      const float* const first = terms + split * g.split_size;
      Pack<float, kLongestRun> part{};
#pragma unroll
      for (int i = 0; i < kLongestRun; ++i) {
        if (i < g.run) part.words[i] = *advance(first, i, g.rows * sizeof(float));
      }
      return part;
    });
  }

  const GemmUnpackArguments& arguments_;
  int source_;
  int tap_[3];
  int target_;
  int group_;
};

/// Adds the partial sums in a fixed order, and rounds once.
template <class T>
void unpack_gradient(const Pointers& pointers, const GemmUnpackArguments& arguments) {
  const DeviceProblem& p = arguments.work.problem;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const PartialSums terms(arguments, blockIdx.x * per_block + threadIdx.x % per_block);
  const int count = terms.count();
  const WeightRun run = terms.run();
  T* const address = run.first.address<T>(pointers, p);
  const Long stride = run.along_inputs ? p.w.channel : p.w.outer;

  SplitSums<float, kLongestRun> sums{};
  if (count > 0) terms.add_to(sums, static_cast<const float*>(pointers.workspace), lane);
  grid_dependency_wait();  // For the threads that have no terms.

  // Each of the first lanes collects all parts of a weight, and writes it unless it is a NaN that
  // is in doubt.
  auto* const collected = reinterpret_cast<float*>(shared_memory() + kResolverBytes) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) collected[i * blockDim.x] = sums[i];
  __syncthreads();
  unsigned suspects = 0;
#pragma unroll 1
  for (int i = lane; i < count; i += arguments.lanes) {
    float sum = 0;
    float known = 0;  // Without the parts that are NaN.
#pragma unroll 8
    for (int other = 0; other < arguments.lanes; ++other) {
      const float part = (collected + i * blockDim.x)[(other - lane) * per_block];
      sum += part;
      known += part == part ? part : 0;
    }
    if (sum == sum || known != known) {
      write_gradient(address + i * stride, sum, p.epilogue.accumulate);
    } else {
      suspects |= 1U << i;
    }
  }

  if (!__syncthreads_or(suspects != 0)) return;
  NanResolver<T>(pointers, p, run, suspects, collected).resolve();
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    if ((suspects >> i & 1) != 0)
      write_gradient(address + i * stride, collected[i * blockDim.x], p.epilogue.accumulate);
  }
}

}  // namespace faltung::gpu::kernels
