// How both kernels reach x where it is no plain matrix: in patches, and in a strided data pass.
#pragma once

#include "backends/gpu/device/swizzled_tile.cuh"
#include "backends/gpu/families/pointwise/config.hpp"

namespace faltung::gpu::kernels {

/// As `load_tile`, with a patch in each line. Neighbouring lines then lie together in x.
template <SwizzledTile kTile, int kVector, class T>
void load_patches(char* to, const T* x, const PointwiseArguments& arguments, int first_patch,
                  int start) {
  constexpr unsigned kLanes = kStrip / kVector;
  const unsigned thread = fresh_thread_index();
  const unsigned line = thread % kWarpgroupThreads / kLanes;
  const unsigned along = thread % kLanes * kVector;
  const unsigned place = kTile.offset(line, along);
#pragma unroll
  for (int strip = 0; strip < kTile.length; strip += kStrip) {
    const int at = start + strip + along;
    const bool exists = at < arguments.patch_elements.count;
    const int lines = exists ? arguments.patches.count - first_patch - line : 0;
    const T* const element = x + arguments.patch_elements.offset(exists ? at : 0);
#pragma unroll
    for (int i = 0; i < kTile.lines; i += kWarpgroupThreads / kLanes) {
      const int patch = min(first_patch + static_cast<int>(line) + i, arguments.patches.count - 1);
      copy_or_clear<kVector * sizeof(T)>(
          to + kTile.moved(place, i, strip),
          advance(element, arguments.patches.offset(patch), sizeof(T)), i < lines);
    }
  }
}

/// The place of this position in a line of the result.
template <int kRowStride, class T>
T* result_at(const PointwiseArguments& arguments, T* line, int position) {
  if constexpr (kRowStride == 0) {
    const Long offset = arguments.result.offset(position * (sizeof(T) / sizeof(bf16)));
    return reinterpret_cast<T*>(reinterpret_cast<bf16*>(line) + offset);
  } else {
    const StridedRows& rows = arguments.strided;
    const int column = rows.width.divmod(position);
    const int row = rows.height.divmod(position);
    return advance(line + position * rows.sample_stride + 2 * column, row * kRowStride,
                   rows.row_bytes);
  }
}

/// Writes zeros to the rows of x that a strided data pass skips, below kCount elements.
template <int kRowStride, int kCount, class T>
void clear_skipped_rows(const PointwiseArguments& arguments, T* place) {
#pragma unroll
  for (int row = 1; row < kRowStride; ++row)
    Pack<T, kCount>{}.store(advance(place, row, arguments.strided.row_bytes));
}

}  // namespace faltung::gpu::kernels
