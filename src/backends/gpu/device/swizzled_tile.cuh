// Filling a SwizzledTile with asynchronous copies.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/device/pipeline.hpp"
#include "backends/gpu/device/swizzled_tile.hpp"

namespace faltung::gpu::kernels {

/// A warpgroup starts copying from a matrix. What lies beyond its edges becomes zero.
template <SwizzledTile kTile, int kVector, class T>
void load_tile(char* to, const T* from, const MatrixView& matrix, int first_line, int start) {
  constexpr unsigned kLanes = kStrip / kVector;
  const unsigned thread = fresh_thread_index();
  const unsigned line = thread % kWarpgroupThreads / kLanes;
  const unsigned along = thread % kLanes * kVector;
  const unsigned place = kTile.offset(line, along);
  from = advance(from, first_line + line, matrix.line_bytes);
#pragma unroll
  for (int strip = 0; strip < kTile.length; strip += kStrip) {
    const int at = start + strip + along;
    const int lines = at < matrix.length ? matrix.lines - first_line - line : 0;
    const T* const column = from + matrix.offset(at);
#pragma unroll
    for (int i = 0; i < kTile.lines; i += kWarpgroupThreads / kLanes) {
      copy_or_clear<kVector * sizeof(T)>(to + kTile.moved(place, i, strip),
                                         advance(column, i, matrix.line_bytes), i < lines);
    }
  }
}

/// Rounds the elements of f32 that this thread has copied, which tensor cores would cut off.
template <SwizzledTile kTile, int kVector>
void round_tile(char* tile) {
  constexpr unsigned kLanes = kStrip / kVector;
  constexpr int kLinesAtOnce = kWarpgroupThreads / kLanes;
  using Run = Pack<float, kVector / 2>;
  constexpr int kLines = kTile.lines * kTile.length / kStrip;  // Of all strips.
  const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
  const unsigned place = kTile.offset(thread / kLanes, thread % kLanes * kVector);
  const auto run_at = [&](int line) {
    return reinterpret_cast<float*>(tile + kTile.moved(place, line, 0));
  };
#pragma unroll
  for (int first = 0; first < kLines; first += kStrip) {
    // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
    Run runs[kStrip / kLinesAtOnce];
#pragma unroll
    for (int i = 0; i < kStrip && first + i < kLines; i += kLinesAtOnce)
      runs[i / kLinesAtOnce] = Run::load(run_at(first + i));
#pragma unroll
    for (int i = 0; i < kStrip && first + i < kLines; i += kLinesAtOnce) {
      Run& run = runs[i / kLinesAtOnce];
#pragma unroll
      for (float& word : run.words) word = __uint_as_float(round_to_tf32(word));
      run.store(run_at(first + i));
    }
  }
}

}  // namespace faltung::gpu::kernels
