// What the host and the kernels for channels-first pointwise layers agree on.
//
// Each operand is a matrix: one line for each channel, which runs through the planes of all
// samples. The weights have one line for each filter.
//
//   pass      rows   columns    terms      left   right   result
//   forward   k      positions  c          w      x       y
//   data      c      positions  k          w      y       x
//   weight    k      c          positions  y      x       partial sums
//
// In TF32 the product is transposed, except in a weight pass without patches. Rows and columns then
// change places, and so do left and right.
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
/// The terms in a k-tile of TF32.
inline constexpr int kTf32Terms = kStrip / 2;

struct PointwiseConfig {
  static constexpr int kBarrierBytes = 2 * kMaxStages * 8;

  bool weight_pass = false;
  bool reversed = false;  ///< Whether it is the data pass.
  bool transposed = false;
  PipelineConfig pipeline;
  int columns = 0;
  /// The units of 16 bits in one access. Single ones are too short for an asynchronous copy.
  int left_vector = 2;
  int right_vector = 2;
  int result_vector = 2;    ///< This one counts elements.
  bool accumulate = false;  ///< In a forward or data pass.
  /// If not zero, it is a data pass with this stride along the height, and two along the width.
  int row_stride = 0;
  bool patches = false;

  [[nodiscard]] constexpr bool loads_registers() const {
    return left_vector == 1 || right_vector == 1;
  }
  /// Whether a consumer loads the next step's left operand while it multiplies. Three consumers
  /// lack the registers for that, and keep the tensor cores busy by taking turns.
  [[nodiscard]] constexpr bool loads_ahead() const { return pipeline.consumers < 3; }
  [[nodiscard]] constexpr bool packs_weights() const { return transposed && !weight_pass; }
  /// Whether tensor cores take eight terms in the order 0, 2, 4, 6, 1, 3, 5, 7. No two lanes then
  /// meet in a bank as they read the left tile across its lines.
  [[nodiscard]] constexpr bool has_even_terms_first() const { return packs_weights() && !patches; }
  [[nodiscard]] constexpr bool left_runs_along_terms() const {
    return transposed ? patches && !weight_pass : !reversed;
  }
  [[nodiscard]] constexpr SwizzledTile left() const {
    const int rows = pipeline.rows();
    if (left_runs_along_terms()) return {rows, kStrip};
    return transposed ? SwizzledTile{kTf32Terms, 2 * rows} : SwizzledTile{kStrip, rows};
  }
  [[nodiscard]] constexpr bool right_runs_along_terms() const {
    return transposed || weight_pass != patches;
  }
  [[nodiscard]] constexpr SwizzledTile right() const {
    return right_runs_along_terms() ? SwizzledTile{columns, kStrip} : SwizzledTile{kStrip, columns};
  }
  [[nodiscard]] constexpr int stage_bytes() const { return left().bytes() + right().bytes(); }
  /// Results pass through shared memory, so that stores follow lines. Each consumer warp has one
  /// such tile, but in a transposed product they all share two.
  [[nodiscard]] constexpr SwizzledTile store_staging() const {
    return {16, transposed ? 2 * pipeline.rows() : kStrip};
  }
  /// Where the stages start, before that is rounded up for the swizzle.
  [[nodiscard]] constexpr int stages_start() const {
    if (transposed) return kBarrierBytes + 2 * store_staging().bytes();
    return kBarrierBytes + (weight_pass ? 0 : 4 * pipeline.consumers * store_staging().bytes());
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
/// sample, or within a channel. Like a MatrixView, it counts an element of f32 twice.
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
  MatrixView result;  ///< In the weight pass, one split's partial sums.
  FastDivmod row_tiles;
  FastDivmod column_tiles;
  int jobs;     ///< Tiles times splits.
  int k_tiles;  ///< In one job.
  EpilogueArguments epilogue;
  StridedRows strided;
  PatchIndex patches, patch_elements;
};

/// A block of the kernel that packs the weights takes so many lines of one tile.
inline constexpr int kPackedLines = 32;
inline constexpr int kPackingThreads = kPackedLines * SwizzledTile::kLineBytes / kChunkBytes;

/// How the weights become the right operand of a transposed product.
struct PointwisePacking {
  int channels, terms;
  Long channel_stride, term_stride;
  FastDivmod blocks_per_tile;
  FastDivmod k_tiles;
  bool even_first;  ///< See has_even_terms_first.
};

}  // namespace faltung::gpu::kernels
