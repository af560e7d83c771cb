// Between the weight tensor and the matrices of an implicit GEMM: packing before the forward and
// data passes, and the split-K reduction after the weight pass.
#pragma once

#include "backends/gpu/device/split_k.cuh"
#include "backends/gpu/families/gemm_mma/config.hpp"

namespace faltung::gpu::kernels {

/// The tap that joins position j of a window and position p of its cell, or a negative number.
inline int tap_between(const GemmWeightsArguments& arguments, int a, int j, int p) {
  const CellAxis& cells = arguments.work.axes[a];
  const DeviceProblem::Axis& axis = arguments.work.problem.axes[a];
  const int source = j * cells.dilation - cells.pad;
  const int target = p - cells.shift;
  const int x = arguments.gemm.reversed ? target : source;
  const int y = arguments.gemm.reversed ? source : target;
  const int reach = x + static_cast<int>(axis.pad) - y * static_cast<int>(axis.stride);
  const int tap = axis.dilation == 1 ? reach : reach / static_cast<int>(axis.dilation);
  return tap * static_cast<int>(axis.dilation) == reach && tap < axis.kernel ? tap : -1;
}

/// The position of a window that `tap` joins with position p of its cell, or a negative number.
inline int window_position(const GemmWeightsArguments& arguments, int a, int tap, int p) {
  const CellAxis& cells = arguments.work.axes[a];
  const DeviceProblem::Axis& axis = arguments.work.problem.axes[a];
  const auto stride = static_cast<int>(axis.stride);
  const auto reach = static_cast<int>(tap * axis.dilation - axis.pad);
  const int target = p - cells.shift;
  if (!arguments.gemm.reversed) return (target * stride + reach + cells.pad) / cells.dilation;
  if ((target - reach) % stride != 0) return -1;
  return ((target - reach) / stride + cells.pad) / cells.dilation;
}

/// One thread for each chunk. They lie by column block, k-tile, chunk of the k-tile, and column.
template <class T>
void pack_weights(const Pointers& pointers, const GemmWeightsArguments& arguments) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const GemmArguments& work = arguments.work;
  const GemmConfig& g = arguments.gemm;
  const int taps = (2 * g.steps() - 1) / g.source.planes + 1;

  launch_dependents();

  // Neighbouring threads read neighbouring weights.
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned digits[3];
#pragma unroll
  for (int pace = 0; pace < 3; ++pace) {
    const int radices[3] = {taps, g.source.planes, g.columns.count};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (arguments.pace[i] != pace) continue;
      digits[i] = index % radices[i];
      index /= radices[i];
    }
  }
  const auto [tap_index, plane, operand_column] = digits;
  const int chunk = tap_index * g.source.planes + plane;
  int bundle = index;
  int k_tile = work.k_tiles.divmod(bundle);
  const int column_block = work.column_blocks.divmod(bundle);
  if (bundle >= work.bundles.value || chunk >= 2 * g.steps()) return;

  const unsigned column = g.columns.of_operand(operand_column);
  const Coord position = g.columns.position(column);
  const int target = column_block * g.columns.channels + g.columns.channel(column);
  const int group = target / work.target_channels;
  const int first_source =
      (work.plane_blocks.divmod(k_tile) * g.source.planes + plane) * g.source.width -
      group * work.source_channels;
  Coord window = Coord::of(tap_index, g.part[0], g.part[1], g.part[2]);
  int tap[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    window.at[a] += work.parts[a].divmod(k_tile) * g.part[a];
    tap[a] = tap_between(arguments, a, window.at[a], position.at[a]);
  }
  const DeviceProblem& p = work.problem;
  const Long whole_group = Long{bundle} * work.bundle + group;
  const bool exists = chunk < g.chunks() && column < g.columns.used() && group < work.bundle &&
                      whole_group < p.groups;

  const int own = target - group * work.target_channels;
  const int first_tap[3] = {tap[0], tap[1], 0};
  const T* const row = static_cast<const T*>(pointers.w) +
                       p.w.at(whole_group * p.out_channels + (g.reversed ? 0 : own),
                              g.reversed ? own : 0, first_tap);
  const Long source_stride = g.reversed ? p.w.outer : p.w.channel;

  float values[kElements];
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    const int source = first_source + (i & (g.source.width - 1));
    if (g.source.fold > 1) {
      const int j = window.at[2] * g.source.fold + i * g.source.fold / kElements;
      tap[2] = tap_between(arguments, 2, j, position.at[2]);
    }
    const bool present =
        exists && within(source, work.source_channels) && (tap[0] | tap[1] | tap[2]) >= 0;
    values[i] = present ? read(row + source * source_stride + tap[2] * p.w.spatial[2]) : 0;
    if constexpr (sizeof(T) == 4) values[i] = __uint_as_float(round_to_tf32(values[i]));
  }
  const Long place = (Long{index} * 2 * g.steps() + chunk) * g.columns.count + operand_column;
  Pack<T, kElements>::of(values).store(static_cast<T*>(pointers.workspace) + place * kElements);
}

