// The col2im step: each element of the target adds up its entries in the planes of the product.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/gemm_col2im/config.hpp"

namespace faltung::gpu::kernels {

/// A thread's elements of a box, in any slice. Neighbouring threads have adjacent ones.
template <class T, Col2imConfig kConfig>
class Col2imGather {
 public:
  Col2imGather(const Pointers& pointers, const Col2imArguments& arguments, const Origin& box)
      : arguments_(arguments),
        epilogue_(pointers, arguments.epilogue, kConfig.accumulate),
        sample_(static_cast<T*>(kConfig.reversed ? pointers.x : pointers.y) +
                box.sample * arguments.target.strides.outer) {
    constexpr Col2imConfig c = kConfig;
    const Strides& strides = arguments.target.strides;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Element element(round);
      bool is_own = element.exists;
      int offset = element.channel * static_cast<int>(strides.channel);
#pragma unroll
      for (int a = 1; a < 3; ++a) {
        // A cell belongs to the first box that has all its sources.
        const Col2imAxis axis = c.axes[a];
        const int cell = element.at[a] / axis.stride;
        const bool is_last = box.at[a] == (arguments.boxes[a - 1].value - 1) * axis.advance;
        is_own &= (cell >= axis.halo() || box.at[a] == 0) &&
                  (cell < axis.advance + axis.halo() || is_last);
        const int at = box.at[a] * axis.stride + element.at[a] - arguments.pad[a];
        is_own &= within(at, arguments.target.extent[a]);
        offset += (is_own ? at : 0) * static_cast<int>(strides.spatial[a]);
      }
      const unsigned rows = c.axes[1].stride;
      const unsigned columns = c.axes[2].stride;
      const int tap = element.at[1] % rows * c.axes[2].taps() + element.at[2] % columns;
      const int place = (tap * c.channels + element.channel) * c.plane_pitch() +
                        c.place(element.at[1] / rows, element.at[2] / columns);
      places_[round] = is_own ? place : c.place(0, 0);
      offsets_[round] = is_own ? offset : kNotOwn;
      biases_[round] = epilogue_.bias(element.channel, c.bias && is_own);
    }
  }

  void store(const float* planes, int slice) const {
    constexpr Col2imConfig c = kConfig;
    constexpr int kAcross = c.axes[2].halo() + 1;
    T* const first = sample_ + slice * arguments_.target.strides.spatial[0];
    float sums[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const float* const own = planes + places_[round];
      sums[round] = c.bias ? biases_[round] : -0.0F;
#pragma unroll
      for (int i = 0; i < (c.axes[1].halo() + 1) * kAcross; ++i) {
        const int up = i / kAcross;
        const int left = i % kAcross;
        const int tap = up * c.axes[1].stride * c.axes[2].taps() + left * c.axes[2].stride;
        sums[round] += own[tap * c.channels * c.plane_pitch() - up * c.row_pitch() - left];
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (offsets_[round] != kNotOwn)
        epilogue_.store(advance(first, offsets_[round], sizeof(T)), sums[round]);
    }
  }

 private:
  static constexpr int kRounds = kConfig.rounds();
  static constexpr int kNotOwn = 1 << 30;

  /// Its positions count from the box's first cell.
  struct Element {
    bool exists;
    int channel;
    unsigned at[3];

    explicit Element(int round) {
      constexpr Col2imConfig c = kConfig;
      const unsigned index = round * c.threads() + fresh_thread_index();
      const unsigned positions = c.elements() / c.channels;
      const unsigned position = c.target_channels_last ? index / c.channels : index % positions;
      exists = index < c.elements();
      channel = c.target_channels_last ? index % c.channels : index / positions;
      at[1] = position / c.axes[2].reach();
      at[2] = position % c.axes[2].reach();
    }
  };

  const Col2imArguments& arguments_;
  Epilogue<T> epilogue_;
  T* sample_;
  int places_[kRounds];  ///< Of each element's first entry in the planes.
  int offsets_[kRounds];
  float biases_[kRounds];
};

}  // namespace faltung::gpu::kernels
