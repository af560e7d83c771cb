// The forward and data passes on tensor cores.
//
// Sixteen source rows times a banded (Toeplitz) matrix of one filter row's taps give sixteen target
// rows, and the sum over the filter's rows is the convolution. Moving down the filter only changes
// the rows' addresses.
#pragma once

#include "band_rows.cuh"

namespace faltung::gpu::kernels {

template <class T, Bands kBands>
class BandCorrelator {
 public:
  static constexpr bool kWritesTarget = true;

  /// A barrier must follow.
  BandCorrelator(const Pointers& pointers, const BandsArguments& arguments,
                 const BandWarp<kBands>& warp)
      : warp_(warp) {
    const int channel = min(warp.first_channel + warp.channel, arguments.channels - 1);
    const T* const bias = static_cast<const T*>(pointers.bias);
    bias_ = arguments.bias ? read(bias + channel * arguments.bias_stride) : 0;
    write_tables(static_cast<const T*>(pointers.w) + channel * arguments.w.outer, arguments.w);
  }

  void work() const {
    constexpr Bands b = kBands;
#pragma unroll 1
    for (int first = warp_.tile * kTileRows; first < b.matrix_rows();
         first += b.tile_warps * kTileRows) {
      float sums[kMatrices][kChunks][4] = {};
      for_each_pair(first, sums, [&](T* place, float* pair) {
        const auto old = b.accumulate ? Pack<T, 2>::load(place) : Pack<T, 2>{};
        pair[0] = b.accumulate ? bias_ + old[0] : bias_;
        pair[1] = b.accumulate ? bias_ + old[1] : bias_;
      });
      multiply(first, sums);

      // Hazard: the band's zeros turn a non-finite element into NaN outside its window.
      float check = 0;
      for_each_pair(first, sums,
                    [&](T*, float* pair) { check += fabsf(pair[0]) + fabsf(pair[1]); });
      if (check != check) {
        redo_directly(first);
        continue;
      }
      for_each_pair(first, sums, [](T* place, float* pair) { Pack<T, 2>::of(pair).store(place); });
    }
  }

  void finish(const Pointers& /*pointers*/, const BandsArguments& /*arguments*/) const {}

 private:
  using Row = MatrixRow<T, kBands>;
  static constexpr int kMatrices = kBands.matrices;
  static constexpr int kChunks = kBands.chunks;
  static constexpr int kTileRows = kMatrices * kMatrixRows;
  static constexpr int kOffsets = kBands.offsets();
  static constexpr int kWindow = kBands.window();
  /// The diagonal of a table's first word, negated.
  static constexpr int kLead = kChunkColumns - 1;

  /// Word i of a filter row's table holds the taps on diagonals i - kLead and the next, which is
  /// what one lane holds of a block of the band.
  unsigned* table(int filter_row) const {
    constexpr Bands b = kBands;
    return reinterpret_cast<unsigned*>(reinterpret_cast<T*>(shared_memory()) + b.tables_start()) +
           (warp_.channel * b.filter_rows() + filter_row) * b.table_size();
  }

  void write_tables(const T* w, const Strides& strides) const {
    constexpr Bands b = kBands;
    const auto bits = [&](int filter_row, int diagonal) -> unsigned {
      const int column = diagonal - b.diagonal(0);
      int tap[3] = {filter_row / b.axes[1].kernel, filter_row % b.axes[1].kernel,
                    column / b.axes[2].dilation};
      if (column < 0 || column % b.axes[2].dilation != 0 || tap[2] >= b.axes[2].kernel) return 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) tap[a] = b.reversed ? b.axes[a].kernel - 1 - tap[a] : tap[a];
      return w[strides.at(0, 0, tap)].bits;
    };
#pragma unroll 8
    for (int i = warp_.tile * 32 + warp_.lane; i < b.filter_rows() * b.table_size();
         i += 32 * b.tile_warps) {
      const int diagonal = i % b.table_size() - kLead;
      table(0)[i] = bits(i / b.table_size(), diagonal) | bits(i / b.table_size(), diagonal + 1)
                                                             << 16;
    }
  }

  /// Calls `visit(place in the target tray, two sums)` for what this lane holds of a tile.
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
    constexpr Bands b = kBands;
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
        const unsigned* const words =
            table(tap_d * kHeight + tap_h) + kLead + warp_.lane % 4 * 2 - warp_.lane / 4;
        unsigned band[kOffsets];
#pragma unroll
        for (int i = 0; i < kOffsets; ++i) band[i] = words[i * kChunkColumns];
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          if (kTall && !any_in_warp(rows[m].meets(tap_d, tap_h))) continue;
          multiply_row(sums[m], rows[m].source(tap_d, tap_h), band);
        }
      }
    }
  }

  /// Takes source chunks two at a time where the band covers both.
  void multiply_row(float (&sums)[kChunks][4], const T* source, const unsigned* band) const {
    constexpr Bands b = kBands;
    unsigned window[2 * kWindow];
    load_chunks<kWindow, false>(window, source, warp_.lane);
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int met = b.met(chunk, i);
        if (met < 0 || met >= kWindow || (met % 2 != 0 && i > 0)) continue;
        if (met % 2 == 0 && met + 1 < kWindow && i + 1 < kOffsets) {
          multiply_add<2, T::kFormat>(sums[chunk], &window[2 * met], &band[i]);
        } else {
          multiply_add<1, T::kFormat>(sums[chunk], &window[2 * met], &band[i]);
        }
      }
    }
  }

  /// Works out this lane's share of a tile one product at a time.
  void redo_directly(int first) const {
    constexpr Bands b = kBands;
#pragma unroll 1
    for (int i = 0; i < 4 * kMatrices * kChunks; ++i) {
      const Row row(warp_.channel, first + i / (2 * kChunks) * 8 + warp_.lane / 4);
      if (!row.exists()) return;
      const int column = i / 2 % kChunks * kChunkColumns + warp_.lane % 4 * 2 + i % 2;
      float sum = bias_;
#pragma unroll 1
      for (int r = 0; r < b.filter_rows() && sum == sum; ++r) {
        const T* const source = row.source(r / b.axes[1].kernel, r % b.axes[1].kernel);
#pragma unroll 1
        for (int tap = 0; tap < b.axes[2].kernel; ++tap) {
          const int at = b.met(0, 0) * kChunkColumns + column + b.diagonal(tap);
          if (at < 0 || at >= kWindow * kChunkColumns) continue;
          sum += read(source + at) * T::low(table(r)[kLead + b.diagonal(tap)]);
        }
      }
      write(row.target() + column, sum, b.accumulate);
    }
  }

  const BandWarp<kBands>& warp_;
  float bias_;
};

}  // namespace faltung::gpu::kernels
