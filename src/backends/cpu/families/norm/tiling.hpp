// Cutting a norm into tasks, and those into strips.
//
// A slice is a matrix whose columns each belong to one channel. In planes a column is a channel's
// planes, end to end. In pixels a row is a few pixels. A task has some adjacent columns of one
// slice, and one split of their strips.
#pragma once

#include <algorithm>

#include "backends/cpu/families/norm/kernel.hpp"

namespace faltung::cpu {

struct NormTask {
  int64_t slice;
  int64_t split;
  int64_t first_column;
  int64_t end_column;
};

/// It follows from the norm and the hardware alone, so the results do not depend on the threads.
class NormTiling {
 public:
  explicit NormTiling(const Norm& norm);

  bool planes;
  int64_t fold = 1;  ///< Pixels in a row.
  int64_t splits = 1;

  /// The most columns in a strip.
  [[nodiscard]] int64_t strip_columns() const {
    return planes ? 1 : std::min(width_, kStripElements);
  }
  /// Whether each set lies in one task, which can then go through all phases while it is in cache.
  [[nodiscard]] bool is_whole() const;

  [[nodiscard]] int64_t tasks() const { return norm_.slices() * splits * column_blocks(); }
  [[nodiscard]] NormTask task(int64_t index) const;

  /// Calls `visit(strip)` for each of the task's strips that start at this column.
  template <class Visit>
  void each_strip(const NormTask& task, int64_t column, const Visit& visit) const {
    const int64_t origin =
        task.slice * rows_ * row_stride() + column * (planes ? norm_.positions : 1);
    const int64_t length =
        planes ? norm_.positions : std::min(strip_columns(), task.end_column - column);
    const int64_t count = strips();
    for (int64_t i = count * task.split / splits; i < count * (task.split + 1) / splits; ++i) {
      const int64_t row = i / pieces_ * strip_rows_;
      const int64_t start = i % pieces_ * kStripElements;
      visit(Strip{.first = origin + row * row_stride() + start,
                  .rows = std::min(strip_rows_, rows_ - row),
                  .length = std::min(kStripElements, length - start),
                  .stride = row_stride()});
    }
  }

 private:
  /// The longest row of a strip. In planes it is also the most in all, since sums are kept in f32.
  static constexpr int64_t kStripElements = 4096;

  [[nodiscard]] int64_t columns() const { return fold * norm_.channels; }
  [[nodiscard]] int64_t column_blocks() const { return ceil_div(columns(), width_); }
  [[nodiscard]] int64_t row_stride() const { return columns() * (planes ? norm_.positions : 1); }
  [[nodiscard]] int64_t strips() const { return ceil_div(rows_, strip_rows_) * pieces_; }

  Norm norm_;
  int64_t rows_;  // In a slice: samples in planes.
  int64_t strip_rows_;
  int64_t pieces_ = 1;  // Of a long plane.
  int64_t width_;       // Of a task, in columns.
};

}  // namespace faltung::cpu
