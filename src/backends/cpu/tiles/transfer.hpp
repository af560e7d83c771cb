// Copying a box of any rank between a tensor and a tile, through the fastest move that fits it.
#pragma once

#include <array>
#include <cstddef>

#include "backends/cpu/simd/lookahead.hpp"
#include "backends/cpu/simd/move.hpp"
#include "backends/cpu/tiles/stencil.hpp"

namespace faltung::cpu {

/// A pointer to elements whose type is known only at run time.
struct Elements {
  void* data = nullptr;
  ElementType type;  ///< Pairs are only read.

  Elements operator+(int64_t offset) const {
    return {static_cast<std::byte*>(data) + offset * size_of(type.dtype), type};
  }
};

class Transfer {
 public:
  struct Axis {
    int64_t size = 1;
    int64_t tensor = 0;  ///< Stride in the tensor.
    int64_t tile = 0;    ///< Stride in the tile.
  };

  Transfer() = default;
  Transfer(const Index& sizes, const Index& tensor, const Index& tile);

  Transfer& along(const Axis& axis);

  /// The tile holds the Accumulator of the tensor's type.
  void load(Elements tensor, void* tile) const;
  void store(const void* tile, Elements tensor, bool add) const;
  /// Works in place on the tile's side of the box, which holds the sums of this element type.
  void activate(void* tile, DType dtype, const Activation& activation) const;
  /// Lists the tensor's side of the box.
  void announce(Elements tensor, Lookahead& lookahead) const;

  /// An estimate for either direction, with the tensor beyond L2.
  [[nodiscard]] double cycles(DType dtype) const;
  [[nodiscard]] double cycles(const ElementType& type) const {
    return (type.partner ? 2 : 1) * cycles(type.dtype);
  }

 private:
  /// Outer, group, channel, and a position and a phase on each of three axes.
  static constexpr int kMaxRank = 9;

  /// Joins the axes that are contiguous on both sides.
  [[nodiscard]] Transfer merged() const;

  std::array<Axis, kMaxRank> axes_;  ///< By rising stride in the tensor.
  int rank_ = 0;
};

}  // namespace faltung::cpu
