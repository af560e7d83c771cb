// The matrix product behind every kernel that mixes channels. Each index is a table of offsets:
//
//   c[row.to + column.to + lane] = sum over steps of  a[row.from + step.a]
//                                                   * b[column.from + step.b + lane]
//
// So taps, strides, dilation and layouts are all in the tables, and no matrix is ever laid out.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/simd/lookahead.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "problem/scalars.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

/// A row of the product, or one vector of its columns.
struct Line {
  int64_t from = 0;
  int64_t to = 0;
  std::int32_t channel = 0;  ///< Offset into the bias.
  std::int32_t lanes = 0;    ///< How many of a column's lanes are written. All are read.
};

/// Several products that share their tables, and the strides from each to the next.
struct Batch {
  int64_t count = 1;
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
  int64_t bias = 0;
};

template <class T>
struct Product {
  const T* a = nullptr;
  const T* b = nullptr;
  T* c = nullptr;
  BFloat16* rounded = nullptr;  ///< With pairs, it may take the place of c. It is never added to.
  std::span<const Line> rows;
  std::span<const Line> columns;
  std::span<const Step> steps;
  const T* row_bias = nullptr;
  const T* column_bias = nullptr;
  bool add = false;  ///< Add to c. The steps are summed on their own first.
  Batch batch;
  Lookahead* lookahead = nullptr;
};

template <class T>
using Multiply = void (*)(const Product<T>&);

/// With `pairs`, the elements of `a` and `b` are pairs of bf16.
template <class T>
Multiply<T> multiply_kernel(bool pairs = false);

inline bool can_multiply_pairs(DType dtype) {
  return dtype == DType::bf16 && current_processor().has_bf16_dot;
}

/// Sums of more steps than this are taken in blocks, for accuracy and to keep `a` in L1.
inline constexpr int64_t kMaxSteps = 512;

/// How a product is cut into tiles of registers.
struct RegisterTiles {
  static constexpr int kUsualRows = 6;
  /// Narrow tiles need this many to keep the multipliers busy. Each row takes a pointer register.
  static constexpr int kMaxRows = 8;
  static constexpr double kCyclesPerTick = 0.115;

  int registers;

  /// Vectors across a tile of this many rows.
  [[nodiscard]] constexpr int width(int rows) const {
    if (rows <= 2) return rows == 1 ? 8 : 4;
    return std::min(4, registers * 3 / 4 / rows);
  }

  /// Ticks for one step of a whole product, on two multipliers with a latency of four. Even loads
  /// that keep up cost something: a column's, from L2, more than a row's.
  [[nodiscard]] constexpr int64_t ticks(int64_t rows, int64_t columns, int height) const {
    const auto tile = [](int64_t m, int64_t n) {
      return n == 0 ? 0 : 4 * std::max({m * n, m + n * 3 / 2 + 1, int64_t{8}}) + 2 * n + m + 2;
    };
    const auto strip = [&](int m) {
      return m == 0 ? 0 : columns / width(m) * tile(m, width(m)) + tile(m, columns % width(m));
    };
    return rows / height * strip(height) + strip(static_cast<int>(rows % height));
  }

  /// The rows in a tile that serve a product best.
  [[nodiscard]] constexpr int height(int64_t rows, int64_t columns) const {
    if (columns == 1) return kMaxRows;
    int best = kUsualRows;
    for (const int other : {5, 4, 3, 7, 8}) {
      if (ticks(rows, columns, other) < ticks(rows, columns, best)) best = other;
    }
    return best;
  }

  [[nodiscard]] constexpr double cycles(int64_t rows, int64_t columns) const {
    return kCyclesPerTick * static_cast<double>(ticks(rows, columns, height(rows, columns)));
  }
};

}  // namespace faltung::cpu
