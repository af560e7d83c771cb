// How the depthwise kernel computes groups of a few channels, several of which share a vector.
//
// A group's weights are a square, and each of its diagonals is a depthwise filter. The kernel
// applies one diagonal after another, and between them moves each sum one lane on within its group.
// So a sum meets every source channel of its group, and ends in the lane where it began:
//
//   lane, and source channel    0 1 2 3
//   target in diagonal 0        0 1 2 3
//   target in diagonal 1        1 2 3 0
//   target in diagonal 2        2 3 0 1
//   target in diagonal 3        3 0 1 2
#pragma once

#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {

/// One thread's tile of weights, in which diagonals take the place of the target channels.
template <class T>
class Diagonals {
 public:
  /// The layout's vectors must run along the groups, which have `width` channels on both sides.
  Diagonals(const WeightLayout& layout, int64_t width, void* tensor)
      : width_(width),
        stride_(layout.stride(kOuter)),
        weights_(layout, tensor),
        diagonals_(width == 1 ? 0 : layout.elements()) {}

  const T* load(const Region& region) {
    const T* weights = weights_.load(region);
    if (width_ == 1) return weights;
    if (std::exchange(first_group_, region.first[kGroups]) != region.first[kGroups]) skew(weights);
    return diagonals_.data();
  }

 private:
  void skew(const T* weights) {
    for (int64_t diagonal = 0; diagonal < width_; ++diagonal) {
      T* to = diagonals_.data() + diagonal * stride_;
      for (int64_t lane = 0; lane < width_; ++lane) {
        const T* from = weights + (lane + diagonal) % width_ * stride_;
        for (int64_t i = lane; i < stride_; i += width_) to[i] = from[i];
      }
    }
  }

  int64_t width_;
  int64_t stride_;  ///< From one target channel, or diagonal, to the next.
  WeightTile<T> weights_;
  Scratch<T> diagonals_;
  int64_t first_group_ = -1;  ///< Of those that are held.
};

}  // namespace faltung::cpu
