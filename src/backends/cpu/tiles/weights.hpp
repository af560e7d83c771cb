// The weights and the bias of one tile. They are copied anew in every run, because training changes
// them in place. A thread that copies them for itself has them in its cache, and needs no
// workspace.
#pragma once

#include <optional>
#include <utility>

#include "backends/cpu/threads.hpp"
#include "backends/cpu/tiles/arrangement.hpp"
#include "backends/cpu/tiles/transfer.hpp"

namespace faltung::cpu {

/// What a kernel needs of a tile of weights, or of their gradient.
struct WeightFormat {
  std::optional<Dim> vectors;  ///< Nothing if they are read one at a time.
  int64_t granule = 1;         ///< Room is left for a multiple of this along that axis.
  bool in_place = false;       ///< The kernel could read the tensor as it is.
};

class WeightLayout {
 public:
  WeightLayout(const Stencil& stencil, const WeightFormat& format, const Nest& tile);

  [[nodiscard]] bool in_place() const { return in_place_; }
  [[nodiscard]] int64_t elements() const { return arrangement_.elements; }
  [[nodiscard]] int64_t stride(Dim dim) const { return arrangement_.strides[dim]; }
  [[nodiscard]] int64_t tap_stride(int axis) const { return arrangement_.strides[kSpace + axis]; }
  [[nodiscard]] int64_t tap(const std::array<Tap, 3>& taps) const {
    return dot({0, 0, 0, taps[kDepth].index, taps[kHeight].index, taps[kWidth].index},
               arrangement_.strides);
  }

  /// The region's first weight in the tensor.
  [[nodiscard]] Elements corner(void* tensor, const Region& region) const;
  [[nodiscard]] Transfer transfer(const Nest& size) const;
  void load(void* tensor, const Region& region, void* tile) const;
  /// An estimate for loading a whole tile.
  [[nodiscard]] double cycles(const Nest& tile) const;

 private:
  [[nodiscard]] Index sizes(const Nest& size) const;

  const Stencil& stencil_;
  bool in_place_;
  Arrangement arrangement_;
};

/// One thread's tile of weights.
template <class T>
class WeightTile {
 public:
  WeightTile(const WeightLayout& layout, void* tensor)
      : layout_(layout), tensor_(tensor), scratch_(layout.elements()) {}

  const T* load(const Region& region) {
    const bool held = std::exchange(held_, key(region)) == key(region);
    if (layout_.in_place()) return static_cast<const T*>(layout_.corner(tensor_, region).data);
    if (!held) layout_.load(tensor_, region, scratch_.data());
    return scratch_.data();
  }

  /// Lists what a later `load` will read.
  void announce(const Region& region, Lookahead& lookahead) const {
    if (key(region) == held_) return;
    layout_.transfer(region.size).announce(layout_.corner(tensor_, region), lookahead);
  }

 private:
  static std::array<int64_t, 3> key(const Region& region) {
    return {region.first[kGroups], region.first[kTargets], region.first[kSources]};
  }

  const WeightLayout& layout_;
  void* tensor_;
  Scratch<T> scratch_;
  std::array<int64_t, 3> held_{-1};
};

/// A tile's share of the bias, or of its gradient. Each group has room for a multiple of `granule`.
class BiasLayout {
 public:
  BiasLayout(const Problem& problem, const Stencil& stencil, const Nest& tile, int64_t granule = 1)
      : dtype_(stencil.dtype),
        channel_stride_(problem.bias_stride),
        channels_(stencil.extents[kTargets]),
        group_stride_(round_up(tile[kTargets], granule)),
        elements_(tile[kGroups] * group_stride_ + kLineBytes / stencil.sum_bytes()) {}

  [[nodiscard]] int64_t elements() const { return elements_; }
  [[nodiscard]] int64_t group_stride() const { return group_stride_; }

  [[nodiscard]] Elements corner(void* tensor, const Region& region) const {
    const int64_t channel = region.first[kGroups] * channels_ + region.first[kTargets];
    return Elements{tensor, {dtype_}} + channel * channel_stride_;
  }
  [[nodiscard]] Transfer transfer(const Nest& size) const {
    return Transfer()
        .along({size[kTargets], channel_stride_, 1})
        .along({size[kGroups], channels_ * channel_stride_, group_stride_});
  }

 private:
  DType dtype_;
  int64_t channel_stride_;
  int64_t channels_;
  int64_t group_stride_;
  int64_t elements_;
};

}  // namespace faltung::cpu
