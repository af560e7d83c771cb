// The checks that keep every size and offset within kMaxSize.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "faltung/tensor.hpp"
#include "support/integers.hpp"
#include "support/text.hpp"

namespace faltung {

/// Returns `value` if it lies between `least` and kMaxSize. Throws ArgumentError.
inline int64_t in_range(std::string_view name, int64_t value, int64_t least) {
  if (value < least) reject(name, concat("at least ", least), value);
  if (value > kMaxSize) reject(name, "at most 2^60", value);
  return value;
}

/// Throws ArgumentError unless a tensor's size and reach, in bytes, are within kMaxSize.
inline void check_addressable(std::string_view name, std::span<const int64_t> sizes,
                              std::span<const int64_t> strides, DType dtype) {
  Checked elements = 1;
  Checked reach = 1;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    elements = elements * std::max<int64_t>(sizes[i], 1);
    if (sizes[i] > 1) reach = reach + abs(Checked(sizes[i] - 1) * strides[i]);
  }
  if (!(elements * size_of(dtype)).value() || !(reach * size_of(dtype)).value()) {
    reject(name, "a tensor within 2^60 bytes",
           concat("sizes ", bracketed(sizes), " with strides ", bracketed(strides)));
  }
}

}  // namespace faltung
