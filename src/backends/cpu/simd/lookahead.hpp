// Fetching the next tile's memory while the multipliers work on this one.
//
// A thread that copies a tile in, multiplies, and copies a tile out uses memory and multipliers in
// turn. So it lists what it will touch next, and the kernels fetch a few lines of that for each bit
// of arithmetic, at the pace that would have finished just in time during the previous tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "support/integers.hpp"

namespace faltung::cpu {

inline constexpr int64_t kLineBytes = 64;

class Lookahead {
 public:
  /// Drops what is left of the list, before that of the next tile is made.
  void restart() {
    runs_.clear();
    next_run_ = 0;
    line_ = end_ = 0;
    listed_ = fetched_ = 0;
    expected_work_ = work_;
    work_ = 0;
  }

  /// Lists `count` runs of memory, `stride` bytes apart.
  void add(const void* first, int64_t bytes, int64_t count, int64_t stride) {
    const auto address = reinterpret_cast<std::intptr_t>(first);
    // Where runs start at different places in a line, each is given room for the worst.
    const int64_t lead = stride % kLineBytes == 0 ? address % kLineBytes : kLineBytes - 1;
    const int64_t lines = ceil_div(lead + bytes, kLineBytes);
    runs_.push_back({address, lines * kLineBytes, count, stride});
    listed_ += count * lines;
  }

  /// Must follow the last add.
  void set_pace() {
    pace_ = expected_work_ == 0
                ? kFirstPace
                : std::min((listed_ << kPaceBits) / expected_work_ + 1, kFastestPace);
    interval_ = std::max((kLinesAtOnce << kPaceBits) / pace_, kShortestInterval);
  }

  /// The multiplies that are best done between two calls of `advance`, since each breaks a loop.
  [[nodiscard]] int64_t interval() const { return interval_; }

  /// Accounts for this many multiplies of vectors.
  [[gnu::always_inline]] void advance(int64_t work) {
    work_ += work;
    const int64_t due = std::min(work_ * pace_ >> kPaceBits, listed_);
    std::intptr_t line = line_;
    for (int64_t left = due - fetched_; left > 0; --left, line += kLineBytes) {
      if (line == end_) {
        Runs& runs = runs_[next_run_];
        line = runs.next;
        end_ = line + runs.bytes;
        runs.next += runs.stride;
        if (--runs.left == 0) ++next_run_;
      }
      // L2 would do, but on Zen 5 asking for that makes layers that stream a tenth slower.
      __builtin_prefetch(reinterpret_cast<const void*>(line));
    }
    line_ = line;
    fetched_ = due;
  }

 private:
  struct Runs {
    std::intptr_t next;
    int64_t bytes;
    int64_t left;
    int64_t stride;
  };

  static constexpr int64_t kLinesAtOnce = 16;
  static constexpr int64_t kShortestInterval = 512;
  static constexpr int kPaceBits = 16;
  static constexpr int64_t kFastestPace = 16 << kPaceBits;
  static constexpr int64_t kFirstPace = (1 << kPaceBits) / 16;

  std::vector<Runs> runs_;
  std::size_t next_run_ = 0;
  std::intptr_t line_ = 0;
  std::intptr_t end_ = 0;
  int64_t listed_ = 0;  ///< Lines, as is the next.
  int64_t fetched_ = 0;
  int64_t interval_ = kShortestInterval;
  int64_t work_ = 0;
  int64_t expected_work_ = 0;
  int64_t pace_ = 0;  ///< Lines for each multiply, in fixed point.
};

}  // namespace faltung::cpu
