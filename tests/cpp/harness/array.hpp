#pragma once

#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "faltung/tensor.hpp"

namespace faltung::testing {

/// A dense, channels-first tensor of doubles that owns its elements.
struct Array {
  Dims sizes;
  std::vector<double> values;

  static Array filled(const Dims& sizes, double value = NAN) {
    const auto count = std::reduce(sizes.begin(), sizes.end(), 1L, std::multiplies());
    return {sizes, std::vector(count, value)};
  }

  /// Small integers, whose sums of products are exact in any order.
  static Array drawn(const Dims& sizes, std::mt19937& engine) {
    Array array = filled(sizes);
    for (double& value : array.values) value = std::uniform_int_distribution(-3, 3)(engine);
    return array;
  }

  operator Tensor() const { return Tensor::view(values.data(), sizes); }
};

}  // namespace faltung::testing
