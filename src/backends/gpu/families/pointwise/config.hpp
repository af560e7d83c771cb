// What the host and the kernel for channels-first pointwise layers (kernel.cuh) agree on.
//
// Each operand is a matrix: one line for each channel, which runs through the planes of all
// samples. The weights have one line for each filter.
//
//   pass      rows   columns    terms      left   right   result
//   forward   k      positions  c          w      x       y
//   data      c      positions  k          w      y       x
//   weight    k      c          positions  y      x       partial sums
//
// A k-tile is one strip of terms. Where the stride is the filter, x can instead have one line for
// each patch, which runs through its rows in all channels.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/pipeline.hpp"
#include "backends/gpu/device/swizzled_tile.hpp"

namespace faltung::gpu::kernels {

/// The single elements that a producer has on their way through its registers.
inline constexpr int kHeldElements = 64;

struct PointwiseConfig {
  static constexpr int kBarrierBytes = 2 * kMaxStages * 8;
  /// Each consumer warp passes its results through one of these, so that stores follow lines.
  static constexpr SwizzledTile kStoreStaging{16, kStrip};

  bool weight_pass = false;
  bool reversed = false;  ///< Whether it is the data pass.
  PipelineConfig pipeline;
  int columns = 0;
  /// Elements in one access. Single ones are too short for an asynchronous copy.
  int left_vector = 2;
  int right_vector = 2;
  int result_vector = 2;
  bool accumulate = false;  ///< In a forward or data pass.
  /// If not zero, it is a data pass with this stride along the height, and two along the width.
  int row_stride = 0;
  bool patches = false;

  [[nodiscard]] constexpr bool loads_registers() const {
    return left_vector == 1 || right_vector == 1;
  }
  [[nodiscard]] constexpr SwizzledTile left() const {
    return reversed ? SwizzledTile{kStrip, pipeline.rows()} : SwizzledTile{pipeline.rows(), kStrip};
  }
  [[nodiscard]] constexpr bool right_runs_along_terms() const { return weight_pass != patches; }
  [[nodiscard]] constexpr SwizzledTile right() const {
    return right_runs_along_terms() ? SwizzledTile{columns, kStrip} : SwizzledTile{kStrip, columns};
  }
  [[nodiscard]] constexpr int stage_bytes() const { return left().bytes() + right().bytes(); }
  /// Where the stages start, before that is rounded up for the swizzle.
  [[nodiscard]] constexpr int stages_start() const {
    return kBarrierBytes + (weight_pass ? 0 : 4 * pipeline.consumers * kStoreStaging.bytes());
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return stages_start() + SwizzledTile::kAlignment + pipeline.stages * stage_bytes();
  }
};

/// Where a strided data pass puts its results in a line of x.
struct StridedRows {
  FastDivmod height, width;  ///< Of y.
  Long sample_stride;
  int row_bytes;
};

/// Counts through the patches of x, or through the elements of one: by row and column within a
/// sample, or within a channel.
struct PatchIndex {
  int count;
  FastDivmod rows, columns;
  int outer_stride, row_stride, column_stride;

  [[nodiscard]] constexpr int offset(int index) const {
    const int column = columns.divmod(index);
    const int row = rows.divmod(index);
    return index * outer_stride + row * row_stride + column * column_stride;
  }
};

struct PointwiseArguments {
  MatrixView left;
  MatrixView right;
  MatrixView result;  ///< Unused in the weight pass.
  FastDivmod row_tiles;
  FastDivmod column_tiles;
  int jobs;     ///< Tiles times splits.
  int k_tiles;  ///< In one job.
  EpilogueArguments epilogue;
  StridedRows strided;
  PatchIndex patches, patch_elements;
};

}  // namespace faltung::gpu::kernels
