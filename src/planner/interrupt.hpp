// What the planner owes a caller who waits for it: a way out, and a sign of life.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "faltung/context.hpp"
#include "planner/progress.hpp"
#include "support/stopwatch.hpp"

namespace faltung {

/// For the caller's thread alone.
class Interrupt {
 public:
  explicit Interrupt(const Context& context, Progress* progress = nullptr)
      : check_(context.check_interrupt), progress_(progress) {}

  /// Throws whatever the context's check does.
  void poll() {
    if (progress_ != nullptr) progress_->show();
    if (check_ != nullptr) check_();
  }

  /// Polls, and sleeps for a small part of the time that the caller has waited so far.
  void pause() {
    poll();
    const double seconds = std::clamp(waited_.seconds() / 16, 20e-6, 5e-3);
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  }

 private:
  void (*check_)();
  Progress* progress_;
  Stopwatch waited_;
};

}  // namespace faltung
