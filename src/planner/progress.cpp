#include "planner/progress.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "support/log.hpp"
#include "support/process.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

// In seconds.
constexpr double kQuietWait = 2;
constexpr double kRedrawInterval = 0.2;

constexpr const char* kEraseLine = "\r\033[K";

/// The waits that have ended, on any thread.
struct Series {
  std::atomic<double> end = 0;
  std::atomic<double> seconds = 0;  ///< Less the time between them.
  std::atomic<std::size_t> passes = 0;
} series;

std::atomic<bool> has_written_line = false;

}  // namespace

Progress::Progress(std::size_t passes) : passes_(passes), start_(seconds_now()) {
  series.seconds = std::max(series.seconds - (start_ - series.end), 0.0);
  if (series.seconds == 0) series.passes = 0;
}

Progress::~Progress() {
  const double now = seconds_now();
  series.seconds += now - std::max(start_, series.end.exchange(now));
  series.passes += done_;
  if (shown_at_ > 0) std::fputs(kEraseLine, stderr);
}

void Progress::show() {
  const double now = seconds_now();
  const double waited = series.seconds + now - std::max(start_, series.end.load());
  if (waited < kQuietWait || now - shown_at_ < kRedrawInterval) return;
  if (!is_first_rank() || is_switched_on("FALTUNG_QUIET")) return;
  if (isatty(STDERR_FILENO) == 1 && !logging()) {
    const std::string line =
        concat(kEraseLine, "faltung is tuning convolutions: ", series.passes + done_,
               " passes done, ", passes_ - done_, " under way, ", static_cast<int>(waited), " s");
    std::fputs(line.c_str(), stderr);
    shown_at_ = now;
  } else if (!has_written_line.exchange(true)) {
    std::fputs("# faltung is tuning convolutions for this machine, which can take a minute.\n",
               stderr);
  }
}

}  // namespace faltung
