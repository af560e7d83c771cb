// Fetching the next tile's memory while the multipliers work on this one.
//
// A thread that copies a tile in, multiplies, and copies a tile out uses memory and multipliers in
// turn. So it lists what it will touch next, and the kernels fetch a few lines of that for each bit
// of arithmetic, at the pace that would have finished just in time during the previous tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include "core/integers.hpp"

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

  void add(const void* first, int64_t bytes) {
    const auto address = reinterpret_cast<std::intptr_t>(first);
    const Run run{address & -kLineBytes, (address + bytes + kLineBytes - 1) & -kLineBytes};
    runs_.push_back(run);
    listed_ += (run.end - run.begin) / kLineBytes;
  }

  /// Must follow the last add.
  void set_pace() {
    pace_ = expected_work_ == 0 ? kFirstPace : (listed_ << kPaceBits) / expected_work_ + 1;
  }

  /// Accounts for this many multiplies of vectors.
  [[gnu::always_inline]] void advance(int64_t work) {
    work_ += work;
    const int64_t due = std::min(work_ * pace_ >> kPaceBits, listed_);
    std::intptr_t line = line_;
    for (int64_t left = due - fetched_; left > 0; --left, line += kLineBytes) {
      if (line == end_) {
        line = runs_[next_run_].begin;
        end_ = runs_[next_run_++].end;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
    line_ = line;
    fetched_ = due;
  }

 private:
  struct Run {
    std::intptr_t begin;
    std::intptr_t end;
  };

  static constexpr int kPaceBits = 16;
  static constexpr int64_t kFirstPace = (1 << kPaceBits) / 16;

  std::vector<Run> runs_;
  std::size_t next_run_ = 0;
  std::intptr_t line_ = 0;
  std::intptr_t end_ = 0;
  int64_t listed_ = 0;  ///< Lines, as is the next.
  int64_t fetched_ = 0;
  int64_t work_ = 0;
  int64_t expected_work_ = 0;
  int64_t pace_ = 0;  ///< Lines for each multiply, in fixed point.
};

}  // namespace faltung::cpu
