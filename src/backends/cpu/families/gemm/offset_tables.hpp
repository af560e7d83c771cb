// Filling the tables of a Product.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "backends/cpu/families/gemm/kernel.hpp"

namespace faltung::cpu {

/// What to do where a run of columns ends within a vector.
enum class Ragged : std::uint8_t {
  mask,       ///< Write only the lanes in the run.
  overlap,    ///< Step back to end with the run, if it is long enough. Only for plain writes.
  overshoot,  ///< Write the whole vector, into room that was left for it.
};

/// Covers runs of adjacent elements with vectors. Runs that continue one another share them.
class ColumnCover {
 public:
  ColumnCover(std::vector<Line>& columns, int lanes, Ragged ragged)
      : columns_(columns), lanes_(lanes), ragged_(ragged) {
    columns.clear();
  }

  void add(int64_t from, int64_t to, int64_t length) {
    if (from != from_ + length_ || to != to_ + length_) {
      flush();
      from_ = from;
      to_ = to;
    }
    length_ += length;
  }

  /// Covers the run so far. Must follow the last add.
  void flush() {
    for (int64_t next = 0; next < length_; next += lanes_) {
      const bool back = ragged_ == Ragged::overlap && length_ >= lanes_;
      const int64_t at = back ? std::min(next, length_ - lanes_) : next;
      const int64_t lanes = ragged_ == Ragged::overshoot ? lanes_ : std::min(lanes_, length_ - at);
      columns_.push_back(
          {from_ + at, to_ + at, static_cast<std::int32_t>(at), static_cast<std::int32_t>(lanes)});
    }
    length_ = 0;
  }

 private:
  std::vector<Line>& columns_;
  int64_t lanes_;
  Ragged ragged_;
  int64_t from_ = 0;
  int64_t to_ = 0;
  int64_t length_ = 0;
};

/// Runs a product in equal blocks of at most kMaxSteps.
template <class T>
void multiply_in_blocks(Multiply<T> multiply, Product<T> product) {
  std::span<const Step> left = product.steps;
  const int64_t blocks = std::max<int64_t>(ceil_div(std::ssize(left), kMaxSteps), 1);
  const auto block = static_cast<std::size_t>(ceil_div(std::ssize(left), blocks));
  do {
    product.steps = left.first(std::min(block, left.size()));
    multiply(product);
    left = left.subspan(product.steps.size());
    product.add = true;
    product.row_bias = product.column_bias = nullptr;
  } while (!left.empty());
}

/// An estimate for multiply_in_blocks.
inline double product_cycles(const Processor& processor, int64_t rows, int64_t columns,
                             double steps) {
  constexpr double kCall = 40;
  constexpr double kWritePerVector = 5;
  const double blocks = std::max(std::ceil(steps / kMaxSteps), 1.0);
  return steps * RegisterTiles{processor.registers}.cycles(rows, columns) +
         blocks *
             (kCall + kWritePerVector * static_cast<double>(rows) * static_cast<double>(columns));
}

}  // namespace faltung::cpu
