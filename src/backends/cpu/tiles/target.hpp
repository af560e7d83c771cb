// Where one tile's sums are gathered: in scratch, to be rounded and stored once they are complete,
// or in the target itself where the kernel can write its type in its order.
#pragma once

#include "backends/cpu/tiles/arrangement.hpp"
#include "backends/cpu/tiles/transfer.hpp"

namespace faltung::cpu {

/// What a kernel needs of a target tile.
struct TargetFormat {
  Dim vectors = kChannel;  ///< kGroup, kChannel, or kSpace for the width.
  int64_t granule = 1;     ///< Room is left for a multiple of this along that axis.
  bool in_place = false;   ///< The kernel writes to the tensor itself.
};

class TargetLayout {
 public:
  TargetLayout(const Stencil& stencil, const TargetFormat& format, const Nest& tile);

  [[nodiscard]] const Stencil& stencil() const { return stencil_; }
  [[nodiscard]] bool in_place() const { return in_place_; }
  [[nodiscard]] int64_t elements() const { return in_place_ ? 0 : arrangement_.elements; }
  [[nodiscard]] int64_t stride(Dim dim) const { return arrangement_.strides[dim]; }
  /// From one position to the next.
  [[nodiscard]] int64_t step(int axis) const { return arrangement_.strides[kSpace + axis]; }
  [[nodiscard]] int64_t phase_stride(int axis) const { return phase_strides_[axis]; }
  [[nodiscard]] int64_t position(int64_t n, int64_t d, int64_t h, int64_t w) const {
    return dot({n, 0, 0, d, h, w}, arrangement_.strides);
  }

  /// The offset in the tensor of a region's first element.
  [[nodiscard]] int64_t corner(const Region& region) const {
    return corner(region, stencil_.target);
  }
  /// `strides` are those of a tensor with the target's sizes.
  void load(void* tensor, const Index& strides, const Region& region, void* sums) const;
  void activate(void* sums, const Region& region, const Activation& activation) const;
  void store(const void* sums, void* tensor, const Region& region, bool add) const;
  void announce(void* tensor, const Index& strides, const Region& region,
                Lookahead& lookahead) const;
  /// An estimate for writing a whole tile.
  [[nodiscard]] double cycles(const Nest& tile) const;

 private:
  /// Some positions of one axis, all with the same number of phases.
  struct Span {
    Range positions;
    int64_t phases = 1;
  };

  /// From one position to the next, in a tensor with these strides.
  [[nodiscard]] Index steps_of(Index strides) const;
  [[nodiscard]] int64_t corner(const Region& region, const Index& strides) const;
  [[nodiscard]] Transfer transfer(const Nest& size, const std::array<Span, 3>& spans,
                                  const Index& strides) const;
  /// Calls `visit(transfer, byte offset in the sums, offset in the tensor)` for each box of a
  /// region.
  template <class Visitor>
  void each_box(const Region& region, const Index& strides, Visitor visit) const;

  const Stencil& stencil_;
  bool in_place_;
  Arrangement arrangement_;
  std::array<int64_t, 3> phase_strides_{};
};

}  // namespace faltung::cpu
