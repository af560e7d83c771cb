// Fetching the next tile's memory while the multipliers work on this one.
//
// A thread that copies a tile in, multiplies, and copies a tile out uses memory and multipliers in
// turn. So it lists what it will touch next, and the kernels fetch a few lines of that for each bit
// of arithmetic, at the pace that would have finished just in time during the previous tile.
//
// Where the memory is in L3 already, all of this is overhead. So lines are fetched in bursts of a
// fixed length, whose branches the processor can predict, and between bursts a kernel only counts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "support/integers.hpp"

namespace faltung::cpu {

inline constexpr int64_t kLineBytes = 64;

class Lookahead {
 public:
  /// Drops what is left of the list, before that of the next tile is made.
  void restart() {
    runs_.clear();
    listed_ = 0;
    expected_work_ = work_;
    work_ = 0;
    due_ = kNever;
  }

  /// Lists `count` runs of memory, `stride` bytes apart.
  void add(const void* first, int64_t bytes, int64_t count, int64_t stride) {
    const auto address = reinterpret_cast<std::intptr_t>(first);
    // Where runs start at different places in a line, each is given room for the worst.
    const int64_t lead = stride % kLineBytes == 0 ? address % kLineBytes : kLineBytes - 1;
    const int64_t lines = ceil_div(lead + bytes, kLineBytes);
    if (count == 0 || lines == 0) return;
    runs_.push_back({address, lines, count, stride});
    listed_ += count * lines;
  }

  /// Must follow the last add.
  void set_pace() {
    interval_ = kNever;
    if (runs_.empty()) return;
    work_per_line_ = expected_work_ == 0 ? kFirstWorkPerLine
                                         : std::max(expected_work_ / listed_, kLeastWorkPerLine);
    interval_ = std::max(kBurst * work_per_line_ / kMultiply, kShortestInterval);
    current_ = runs_.data();
    line_ = current_->first;
    lines_left_ = current_->lines;
    due_ = 0;
  }

  /// The multiplies that are best done between two calls of `advance`, since each breaks a loop.
  [[nodiscard]] int64_t interval() const { return interval_; }

  /// Accounts for this many multiplies of vectors.
  [[gnu::always_inline]] void advance(int64_t multiplies) {
    work_ += multiplies * kMultiply;
    while (work_ > due_) fetch_burst();
  }

 private:
  struct Runs {
    std::intptr_t first;
    int64_t lines;
    int64_t count;
    int64_t stride;
  };

  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  static constexpr int64_t kBurst = 8;  ///< Lines.
  static constexpr int64_t kShortestInterval = 512;
  /// Work is counted in fractions of a multiply.
  static constexpr int64_t kMultiply = 256;
  static constexpr int64_t kLeastWorkPerLine = kMultiply / 16;
  static constexpr int64_t kFirstWorkPerLine = kMultiply * 16;

  [[gnu::always_inline]] void fetch(int64_t lines) {
    // L2 would do, but on Zen 5 asking for that makes layers that stream a tenth slower. So does
    // unrolling this loop.
#pragma GCC unroll 1
    for (int64_t i = 0; i < lines; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_ + i * kLineBytes));
    }
    due_ += lines * work_per_line_;
  }

  [[gnu::always_inline]] void fetch_burst() {
    if (lines_left_ > kBurst) {
      fetch(kBurst);
      line_ += kBurst * kLineBytes;
      lines_left_ -= kBurst;
      return;
    }
    fetch(lines_left_);
    current_->first += current_->stride;
    if (--current_->count == 0) ++current_;
    if (current_ == runs_.data() + runs_.size()) {
      due_ = kNever;
      return;
    }
    line_ = current_->first;
    lines_left_ = current_->lines;
  }

  std::vector<Runs> runs_;
  int64_t listed_ = 0;  ///< Lines in all the runs.
  Runs* current_ = nullptr;
  std::intptr_t line_ = 0;
  int64_t lines_left_ = 0;  ///< Of the current run.
  int64_t work_ = 0;
  int64_t due_ = kNever;  ///< The work after which the next burst comes.
  int64_t expected_work_ = 0;
  int64_t work_per_line_ = 0;
  int64_t interval_ = kNever;
};

}  // namespace faltung::cpu
