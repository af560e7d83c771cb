// What the Toeplitz kernels' warps share: who they are, and where the lines of their matrices lie.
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
    first_channel = arguments.channel_groups.divmod(split) * b.channels();
  }
};

/// One line: its rows in the target box, and the source rows that they meet. What is not there is
/// read from the zeros at the start of shared memory.
///
/// Lines count through the samples first. The boxes are padded, or their channels rotated, so that
/// any eight neighbours then lie in different banks.
template <class T, ToeplitzConfig kConfig>
class Line {
 public:
  Line(int channel, int stage, unsigned index) {
    constexpr ToeplitzConfig b = kConfig;
    exists_ = b.lines() % b.matrix_lines() == 0 || index < b.lines();
    const auto take = [&](unsigned count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    const int sample = take(b.target.extent[kSampleAxis]);
    const int column = take(b.segments()) * b.chunks * kChunkColumns;
    h_ = b.first_row(take(b.target.extent[kRowAxis] / b.rows));
    d_ = b.target.extent[kDepthAxis] > 1 ? index : 0;
    turn_ = channel + b.turn(sample, d_, h_);
    source_ = b.source_start() + place_in<kConfig.source>(stage, sample, channel) + column;
    target_ = b.target_start() + place_in<kConfig.target>(stage, sample, channel) + column;
  }

  bool exists() const { return exists_; }
  T* target(int row) const {
    constexpr ToeplitzConfig b = kConfig;
    return at(exists_ ? target_ + row * b.row_step() * b.target.stride[kRowAxis] +
                            turned(0, row * b.row_step())
                      : 0);
  }

  /// Whether the source row with this index is anything but padding, at this depth of the filter.
  /// Row t of the line meets the filter's rows in those from 2t on.
  bool meets(int tap_d, int row) const {
    constexpr ToeplitzConfig b = kConfig;
    return exists_ && holds<0>(d_, tap_d) && holds<1>(h_, b.is_halved() ? 0 : row) &&
           (b.is_halved() || row < b.axes[1].kernel + 2 * (b.rows - 1));
  }
  const T* source(int tap_d, int row) const {
    constexpr ToeplitzConfig b = kConfig;
    const int d = b.axes[0].at(tap_d);
    const int h = b.axes[1].at(b.is_halved() ? 0 : row);
    const int offset = d * b.source.stride[kDepthAxis] + h * b.source.stride[kRowAxis] +
                       turned(d, h) + (b.is_halved() ? row * b.half_columns() * b.spread() : 0);
    return at(meets(tap_d, row) ? source_ + offset : 0);
  }

 private:
  static T* at(int offset) { return reinterpret_cast<T*>(shared_memory()) + offset; }

  template <SmemPlanes kPlanes>
  int place_in(int stage, int sample, int channel) const {
    constexpr SmemPlanes planes = kPlanes;
    constexpr bool kInterleaved = kConfig.tma;
    return (planes.async ? stage * planes.size() : 0) +
           (kInterleaved ? channel / 8 * 8 * kChunkColumns : planes.start(channel)) +
           sample * planes.stride[kSampleAxis] + d_ * planes.stride[kDepthAxis] +
           h_ * planes.stride[kRowAxis];
  }

  /// The channel's place among eight interleaved ones, so far from the line's first row.
  int turned(int d, int h) const {
    constexpr ToeplitzConfig b = kConfig;
    return b.tma ? (turn_ + b.turn(0, d, h) & 7) * kChunkColumns : 0;
  }

  template <int kAxis>
  static bool holds(int first, int tap) {
    constexpr ToeplitzAxis axis = kConfig.axes[kAxis];
    constexpr int kExtent = kConfig.source.extent[kDepthAxis + kAxis];
    return axis.haloed || within(first + axis.at(tap), kExtent);
  }

  bool exists_;
  int d_;
  int h_;
  int turn_;
  int target_;
  int source_;
};

}  // namespace faltung::gpu::kernels
