// What the Toeplitz kernels' warps share: who they are, and where the rows of their matrices lie.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"

namespace faltung::gpu::kernels {

/// A warp's part of the work.
template <ToeplitzConfig kConfig>
struct ToeplitzWarp {
  int lane = threadIdx.x % 32;
  int index = threadIdx.x / 32;
  int tile = index % kConfig.tile_warps;
  /// Counted from the block's first channel.
  int channel = index / (kConfig.tile_warps * kConfig.tap_warps);
  int tap_block = index / kConfig.tile_warps % kConfig.tap_warps;
  int first_channel;  ///< The block's first channel in the tensors.
  int split;

  explicit ToeplitzWarp(const ToeplitzArguments& arguments) {
    constexpr ToeplitzConfig b = kConfig;
    tap_block += blockIdx.x % b.tap_groups() * b.tap_warps;
    split = blockIdx.x / b.tap_groups();
    first_channel = arguments.channel_groups.divmod(split) * b.target.channels;
  }
};

/// One row of a matrix: a segment of the target box, and the source rows that it meets. A row that
/// is not there is read from the zeros at the start of shared memory.
template <class T, ToeplitzConfig kConfig>
class MatrixRow {
 public:
  MatrixRow() = default;
  MatrixRow(int channel, unsigned index) {
    constexpr ToeplitzConfig b = kConfig;
    const unsigned row = index / b.segments();
    const int column = index % b.segments() * b.chunks * kChunkColumns;
    const int sample = row / b.target.extent[1] / b.target.extent[0];
    exists_ = index < b.matrix_rows();
    h_ = row % b.target.extent[1] - (b.axes[1].haloed ? 0 : b.axes[1].pad);
    d_ = row / b.target.extent[1] % b.target.extent[0] - (b.axes[0].haloed ? 0 : b.axes[0].pad);
    target_ = b.target_start() + b.target.start(channel) + row * b.target.pitch + column;
    source_ = b.source_start() + b.source.start(channel) + column +
              ((sample * b.source.extent[0] + d_) * b.source.extent[1] + h_) * b.source.pitch;
  }

  bool exists() const { return exists_; }
  T* target() const { return at(exists_ ? target_ : 0); }

  /// Whether a row of the filter, by its depth and height, meets anything but padding.
  bool meets(int tap_d, int tap_h) const {
    return exists_ && within<0>(d_, tap_d) && within<1>(h_, tap_h);
  }
  const T* source(int tap_d, int tap_h, bool wanted = true) const {
    constexpr ToeplitzConfig b = kConfig;
    const int rows = tap_d * b.axes[0].dilation * b.source.extent[1] + tap_h * b.axes[1].dilation;
    return at(wanted && meets(tap_d, tap_h) ? source_ + rows * b.source.pitch : 0);
  }

 private:
  static T* at(int offset) { return reinterpret_cast<T*>(shared_memory()) + offset; }

  template <int kAxis>
  static bool within(int first, int tap) {
    constexpr ToeplitzAxis axis = kConfig.axes[kAxis];
    constexpr unsigned kExtent = kConfig.source.extent[kAxis];
    return axis.haloed || static_cast<unsigned>(first + tap * axis.dilation) < kExtent;
  }

  bool exists_;
  int d_;
  int h_;
  int target_;
  int source_;
};

/// Loads kChunks chunks of 16 rows, as two words each. Lane l gives the start of row l % 16.
template <int kChunks, bool kTransposed, class T>
void load_chunks(unsigned (&words)[2 * kChunks], const T* row, int lane) {
  row += lane / kMatrixRows * kChunkColumns;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    if (chunk + 1 < kChunks) {
      load_matrices<4, kTransposed>(&words[2 * chunk], row + chunk * kChunkColumns);
    } else {
      load_matrices<2, kTransposed>(&words[2 * chunk], row + chunk * kChunkColumns);
    }
  }
}

/// What a lane holds of one filter row's banded matrix, in the forward and data passes.
template <class T, ToeplitzConfig kConfig>
struct Band {
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kOffsets = kConfig.offsets();
  static constexpr int kWindow = kConfig.window();
  /// The diagonal of a table's first word, negated.
  static constexpr int kLead = kChunkColumns - 1;

  /// Word i of a filter row's table holds the taps on diagonals i - kLead and the next, which is
  /// what one lane holds of a block of the band.
  static unsigned* table(int channel, int filter_row) {
    constexpr ToeplitzConfig b = kConfig;
    return reinterpret_cast<unsigned*>(reinterpret_cast<T*>(shared_memory()) + b.tables_start()) +
           (channel * b.filter_rows() + filter_row) * b.table_size();
  }

  /// The tap of a filter row that lies on a diagonal, or -1.
  static int tap_on(int diagonal) {
    constexpr ToeplitzConfig b = kConfig;
    const int column = diagonal - b.diagonal(0);
    const int tap = column / b.axes[2].dilation;
    return column >= 0 && column % b.axes[2].dilation == 0 && tap < b.axes[2].kernel ? tap : -1;
  }

  /// The first of the two diagonals in a lane's i-th word.
  static int diagonal(int lane, int i) { return lane % 4 * 2 - lane / 4 + i * kChunkColumns; }

  Band(const ToeplitzWarp<kConfig>& warp, int filter_row) {
    const unsigned* const first = table(warp.channel, filter_row) + kLead + diagonal(warp.lane, 0);
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) words[i] = first[i * kChunkColumns];
  }

  /// Takes source chunks two at a time where the band covers both.
  void multiply(float (&sums)[kChunks][4], const unsigned (&window)[2 * kWindow]) const {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int met = b.met(chunk, i);
        if (met < 0 || met >= kWindow || (met % 2 != 0 && i > 0)) continue;
        if (met % 2 == 0 && met + 1 < kWindow && i + 1 < kOffsets) {
          multiply_add<2, T::kFormat>(sums[chunk], &window[2 * met], &words[i]);
        } else {
          multiply_add<1, T::kFormat>(sums[chunk], &window[2 * met], &words[i]);
        }
      }
    }
  }

  unsigned words[kOffsets];
};

}  // namespace faltung::gpu::kernels
