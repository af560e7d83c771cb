// What the banded kernels' warps share: who they are, and where the rows of their matrices lie.
#pragma once

#include "bands.hpp"
#include "elements.cuh"

namespace faltung::gpu::kernels {

/// A warp's part of the work.
template <Bands kBands>
struct BandWarp {
  int lane = threadIdx.x % 32;
  int index = threadIdx.x / 32;
  int tile = index % kBands.tile_warps;
  int channel = index / (kBands.tile_warps * kBands.tap_warps);  ///< In the trays.
  int tap_block = index / kBands.tile_warps % kBands.tap_warps;
  int first_channel;  ///< Of the block, in the tensors.
  int split;

  explicit BandWarp(const BandsArguments& arguments) {
    constexpr Bands b = kBands;
    tap_block += blockIdx.x % b.tap_groups() * b.tap_warps;
    split = blockIdx.x / b.tap_groups();
    first_channel = arguments.channel_groups.peel(split) * b.target.channels;
  }
};

/// One row of a matrix: a segment of the target tray, and the source rows that it meets. A row that
/// is not there is read from the zeros at the start of shared memory.
template <class T, Bands kBands>
class MatrixRow {
 public:
  MatrixRow() = default;
  MatrixRow(int channel, unsigned index) {
    constexpr Bands b = kBands;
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
    constexpr Bands b = kBands;
    const int rows = tap_d * b.axes[0].dilation * b.source.extent[1] + tap_h * b.axes[1].dilation;
    return at(wanted && meets(tap_d, tap_h) ? source_ + rows * b.source.pitch : 0);
  }

 private:
  static T* at(int offset) { return reinterpret_cast<T*>(shared_memory()) + offset; }

  template <int kAxis>
  static bool within(int first, int tap) {
    constexpr BandAxis axis = kBands.axes[kAxis];
    constexpr unsigned kExtent = kBands.source.extent[kAxis];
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

}  // namespace faltung::gpu::kernels
