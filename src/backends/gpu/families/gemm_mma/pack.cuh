// Packs the weights into the matrices of an implicit GEMM, before a forward or data pass. The
// product waits for this kernel, whose time is the length of one thread's chain of instructions.
// So it is compiled for the shape of a k-tile, which makes constants of most divisors.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/gemm_mma/config.hpp"

namespace faltung::gpu::kernels {

/// The tap that joins position j of a window and position p of its cell, or a negative number.
template <bool kReversed>
int tap_between(const GemmPackArguments& arguments, int a, int j, int p) {
  const CellAxis& cells = arguments.work.axes[a];
  const DeviceProblem::Axis& axis = arguments.work.problem.axes[a];
  const int source = j * cells.dilation - cells.pad;
  const int target = p - cells.shift;
  const int x = kReversed ? target : source;
  const int y = kReversed ? source : target;
  const int reach = x + static_cast<int>(axis.pad) - y * static_cast<int>(axis.stride);
  int tap = reach;
  const bool is_whole = reach >= 0 && arguments.dilations[a].divmod(tap) == 0;
  return is_whole && tap < static_cast<int>(axis.kernel) ? tap : -1;
}

/// One thread for each chunk. They lie by column block, k-tile, chunk of the k-tile, and column.
template <class T, GemmPacking kPacking>
void pack_weights(const Pointers& pointers, const GemmPackArguments& arguments) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const GemmArguments& work = arguments.work;
  constexpr GemmPacking g = kPacking;

  launch_dependents();

  // Neighbouring threads read neighbouring weights.
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned digits[3];
#pragma unroll
  for (int pace = 0; pace < 3; ++pace) {
    const int radices[3] = {g.taps(), g.planes, g.columns.count};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (g.pace[i] != pace) continue;
      digits[i] = index % radices[i];
      index /= radices[i];
    }
  }
  const auto [tap_index, plane, operand_column] = digits;
  const int chunk = tap_index * g.planes + plane;
  int bundle = index;
  int k_tile = work.k_tiles.divmod(bundle);
  const int column_block = work.column_blocks.divmod(bundle);
  if (bundle >= work.bundles.value || chunk >= 2 * g.steps()) return;

  const unsigned column = g.columns.of_operand(operand_column);
  const Coord position = g.columns.position(column);
  const int target = column_block * g.columns.channels + g.columns.channel(column);
  const int group = arguments.target_channels.divide(target);
  const int first_source = (work.plane_blocks.divmod(k_tile) * g.planes + plane) * g.width -
                           group * work.source_channels;
  Coord window = Coord::of(tap_index, g.part[0], g.part[1], g.part[2]);
  int tap[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    window.at[a] += work.parts[a].divmod(k_tile) * g.part[a];
    tap[a] = tap_between<g.reversed>(arguments, a, window.at[a], position.at[a]);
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
    const int source = first_source + (i & (g.width - 1));
    if (g.fold > 1) {
      const int j = window.at[2] * g.fold + i * g.fold / kElements;
      tap[2] = tap_between<g.reversed>(arguments, 2, j, position.at[2]);
    }
    const bool present =
        exists && within(source, work.source_channels) && (tap[0] | tap[1] | tap[2]) >= 0;
    values[i] = present ? read(row + source * source_stride + tap[2] * p.w.spatial[2]) : 0;
    if constexpr (sizeof(T) == 4) values[i] = __uint_as_float(round_to_tf32(values[i]));
  }
  const Long place = (Long{index} * 2 * g.steps() + chunk) * g.columns.count + operand_column;
  Pack<T, kElements>::of(values).store(static_cast<T*>(pointers.workspace) + place * kElements);
}

}  // namespace faltung::gpu::kernels