/// The terms in the partial sums of a run of weights: one for each split, and each position of a
/// cell that the tap serves.
class PartialSums {
 public:
  PartialSums(const GemmWeightsArguments& arguments, unsigned index) : arguments_(arguments) {
    const GemmArguments& work = arguments.work;
    const auto& axes = work.problem.axes;
    const auto taps = static_cast<unsigned>(work.problem.taps());
    const unsigned runs = (work.target_channels - 1) / arguments.run + 1;
    const unsigned run = index / (taps * work.source_channels);
    index -= run * taps * work.source_channels;
    source_ = arguments.taps_first ? index / taps : index % work.source_channels;
    tap_ = Coord::of(arguments.taps_first ? index : index / work.source_channels, axes[0].kernel,
                     axes[1].kernel, axes[2].kernel);
    target_ = run % runs * arguments.run;
    group_ = run / runs;
  }

  /// The weights of the run that exist.
  int count() const {
    const GemmArguments& work = arguments_.work;
    if (group_ >= work.problem.groups) return 0;
    return min(arguments_.run, work.target_channels - static_cast<int>(target_));
  }

  WeightRun run() const {
    const bool reversed = arguments_.gemm.reversed;
    return {{{tap_.at[0], tap_.at[1], tap_.at[2]},
             reversed ? target_ : source_,
             group_ * arguments_.work.problem.out_channels + (reversed ? source_ : target_)},
            reversed};
  }

  /// Adds those of the splits `lane`, `lane + lanes` and so on.
  void add_to(SplitSums<float, kLongestRun>& sums, const float* partials, int lane) const {
    const GemmArguments& work = arguments_.work;
    const GemmConfig& g = arguments_.gemm;
    const unsigned elements = g.source.width * g.source.fold;
    const unsigned rows = g.chunks() * elements;
    const Long partials_size = Long{rows} * g.columns.count;
    const Long split_size =
        partials_size * work.k_tiles.value * work.column_blocks.value * work.bundles.value;
    const unsigned source = group_ % work.bundle * work.source_channels + source_;
    const unsigned target = group_ % work.bundle * work.target_channels + target_;
    const unsigned plane = source / g.source.width;
    const Long column_block =
        group_ / work.bundle * work.column_blocks.value + target / g.columns.channels;

    for (int p = 0; p < g.columns.positions(); ++p) {
      const Coord position = g.columns.position(p * g.columns.channels);
      int j[3];
#pragma unroll
      for (int a = 0; a < 3; ++a) j[a] = window_position(arguments_, a, tap_.at[a], position.at[a]);
      if ((j[0] | j[1] | j[2]) < 0) continue;
      unsigned k_tile = 0;
      unsigned chunk = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const unsigned held = a == 2 ? j[a] / g.source.fold : j[a];
        k_tile = k_tile * work.parts[a].value + held / g.part[a];
        chunk = chunk * g.part[a] + held % g.part[a];
      }
      k_tile = k_tile * work.plane_blocks.value + plane / g.source.planes;
      chunk = chunk * g.source.planes + plane % g.source.planes;
      const unsigned row =
          chunk * elements + j[2] % g.source.fold * g.source.width + source % g.source.width;
      const unsigned column = p * g.columns.channels + target % g.columns.channels;
      const float* const terms = partials +
                                 (column_block * work.k_tiles.value + k_tile) * partials_size +
                                 column * rows + row;
      sums.add_splits<kInFlight>(work.splits, lane, arguments_.lanes, [&](int split) {
        Pack<float, kLongestRun> part{};
#pragma unroll
        for (int i = 0; i < kLongestRun; ++i) {
          const float* const term = advance(terms + split * split_size, i, rows * sizeof(float));
          if (i < arguments_.run) part.words[i] = *term;
        }
        return part;
      });
    }
  }

 private:
  static constexpr int kInFlight = 4;

  const GemmWeightsArguments& arguments_;
  unsigned source_;
  Coord tap_;
  unsigned target_;
  unsigned group_;
};

/// Adds the partial sums in a fixed order, and rounds once.
template <class T>
void unpack_gradient(const Pointers& pointers, const GemmWeightsArguments& arguments) {
  const DeviceProblem& p = arguments.work.problem;
  const int per_block = blockDim.x / arguments.lanes;
  const int lane = threadIdx.x / per_block;
  const PartialSums terms(arguments, blockIdx.x * per_block + threadIdx.x % per_block);
  const int count = terms.count();

  grid_dependency_wait();
  SplitSums<float, kLongestRun> sums{};
  if (count > 0) terms.add_to(sums, static_cast<const float*>(pointers.workspace), lane);

  // Each of the first lanes collects all parts of a weight, and writes it unless it is a NaN that
  // is in doubt.
  auto* const collected = reinterpret_cast<float*>(shared_memory() + kResolverBytes) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) collected[i * blockDim.x] = sums[i];
  __syncthreads();
  const WeightRun run = terms.run();
  T* const address = run.first.address<T>(pointers, p);
  const Long stride = run.along_inputs ? p.w.channel : p.w.outer;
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
