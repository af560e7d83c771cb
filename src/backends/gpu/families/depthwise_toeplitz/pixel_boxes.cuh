// Turning a box of channels-last pixels into rows, in place. Each run of eight pixels is transposed
// by itself, so a row's chunks lie a run apart, between those of the other channels:
//
//   as the TMA has it    p0: c0 c1 .. c7    p1: c0 c1 .. c7    ..    p7: c0 c1 .. c7    p8: ..
//   as rows              c0: p0 p1 .. p7    c1: p0 p1 .. p7    ..    c7: p0 p1 .. p7    c0: p8 ..
//
// All of a channel's chunks would then share their banks. So each row rotates its channels, in
// groups of eight, by ToeplitzConfig::turn. Boxes have 8 or 16 channels of 16 bits.
#pragma once

#include "backends/gpu/device/tma.cuh"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"

namespace faltung::gpu::kernels {

/// All the block's warps call this, and each takes a few rows at a time.
template <ToeplitzConfig kConfig, SmemPlanes kPlanes, bool kToRows, class T>
void transpose_pixels(T* box) {
  constexpr ToeplitzConfig b = kConfig;
  constexpr SmemPlanes planes = kPlanes;
  constexpr int kGroups = b.channels() / 8;
  constexpr int kRowsAtOnce = 4 / kGroups;
  constexpr unsigned kDepth = planes.extent[kDepthAxis];
  constexpr unsigned kHeight = planes.extent[kRowAxis];
  constexpr int kRows = planes.extent[kSampleAxis] * kDepth * kHeight;
  constexpr int kChunks = planes.extent[kColumnAxis] / kChunkColumns;
  constexpr int kPitch = kChunkColumns * b.channels();

  const int thread = fresh_thread_index();
  const int i = thread % 8;  // A pixel on one side, and a channel on the other.
  const int group = thread / 8 % kGroups;
  // With 16 channels, the TMA's swizzle swaps the halves of a run's last four pixels.
  const int pixel = i * b.channels() + (kGroups == 2 ? group ^ i / 4 : 0) * 8;
#pragma unroll 1
  for (int first = thread / 32 * kRowsAtOnce; first < kRows;
       first += b.threads() / 32 * kRowsAtOnce) {
    // Lanes that have no row of their own repeat the last one.
    const unsigned row = min(first + thread % 32 / 8 / kGroups, kRows - 1);
    const int turn = b.turn(row / kHeight / kDepth, row / kHeight % kDepth, row % kHeight);
    const int chunk = (8 * group + (i + turn) % 8) * kChunkColumns;
    T* const start = box + row * planes.stride[kRowAxis];
    unsigned words[kChunks][4];
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      load_matrices<4, true>(words[c], start + (kToRows ? pixel : chunk) + c * kPitch);
    await_warp();
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      store_matrices<false>(start + (kToRows ? chunk : pixel) + c * kPitch, words[c]);
  }
}

}  // namespace faltung::gpu::kernels
