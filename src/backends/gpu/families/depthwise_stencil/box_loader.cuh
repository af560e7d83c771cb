// Moving a box of a channels-first tensor between global and shared memory.
//
// Rows are seldom aligned, but a band of whole rows, or a stack of whole planes, is one run of
// memory. Each run is placed in shared memory at its global address modulo 16 bytes, so it moves in
// aligned 16-byte chunks whatever the width.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/depthwise_stencil/config.hpp"

namespace faltung::gpu::kernels {

template <class T, int kCut>
struct BoxLoader {
  static constexpr int kChunk = 16 / sizeof(T);

  const TensorRef& ref;
  const PlanesArguments::Buffer& buffer;
  T* global;  ///< The box's first element.
  int start;  ///< Of its place in shared memory, in elements.
  int planes;
  int extent[3];

  T* shared() const { return reinterpret_cast<T*>(shared_memory()) + start + misalignment(global); }

  /// Starts copying the box in. A run's first chunk may begin up to 15 bytes before it, which is
  /// inside the tensor, since that is aligned.
  void fetch() const {
    for_each_run([&](const T* from, T* to, int length, int lane) {
      for (int i = lane * kChunk - misalignment(from); i < length;
           i += buffer.lanes.value * kChunk) {
        copy_async(to + i, from + i, min(length - i, kChunk) * sizeof(T));
      }
    });
  }

  /// Copies the box out.
  void flush() const {
    for_each_run([&](T* to, const T* from, int length, int lane) {
      const int head = min(-misalignment(to) & (kChunk - 1), length);
      const int body_end = length - ((length - head) & (kChunk - 1));
#pragma unroll 2
      for (int i = head + lane * kChunk; i < body_end; i += buffer.lanes.value * kChunk) {
        Pack<T, kChunk>::load(from + i).store(to + i);
      }
#pragma unroll 1
      for (int i = lane; i < head + length - body_end; i += buffer.lanes.value) {
        const int loose = i < head ? i : i - head + body_end;
        to[loose] = from[loose];
      }
    });
  }

 private:
  static int misalignment(const T* pointer) {
    return static_cast<int>(reinterpret_cast<unsigned long long>(pointer) % 16 / sizeof(T));
  }

  /// Calls `visit(global, shared, length, lane)` for the runs that this thread has a lane of.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    if constexpr (kCut < 0) {
      visit(global, shared(), planes * buffer.plane, threadIdx.x);
    } else {
      const int length = extent[kCut] * (kCut == 0 ? buffer.slice : kCut == 1 ? buffer.row : 1);
      const int groups = buffer.lanes.divide(blockDim.x);
      int first = threadIdx.x;
      const int lane = buffer.lanes.divmod(first);
      const int runs =
          first < groups && length > 0 ? planes * buffer.slices.value * buffer.rows.value : 0;
#pragma unroll 1
      for (int run = first; run < runs; run += groups) {
        int plane = run;
        const int h = kCut > 1 ? buffer.rows.divmod(plane) : 0;
        const int d = kCut > 0 ? buffer.slices.divmod(plane) : 0;
        if (d >= extent[0] || h >= extent[1]) continue;
        const Strides& strides = ref.strides;
        visit(global + plane * strides.channel + d * strides.spatial[0] + h * strides.spatial[1],
              shared() + plane * buffer.plane + d * buffer.slice + h * buffer.row, length, lane);
      }
    }
  }
};

}  // namespace faltung::gpu::kernels
