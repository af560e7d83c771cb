#include "backends/cpu/tiles/weights.hpp"

#include <cstdlib>

namespace faltung::cpu {
namespace {

/// The axis of the vectors is innermost. Unless they run along the source, the rest keep the
/// tensor's order, which copies fastest. Where whole vectors are copied any order is as fast, and
/// then a tap's channels stay together.
Order order_of(const Index& strides, std::optional<Dim> vectors) {
  if (vectors == kGroup) return kPixelMajor;
  // Taps follow one another as pixels do in the source, so that a vector may span several.
  if (vectors == kChannel) return {kGroupMajor.dims, kOuter};

  const auto rank = [&](int dim) {
    if (dim == vectors) return std::pair(int64_t{-2}, 0);
    if (dim == kChannel && vectors && strides[*vectors] == 1) return std::pair(int64_t{-1}, 0);
    return std::pair(dim == kGroup ? kMaxSize : std::abs(strides[dim]), -dim);
  };
  Order order = kPlanar;
  std::ranges::sort(order.dims, {}, rank);
  order.pitched =
      vectors ? order.dims[1]
              : std::max<int>(kOuter, kChannel, [&](int a, int b) { return rank(a) < rank(b); });
  return order;
}

}  // namespace

WeightLayout::WeightLayout(const Stencil& stencil, const WeightFormat& format, const Nest& tile)
    : stencil_(stencil),
      in_place_(format.in_place && stencil.weight_type.native() &&
                fits_steps(sizes(tile), stencil.weights)),
      arrangement_{stencil.weights} {
  if (in_place_) return;
  Index room = sizes(tile);
  if (format.vectors) room[*format.vectors] = round_up(room[*format.vectors], format.granule);
  arrangement_ = arrange(room, order_of(stencil.weights, format.vectors), stencil.sum_bytes());
}

Index WeightLayout::sizes(const Nest& size) const {
  const auto& [depth, height, width] = stencil_.axes;
  return {size[kTargets], size[kGroups], size[kSources], depth.kernel, height.kernel, width.kernel};
}

Elements WeightLayout::corner(void* tensor, const Region& region) const {
  const Index first{region.first[kTargets], region.first[kGroups], region.first[kSources]};
  return Elements{tensor, stencil_.weight_type} + dot(first, stencil_.weights);
}

Transfer WeightLayout::transfer(const Nest& size) const {
  return {sizes(size), stencil_.weights, arrangement_.strides};
}

void WeightLayout::load(void* tensor, const Region& region, void* tile) const {
  transfer(region.size).load(corner(tensor, region), tile);
}

double WeightLayout::cycles(const Nest& tile) const {
  return transfer(tile).cycles(stencil_.weight_type) * (in_place_ ? 0.3 : 1);
}

}  // namespace faltung::cpu
