// How a tile lies in scratch memory.
#pragma once

#include "backends/cpu/simd/lookahead.hpp"
#include "backends/cpu/tiles/stencil.hpp"

namespace faltung::cpu {

/// The order of a tile's axes.
struct Order {
  std::array<int, std::tuple_size_v<Index>> dims;  ///< Innermost first.
  int pitched;  ///< The axis that kernels stride along, whose stride must suit the cache.

  bool operator==(const Order&) const = default;
};

/// Vectors run along the width.
inline constexpr Order kPlanar{
    {kSpace + kWidth, kSpace + kHeight, kSpace + kDepth, kOuter, kChannel, kGroup}, kChannel};
/// Vectors run along the channels.
inline constexpr Order kPixelMajor{
    {kChannel, kGroup, kSpace + kWidth, kSpace + kHeight, kSpace + kDepth, kOuter},
    kSpace + kWidth};
/// As kPixelMajor, but a vector that outruns a narrow group goes on into the next pixel.
inline constexpr Order kGroupMajor{
    {kChannel, kSpace + kWidth, kSpace + kHeight, kSpace + kDepth, kOuter, kGroup},
    kSpace + kWidth};

/// kPlanar or kPixelMajor, whichever an activation with these strides is copied to without turning.
const Order& order_like(const Index& strides);

/// A stride of at least this many elements that spreads successive rows over all of a cache's sets.
int64_t pitch(int64_t elements, int element_bytes);

/// Whether successive pixels of an activation with these strides fall into a few of a cache's sets.
bool crowds_cache(const Index& strides, DType dtype);

struct Arrangement {
  Index strides{};
  int64_t elements = 0;  ///< With room for a vector that starts at the last one.
};

Arrangement arrange(const Index& sizes, const Order& order, int element_bytes);

/// Whether offsets within a box of these sizes fit the 32 bits of a Step.
bool fits_steps(const Index& sizes, const Index& strides);

inline int64_t dot(const Index& index, const Index& strides) {
  int64_t offset = 0;
  for (std::size_t dim = 0; dim < index.size(); ++dim) offset += index[dim] * strides[dim];
  return offset;
}

inline double volume(const Index& sizes) {
  double elements = 1;
  for (const int64_t size : sizes) elements *= static_cast<double>(size);
  return elements;
}

}  // namespace faltung::cpu
