// Whether a new size may wait for the compiler.
//
// The first few sizes that borrow from a result may: they tend to be an evaluation's size or an
// epoch's last batch, and come back. After those, sizes evidently keep changing, and waiting gets
// only a small share of the time.
#pragma once

#include <atomic>
#include <string>

#include "faltung/problem.hpp"
#include "support/lru_cache.hpp"
#include "support/stopwatch.hpp"

namespace faltung {

class CompileBudget {
 public:
  explicit CompileBudget(std::size_t capacity) : borrowers_(capacity) {}

  /// Counts one more size that borrows from this problem's result, and says whether it may compile.
  bool charge_borrower(const Problem& tuned) {
    const std::string key = to_string(tuned);
    const int earlier = borrowers_.find(key).value_or(0);
    if (earlier < kFewSizes) borrowers_.assign(key, earlier + 1);
    return earlier < kFewSizes || waited_ <= kShareOfTime * age_.seconds();
  }

  /// Takes note of how long a borrowed plan took to build.
  void spend(double seconds) {
    if (seconds >= kMinWait) waited_ += seconds;
  }

  void clear() {
    borrowers_.clear();
    waited_ = 0;
  }

 private:
  static constexpr int kFewSizes = 3;
  static constexpr double kShareOfTime = 0.02;
  static constexpr double kMinWait = 0.1;  ///< Anything quicker did not compile.

  LruCache<std::string, int> borrowers_;
  std::atomic<double> waited_ = 0;
  Stopwatch age_;
};

}  // namespace faltung
