// The main loop of every implicit-GEMM pass, on wgmma or on mma.sync.
//
// The left operand comes through registers, so its rows may lie anywhere: that is what lets one
// tile serve all the taps of a window. The right operand is read where it lies in shared memory.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/device/pipeline.hpp"

namespace faltung::gpu::kernels {

template <class T>
inline constexpr Format kFormatOf = T::kFormat;
template <>
inline constexpr Format kFormatOf<f32> = Format::tf32;

/// How the right operand lies in shared memory. A core matrix is eight chunks in a row.
struct CoreMatrices {
  int along;   ///< Bytes to the next core along the sum. A step takes two.
  int across;  ///< Bytes to the next eight columns.
  /// Whether a chunk is eight columns of one term, rather than several terms of one column.
  bool transposed = false;
  /// Whether the cores' chunks are interleaved as in a SwizzledTile, which only wgmma is told. If
  /// they are transposed too, `across` is an eighth of the bytes to the next 64 columns.
  bool swizzled = false;

  [[nodiscard]] Descriptor describe(const char* start) const {
    if (!swizzled) return describe_operand(start, along, across);
    return kSwizzledLines | (transposed ? describe_operand(start, 8 * across, along)
                                        : describe_operand(start, along, across));
  }
};

template <class T, PipelineConfig kPipeline, int kColumns, CoreMatrices kCores>
class MmaMainloop {
 public:
  static constexpr int kMatrices = kPipeline.matrices;

  /// Sum i of a matrix lies in row lane / 4 + 8 * (i / 2 % 2) and column i / 4 * 8 + lane % 4 * 2 +
  /// i % 2 of the warp's 16 rows.
  float sums[kMatrices][kColumns / 2];

  /// `load(step, words)` gets every matrix's left operand, as multiply_add takes it. With
  /// kLoadsAhead that goes on during the products before, and takes a second set of registers.
  template <int kSteps, bool kLoadsAhead = true, class Load>
  void add(const Load& load, const char* right) {
    constexpr int kAtOnce = kPipeline.steps_at_once;
#pragma unroll
    for (int first = 0; first < kSteps; first += kAtOnce) {
      unsigned left[kAtOnce][kMatrices][4];
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kSteps; ++i) load(first + i, left[i]);
      if constexpr (kPipeline.wgmma) wgmma_fence();
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kSteps; ++i) {
        step(left[i], right, 2 * (first + i) * kCores.along);
      }
      if constexpr (kPipeline.wgmma) wgmma_commit(), wgmma_wait<kLoadsAhead ? 1 : 0>();
    }
    if constexpr (kPipeline.wgmma) {
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < kMatrices * kColumns / 2; ++i) pin(sums[i % kMatrices][i / kMatrices]);
    }
  }

 private:
  /// Takes the columns from kFirst on, in powers of two.
  template <int kFirst>
  static void wgmma_step(float* sums, const unsigned* left, Descriptor right) {
    if constexpr (kFirst < kColumns) {
      constexpr int kLeft = kColumns - kFirst;
      constexpr int kPiece = kLeft >= 128  ? 128
                             : kLeft >= 64 ? 64
                             : kLeft >= 32 ? 32
                             : kLeft >= 16 ? 16
                                           : 8;
      wgmma_multiply_add<kPiece, kFormatOf<T>, kCores.transposed>(
          sums + kFirst / 2, left, right + kFirst / 8 * kCores.across / kChunkBytes);
      wgmma_step<kFirst + kPiece>(sums, left, right);
    }
  }

  void step(const unsigned (&left)[kMatrices][4], const char* right, int offset) {
    if constexpr (kPipeline.wgmma) {
      const auto operand = kCores.describe(right);
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        wgmma_step<0>(sums[m], left[m], operand + offset / kChunkBytes);
      }
    } else {
      mma_sync_step(left, right + offset);
    }
  }

  void mma_sync_step(const unsigned (&left)[kMatrices][4], const char* right) {
    const unsigned lane = threadIdx.x % 32;
    right += lane % 8 * kChunkBytes + lane / 8 % 2 * kCores.along + lane / 16 * kCores.across;
#pragma unroll
    for (int core = 0; core < kColumns / 8; core += 2) {
      unsigned words[4];
      if (core + 1 < kColumns / 8) {
        load_matrices<4, kCores.transposed>(words, right + core * kCores.across);
      } else {
        load_matrices<2, kCores.transposed>(words, right + core * kCores.across);
      }
#pragma unroll
      for (int i = 0; i < 2 && core + i < kColumns / 8; ++i) {
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          multiply_add<2, kFormatOf<T>>(&sums[m][4 * (core + i)], left[m], &words[2 * i]);
        }
      }
    }
  }
};

}  // namespace faltung::gpu::kernels
