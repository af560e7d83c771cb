// The weight pass on tensor cores.
//
// For one filter row, the transposed source rows times the target rows give the products of every
// source column with every target column, summed down the rows. A tap's gradient is the sum of one
// diagonal, so all chunks along a row add into the same blocks, and the diagonals are summed once,
// at the end. Each product takes two filter rows. The results are split-K partial sums.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/rows.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzWeightGrad {
 public:
  static constexpr bool kWritesTarget = false;

  ToeplitzWeightGrad(const Pointers& /*pointers*/, const ToeplitzArguments& arguments,
                     const ToeplitzWarp<kConfig>& warp)
      : warp_(warp), sums_bias_(arguments.problem.epilogue.bias && warp.tap_block == 0) {}

  void work() {
    constexpr ToeplitzConfig b = kConfig;
    const int lane = warp_.lane;
#pragma unroll 1
    for (int first = warp_.tile * kMatrixRows; first < b.matrix_rows();
         first += b.tile_warps * kMatrixRows) {
      unsigned target[2 * kChunks];
      load_chunks<kChunks, true>(target, Row(warp_.channel, first + lane % 16).target(), lane);
      if (sums_bias_) add_to_bias(target);

      // The source's four blocks are two filter rows for each half of the sixteen rows.
      const Row row(warp_.channel, first + lane % 8 + lane / 16 * 8);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const unsigned filter_row = first_filter_row(pair) + lane / 8 % 2;
        const int tap_d = filter_row / b.axes[1].kernel;
        const int tap_h = filter_row % b.axes[1].kernel;
        const bool wanted = filter_row < b.filter_rows();
        if (b.filter_rows() > 15 && !any_in_warp(wanted && row.meets(tap_d, tap_h))) continue;
        multiply_rows(sums_[pair], row.source(tap_d, tap_h, wanted), target);
      }
    }
  }

  /// Must follow a barrier, since it reuses the boxes' memory.
  void finish(const Pointers& pointers, const ToeplitzArguments& arguments) const {
    constexpr ToeplitzConfig b = kConfig;
    const int channel = warp_.first_channel + warp_.channel;
    if (channel >= arguments.channels) return;
    const Long weights = Long{arguments.channels} * b.filter_rows() * b.axes[2].kernel;
    float* const partials =
        static_cast<float*>(pointers.workspace) +
        (Long{warp_.split} * b.tile_warps + warp_.tile) *
            (weights + (arguments.problem.epilogue.bias ? arguments.channels : 0));
    float* const exchange =
        reinterpret_cast<float*>(shared_memory()) + warp_.index * b.exchange_size();

#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      // For each of the two filter rows, a matrix of all the band's source columns by eight.
#pragma unroll
      for (int i = 0; i < 2 * kOffsets; ++i) {
        Pack<float, 2>::of(&sums_[pair][i % kOffsets][i / kOffsets * 2])
            .store(exchange + i * 64 + warp_.lane * 2);
      }
      __syncwarp();
      const int first = first_filter_row(pair);
      const int count = min(b.filter_rows() - first, 2) * b.axes[2].kernel;
      for (int i = warp_.lane; i < count; i += 32) {
        partials[(Long{channel} * b.filter_rows() + first) * b.axes[2].kernel + i] = sum_diagonal(
            exchange + i / b.axes[2].kernel * kOffsets * 64, b.diagonal(i % b.axes[2].kernel));
      }
      __syncwarp();
    }

    if (!sums_bias_) return;
    if (warp_.lane < 4) exchange[warp_.lane] = bias_[0] + bias_[1];
    __syncwarp();
    if (warp_.lane == 0)
      partials[weights + channel] = exchange[0] + exchange[1] + exchange[2] + exchange[3];
  }

 private:
  using Row = MatrixRow<T, kConfig>;
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kPairs = kConfig.pairs;
  static constexpr int kOffsets = kConfig.offsets();
  static constexpr int kWindow = kConfig.window();

  int first_filter_row(int pair) const { return 2 * (warp_.tap_block * kPairs + pair); }

  static void multiply_rows(float (&sums)[kOffsets][4], const T* source, const unsigned* target) {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll
    for (int met = 0; met < kWindow; ++met) {
      unsigned columns[4];
      load_matrices<4, true>(columns, source + met * kChunkColumns);
#pragma unroll
      for (int i = 0; i < kOffsets; ++i) {
        const int chunk = met - b.met(0, i);
        if (chunk < 0 || chunk >= kChunks) continue;
        multiply_add<2, T::kFormat>(sums[i], columns, &target[2 * chunk]);
      }
    }
  }

  /// A matrix of ones sums the target's columns.
  void add_to_bias(const unsigned* target) {
    const unsigned one = T::pair(1, 1);
    const unsigned ones[4] = {one, one, one, one};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      multiply_add<2, T::kFormat>(bias_, ones, &target[2 * chunk]);
    }
  }

  static float sum_diagonal(const float* matrix, int diagonal) {
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kChunkColumns; ++column) {
      const int row = diagonal + column;
      if (row >= 0 && row < kOffsets * kChunkColumns) sum += matrix[row * kChunkColumns + column];
    }
    return sum;
  }

  const ToeplitzWarp<kConfig>& warp_;
  bool sums_bias_;
  float sums_[kPairs][kOffsets][4] = {};
  float bias_[4] = {};
};

}  // namespace faltung::gpu::kernels
