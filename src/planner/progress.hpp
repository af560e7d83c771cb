// Telling the user, on standard error, why the program stands still.
//
// A first step waits for one layer after another, so waits add up, less the time between them.
// After two seconds a terminal gets a line that keeps changing, and anything else one line in all.
#pragma once

#include <algorithm>
#include <cstddef>

namespace faltung {

/// Lives as long as one wait. Only the first rank shows anything, and none if FALTUNG_QUIET is set.
class Progress {
 public:
  explicit Progress(std::size_t passes);
  /// Takes the changing line away, since the program may print next.
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void set_done(std::size_t passes) { done_ = std::max(done_, passes); }
  /// Call it often.
  void show();

 private:
  std::size_t passes_;
  std::size_t done_ = 0;
  double start_;
  double shown_at_ = 0;  // Zero while there is no line on the terminal.
};

}  // namespace faltung
