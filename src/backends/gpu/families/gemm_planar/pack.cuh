// Packs the weights for a forward or data pass, as its k-tiles lie in shared memory:
//
//   group, block of columns, part, block of channels, step, tap of the part, column, two chunks
//
// The chunks are swizzled. In 16 bits a word holds two channels that lie four apart, as a lane has
// them. Columns and channels past the group's last are zero.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

/// Returns whether all its weights are finite. Neighbouring indices read neighbouring taps.
template <class T>
bool pack_chunk(const Pointers& pointers, const PlanarPackArguments& arguments, int index) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const DeviceProblem& p = arguments.problem;
  int tap[3] = {arguments.taps.divmod(index)};
  tap[2] = arguments.width.divmod(tap[0]);
  tap[1] = arguments.height.divmod(tap[0]);
  const int chunk = index % 2;
  index /= 2;
  const int column = arguments.columns.divmod(index);
  const int column_block = arguments.column_blocks.divmod(index);
  const int group = arguments.groups.divmod(index);

  const int own = column_block * arguments.columns.value + column;
  const int term = (2 * index + chunk) * kElements;
  const bool reversed = arguments.reversed;
  const T* const first =
      static_cast<const T*>(pointers.w) +
      p.w.at(group * p.out_channels + (reversed ? term : own), reversed ? own : term, tap);
  const Long terms = own < (reversed ? p.in_channels : p.out_channels)
                         ? (reversed ? p.out_channels : p.in_channels) - term
                         : 0;
  float values[kElements];
  bool finite = true;
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    const int along = sizeof(T) == 2 ? i / 2 + i % 2 * 4 : i;
    values[i] = along < terms ? read(first + along * (reversed ? p.w.outer : p.w.channel)) : 0;
    if constexpr (sizeof(T) == 4) values[i] = __uint_as_float(round_to_tf32(values[i]));
    finite &= is_finite(values[i]);
  }

  const int step = arguments.steps.divmod(index);
  const int row_in_part = arguments.part_height.divmod(tap[1]);
  const int column_in_part = arguments.part_width.divmod(tap[2]);
  int place = group * arguments.column_blocks.value + column_block;
#pragma unroll
  for (int a = 0; a < 3; ++a) place = place * arguments.parts[a] + tap[a];
  place = (place * arguments.channel_blocks + index) * arguments.steps.value + step;
  place = (place * arguments.part_height.value + row_in_part) * arguments.part_width.value +
          column_in_part;
  place = 2 * (place * arguments.columns.value + column) + (chunk ^ column / 4 % 2);
  Pack<T, kElements>::of(values).store(static_cast<T*>(pointers.workspace) +
                                       kPackingBlocks / sizeof(T) + Long{place} * kElements);
  return finite;
}

template <class T>
void planar_pack(const Pointers& pointers, const PlanarPackArguments& arguments) {
  launch_dependents();
  bool finite = true;
#pragma unroll 1
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < arguments.chunks;
       index += kPackingBlocks * blockDim.x) {
    finite &= pack_chunk<T>(pointers, arguments, index);
  }
  const bool is_spoilt = __syncthreads_or(!finite) != 0;
  if (threadIdx.x == 0) static_cast<char*>(pointers.workspace)[blockIdx.x] = is_spoilt;
}

}  // namespace faltung::gpu::kernels
