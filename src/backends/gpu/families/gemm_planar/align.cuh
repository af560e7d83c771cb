// Copies y for a weight pass, if the TMA cannot take it as it lies. In the copy, zeros fill each
// row up to a word and each slice up to a chunk.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

/// A thread writes one chunk.
template <class T>
void planar_align(const Pointers& pointers, const PlanarAlignArguments& arguments) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  launch_dependents();
  if (index >= arguments.chunks) return;

  const TensorRef& ref = arguments.y;
  int sample = index;
  int row = arguments.slice_chunks.divmod(sample) * kElements;
  int column = arguments.width.divmod(row);
  const int first[3] = {arguments.depth.divmod(sample), row, 0};
  const int channel = arguments.channels.divmod(sample);
  const T* from = static_cast<const T*>(pointers.y) + ref.strides.at(sample, channel, first);
  float values[kElements];
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    values[i] = row < ref.extent[1] && column < ref.extent[2] ? read(from + column) : 0;
    if (++column == arguments.width.value) column = 0, ++row, from += ref.strides.spatial[1];
  }
  char* const copy = static_cast<char*>(pointers.workspace) + arguments.offset;
  Pack<T, kElements>::of(values).store(reinterpret_cast<T*>(copy) + Long{index} * kElements);
}

}  // namespace faltung::gpu::kernels
