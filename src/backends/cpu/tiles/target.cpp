#include "backends/cpu/tiles/target.hpp"

namespace faltung::cpu {

TargetLayout::TargetLayout(const Stencil& stencil, const TargetFormat& format, const Nest& tile)
    : stencil_(stencil), in_place_(format.in_place), arrangement_{steps_of(stencil.target)} {
  for (int axis = 0; axis < 3; ++axis) phase_strides_[axis] = stencil.target[kSpace + axis];
  if (in_place_) return;

  Index sizes{tile[kBatch],     tile[kGroups],        tile[kTargets],
              tile[kPositions], tile[kPositions + 1], tile[kPositions + 2]};
  int64_t& along_vectors = sizes[format.vectors == kSpace ? kSpace + kWidth : format.vectors];
  along_vectors = round_up(along_vectors, format.granule);

  if (format.vectors != kSpace) {
    // Phases lie between the positions, as in the tensor.
    for (int axis = 0; axis < 3; ++axis) sizes[kSpace + axis] *= stencil.axes[axis].phases();
    arrangement_ = arrange(sizes, kPixelMajor, stencil.sum_bytes());
    for (int axis = 0; axis < 3; ++axis) {
      phase_strides_[axis] = arrangement_.strides[kSpace + axis];
      arrangement_.strides[kSpace + axis] *= stencil.axes[axis].phases();
    }
    return;
  }

  // Each phase of each channel is a plane. The planes follow the tensor's order, so that storing
  // them is one transposition.
  const bool channels_inside = order_like(stencil.target) == kPixelMajor;
  sizes[kChannel] *= stencil.phases();
  arrangement_ = arrange(sizes, kPlanar, stencil.sum_bytes());
  int64_t stride = arrangement_.strides[kChannel];
  if (channels_inside) {
    arrangement_.strides[kGroup] = stride * tile[kTargets];
    stride *= tile[kTargets] * tile[kGroups];
  }
  for (const int axis : {kWidth, kHeight, kDepth}) {
    phase_strides_[axis] = stride;
    stride *= stencil.axes[axis].phases();
  }
  if (!channels_inside) arrangement_.strides[kChannel] = stride;
}

Index TargetLayout::steps_of(Index strides) const {
  for (int axis = 0; axis < 3; ++axis) strides[kSpace + axis] *= stencil_.axes[axis].phases();
  return strides;
}

int64_t TargetLayout::corner(const Region& region, const Index& strides) const {
  const Nest& first = region.first;
  return dot({first[kBatch], first[kGroups], first[kTargets], first[kPositions],
              first[kPositions + 1], first[kPositions + 2]},
             steps_of(strides));
}

Transfer TargetLayout::transfer(const Nest& size, const std::array<Span, 3>& spans,
                                const Index& strides) const {
  Transfer box({size[kBatch], size[kGroups], size[kTargets], spans[kDepth].positions.size(),
                spans[kHeight].positions.size(), spans[kWidth].positions.size()},
               steps_of(strides), arrangement_.strides);
  for (int axis = 0; axis < 3; ++axis) {
    box.along({spans[axis].phases, strides[kSpace + axis], phase_strides_[axis]});
  }
  return box;
}

template <class Visitor>
void TargetLayout::each_box(const Region& region, const Index& strides, Visitor visit) const {
  // An axis that the stride does not divide ends with a position that lacks some phases.
  std::array<std::array<Span, 2>, 3> parts;
  for (int axis = 0; axis < 3; ++axis) {
    const Sweep& sweep = stencil_.axes[axis];
    const int64_t whole = sweep.target_extent / sweep.target_step;
    parts[axis] = {Span{within(region, axis, {0, whole}), sweep.target_step},
                   Span{within(region, axis, {whole, sweep.positions()}),
                        sweep.target_extent % sweep.target_step}};
  }

  for (const Span& depth : parts[kDepth]) {
    for (const Span& height : parts[kHeight]) {
      for (const Span& width : parts[kWidth]) {
        if (depth.positions.empty() || height.positions.empty() || width.positions.empty())
          continue;
        const Index first{
            0, 0, 0, depth.positions.begin, height.positions.begin, width.positions.begin};
        visit(transfer(region.size, {depth, height, width}, strides),
              dot(first, arrangement_.strides) * stencil_.sum_bytes(),
              corner(region, strides) + dot(first, steps_of(strides)));
      }
    }
  }
}

void TargetLayout::load(void* tensor, const Index& strides, const Region& region,
                        void* sums) const {
  each_box(region, strides, [&](const Transfer& box, int64_t in_sums, int64_t in_tensor) {
    box.load(Elements{tensor, {stencil_.dtype}} + in_tensor,
             static_cast<std::byte*>(sums) + in_sums);
  });
}

void TargetLayout::activate(void* sums, const Region& region, const Activation& activation) const {
  each_box(region, stencil_.target, [&](const Transfer& box, int64_t in_sums, int64_t) {
    box.activate(static_cast<std::byte*>(sums) + in_sums, stencil_.dtype, activation);
  });
}

void TargetLayout::store(const void* sums, void* tensor, const Region& region, bool add) const {
  each_box(region, stencil_.target, [&](const Transfer& box, int64_t in_sums, int64_t in_tensor) {
    box.store(static_cast<const std::byte*>(sums) + in_sums,
              Elements{tensor, {stencil_.dtype}} + in_tensor, add);
  });
}

void TargetLayout::announce(void* tensor, const Index& strides, const Region& region,
                            Lookahead& lookahead) const {
  Index sizes{region.size[kBatch], region.size[kGroups], region.size[kTargets]};
  for (int axis = 0; axis < 3; ++axis) {
    const Sweep& sweep = stencil_.axes[axis];
    const int64_t left = sweep.target_extent - region.first[kPositions + axis] * sweep.phases();
    sizes[kSpace + axis] = std::min(region.size[kPositions + axis] * sweep.phases(), left);
  }
  Transfer(sizes, strides, {})
      .announce(Elements{tensor, {stencil_.dtype}} + corner(region, strides), lookahead);
}

double TargetLayout::cycles(const Nest& tile) const {
  std::array<Span, 3> spans;
  for (int axis = 0; axis < 3; ++axis) {
    spans[axis] = {{0, tile[kPositions + axis]}, stencil_.axes[axis].phases()};
  }
  // Writing in place overlaps with the arithmetic.
  return (in_place_ ? 0.5 : 1.2) * transfer(tile, spans, stencil_.target).cycles(stencil_.dtype);
}

}  // namespace faltung::cpu
