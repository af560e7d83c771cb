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
// Lengths and offsets count 16 bits, so an element of f32 counts twice.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/pipeline.hpp"

namespace faltung::gpu::kernels {

/// The terms in one k-tile, and the elements of a line that neighbouring threads move together.
inline constexpr int kStrip = 64;
/// The single elements that a producer has on their way through its registers.
inline constexpr int kHeldElements = 64;

struct MatrixView {
  int lines;
  int line_bytes;  ///< From one to the next.
  int length;
  FastDivmod run;  ///< Elements of a line that are adjacent in memory.
  Long run_stride;

  [[nodiscard]] constexpr Long offset(int along) const {
    const int within_run = run.divmod(along);
    return along * run_stride + within_run;
  }
};

/// Part of a matrix in shared memory, strip after strip. It is swizzled: chunk i of line j lies at
/// place i ^ j % 8. So eight chunks from one line, or from one place of eight, never share a bank;
/// and a line stays together, without which asynchronous copies run at a quarter of their speed.
struct SwizzledTile {
  static constexpr int kLineBytes = 2 * kStrip;
  static constexpr int kAlignment = 8 * kLineBytes;

  int lines;
  int length;

  [[nodiscard]] constexpr unsigned offset(unsigned line, unsigned along) const {
    return (along / kStrip * lines + line) * kLineBytes + (along % kStrip * 2 ^ line % 8 * 16);
  }
  /// The offset that far on from another. Within a strip and eight lines, no sum may carry.
  [[nodiscard]] constexpr unsigned moved(unsigned from, unsigned line, unsigned along) const {
    const unsigned by = offset(line, along);
    return (from ^ by % kLineBytes) + by / kLineBytes * kLineBytes;
  }
  [[nodiscard]] constexpr int bytes() const { return 2 * lines * length; }
};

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

  [[nodiscard]] constexpr bool loads_registers() const {
    return left_vector == 1 || right_vector == 1;
  }
  [[nodiscard]] constexpr SwizzledTile left() const {
    return reversed ? SwizzledTile{kStrip, pipeline.rows()} : SwizzledTile{pipeline.rows(), kStrip};
  }
  [[nodiscard]] constexpr SwizzledTile right() const {
    return weight_pass ? SwizzledTile{columns, kStrip} : SwizzledTile{kStrip, columns};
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

struct PointwiseArguments {
  MatrixView left;
  MatrixView right;
  MatrixView result;  ///< Unused in the weight pass.
  FastDivmod row_tiles;
  FastDivmod column_tiles;
  int jobs;     ///< Tiles times splits.
  int k_tiles;  ///< In one job.
  EpilogueArguments epilogue;
};

}  // namespace faltung::gpu::kernels
