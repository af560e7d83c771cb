#include "backends/cpu/tiles/arrangement.hpp"

#include <cmath>
#include <cstdlib>

namespace faltung::cpu {

const Order& order_like(const Index& strides) {
  const int64_t channel = std::abs(strides[kChannel]);
  const int64_t width = std::abs(strides[kSpace + kWidth]);
  return channel != 0 && (width == 0 || channel < width) ? kPixelMajor : kPlanar;
}

int64_t pitch(int64_t elements, int element_bytes) {
  const int64_t line = kLineBytes / element_bytes;
  if (elements <= 2 * line) return elements;
  return (ceil_div(elements, line) | 1) * line;
}

bool crowds_cache(const Index& strides, DType dtype) {
  constexpr int64_t kQuarterOfTheSets = 1024;
  const int64_t pixel = strides[kSpace + kWidth] * size_of(dtype);
  return pixel != 0 && pixel % kQuarterOfTheSets == 0;
}

Arrangement arrange(const Index& sizes, const Order& order, int element_bytes) {
  Arrangement arrangement;
  int64_t stride = 1;
  for (const int dim : order.dims) {
    if (dim == order.pitched) stride = pitch(stride, element_bytes);
    arrangement.strides[dim] = stride;
    // Only a model's first guesses come near this limit. It keeps their arithmetic defined.
    stride = (Checked(stride) * sizes[dim]).value().value_or(kMaxSize);
  }
  arrangement.elements = stride + kLineBytes / element_bytes;
  return arrangement;
}

bool fits_steps(const Index& sizes, const Index& strides) {
  double reach = 0;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    reach += static_cast<double>(sizes[dim]) * std::abs(static_cast<double>(strides[dim]));
  }
  return reach < 1 << 30;
}

}  // namespace faltung::cpu
