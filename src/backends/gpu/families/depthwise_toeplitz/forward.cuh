// The forward and data passes on tensor cores.
//
// Sixteen source rows times a banded (Toeplitz) matrix of one filter row's taps give sixteen target
// rows, and the sum over the filter's rows is the convolution. Moving down the filter only changes
// the rows' addresses.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/depthwise_toeplitz/repair.cuh"
#include "backends/gpu/families/depthwise_toeplitz/rows.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzForward {
 public:
  static constexpr bool kWritesTarget = true;

  /// A barrier must follow.
  ToeplitzForward(const Pointers& pointers, const ToeplitzArguments& arguments,
                  const ToeplitzWarp<kConfig>& warp)
      : warp_(warp), epilogue_(pointers, arguments.problem.epilogue, kConfig.accumulate) {
    const int channel = min(warp.first_channel + warp.channel, arguments.channels - 1);
    bias_ = epilogue_.bias(channel);
    write_tables(static_cast<const T*>(pointers.w) + channel * arguments.w.outer, arguments.w);
  }

  /// For the data pass: a barrier. If a weight is not finite, it also does all the block's work,
  /// and returns true.
  bool finishes_directly(const Pointers& pointers, const ToeplitzArguments& arguments) const {
    constexpr int kChannels = kConfig.target.channels;
    if (!__syncthreads_or(!finite_)) return false;
    data_pass_directly<T>(pointers, arguments.problem, warp_.first_channel,
                          min(arguments.channels - warp_.first_channel, kChannels), warp_.split,
                          (arguments.jobs - 1) / arguments.jobs_per_split + 1);
    return true;
  }

  void work() const {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll 1
    for (int first = warp_.tile * kTileRows; first < b.matrix_rows();
         first += b.tile_warps * kTileRows) {
      float sums[kMatrices][kChunks][4] = {};
      for_each_pair(first, sums, [&](T*, float* pair) { pair[0] = pair[1] = bias_; });
      multiply(first, sums);

      // Hazard: the band's zeros turn a non-finite element into NaN outside its window.
      float check = 0;
      for_each_pair(first, sums,
                    [&](T*, float* pair) { check += fabsf(pair[0]) + fabsf(pair[1]); });
      if (any_in_warp(check != check)) {
        const int end = min(first + kTileRows, b.matrix_rows());
#pragma unroll 1
        for (int row = first; row < end; row += kMatrixRows)
          ToeplitzRepair<T, kConfig>(warp_, row).run(epilogue_, bias_);
        continue;
      }
      for_each_pair(first, sums,
                    [&](T* place, float* pair) { epilogue_.template store<2>(place, pair); });
    }
  }

  void finish(const Pointers& /*pointers*/, const ToeplitzArguments& /*arguments*/) const {}

 private:
  using Row = MatrixRow<T, kConfig>;
  static constexpr int kMatrices = kConfig.matrices;
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kTileRows = kMatrices * kMatrixRows;
  using Band = kernels::Band<T, kConfig>;

  void write_tables(const T* w, const Strides& strides) {
    constexpr ToeplitzConfig b = kConfig;
    const auto bits = [&](int filter_row, int diagonal) -> unsigned {
      int tap[3] = {filter_row / b.axes[1].kernel, filter_row % b.axes[1].kernel,
                    Band::tap_on(diagonal)};
      if (tap[2] < 0) return 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) tap[a] = b.reversed ? b.axes[a].kernel - 1 - tap[a] : tap[a];
      return w[strides.at(0, 0, tap)].bits;
    };
#pragma unroll 8
    for (int i = warp_.tile * 32 + warp_.lane; i < b.filter_rows() * b.table_size();
         i += 32 * b.tile_warps) {
      const int diagonal = i % b.table_size() - Band::kLead;
      const unsigned word =
          bits(i / b.table_size(), diagonal) | bits(i / b.table_size(), diagonal + 1) << 16;
      Band::table(warp_.channel, 0)[i] = word;
      finite_ &= is_finite(T::low(word));
    }
  }

  /// Calls `visit(place in the target box, two sums)` for what this lane holds of a tile.
  template <class Visit>
  void for_each_pair(int first, float (&sums)[kMatrices][kChunks][4], const Visit& visit) const {
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; ++half) {
      const Row row(warp_.channel, first + 8 * half + warp_.lane / 4);
      if (!row.exists()) continue;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        visit(row.target() + chunk * kChunkColumns + warp_.lane % 4 * 2,
              &sums[half / 2][chunk][half % 2 * 2]);
      }
    }
  }

  void multiply(int first, float (&sums)[kMatrices][kChunks][4]) const {
    constexpr ToeplitzConfig b = kConfig;
    constexpr int kHeight = b.axes[1].kernel;
    constexpr bool kTall = kHeight > 15 && !b.axes[1].haloed;
    constexpr int kUnrolled = kTall ? 1 : kHeight;
    Row rows[kMatrices];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      rows[m] = Row(warp_.channel, first + m * kMatrixRows + warp_.lane % kMatrixRows);
    }
#pragma unroll 1
    for (int tap_d = 0; tap_d < b.axes[0].kernel; ++tap_d) {
#pragma unroll kUnrolled
      for (int tap_h = 0; tap_h < kHeight; ++tap_h) {
        const Band band(warp_, tap_d * kHeight + tap_h);
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          if (kTall && !any_in_warp(rows[m].meets(tap_d, tap_h))) continue;
          unsigned window[2 * Band::kWindow];
          load_chunks<Band::kWindow, false>(window, rows[m].source(tap_d, tap_h), warp_.lane);
          band.multiply(sums[m], window);
        }
      }
    }
  }

  const ToeplitzWarp<kConfig>& warp_;
  Epilogue<T> epilogue_;
  float bias_;
  bool finite_ = true;  ///< False if this thread put a weight that is not finite into the tables.
};

}  // namespace faltung::gpu::kernels
