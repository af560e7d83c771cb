#include "planner/tuning/timing.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "planner/offers/offers.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// The host's time mostly hides behind the device's, but not where a network's layers are short.
constexpr double kHostShare = 0.1;
/// A solver chain is given up once this many of its candidates, and none but those, have been far
/// behind.
constexpr int kMaxLosses = 3;
constexpr double kFarBehind = 4;

/// Two timings at once would spoil each other, so threads take turns. The lock holds the id of its
/// process, which makes it free in a forked child, where its holder does not exist.
class TimingLock {
 public:
  explicit TimingLock(Interrupt& interrupt) {
    while (holder.exchange(getpid()) == getpid()) interrupt.pause();
  }
  ~TimingLock() { holder = 0; }
  TimingLock(const TimingLock&) = delete;
  TimingLock& operator=(const TimingLock&) = delete;

 private:
  static inline std::atomic<pid_t> holder = 0;
};

double score(const Timing& timing) {
  return timing.measurement.seconds + kHostShare * timing.measurement.host_seconds;
}

bool is_given_up(const std::string& chain, std::span<const Timing> timings) {
  const double best = best_time(timings);
  int losses = 0;
  for (const auto& [built, measurement, spent] : timings) {
    if (solver_chain(built.plan->recipe()) != chain) continue;
    if (measurement.seconds < kFarBehind * best) return false;
    ++losses;
  }
  return losses >= kMaxLosses;
}

double spent_on(const std::string& solver, std::span<const Timing> timings) {
  double seconds = 0;
  for (const Timing& timing : timings) seconds += timing.built.solver == solver ? timing.spent : 0;
  return seconds;
}

/// Other work on a CPU may slow all the first candidates and then stop, which would favour a late
/// one. So those that ran before the leader run again after it.
void rerun_early_ones(std::span<Timing> timings, const Testbed& testbed, double solver_seconds,
                      Interrupt& interrupt) {
  const auto leader = std::ranges::min_element(timings, {}, score);
  for (auto early = timings.begin(); early != leader; ++early) {
    interrupt.poll();
    if (early->measurement.seconds > kFarBehind * leader->measurement.seconds ||
        spent_on(early->built.solver, timings) > solver_seconds) {
      continue;
    }
    early->spent *= 2;
    try {
      Measurement again = testbed.time(*early->built.plan, leader->measurement.seconds);
      log(concat("#   ", again.seconds * 1e6, " us  ", early->built.plan->recipe(), ", again"));
      if (again.seconds < early->measurement.seconds) early->measurement = std::move(again);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its first time stands.
    }
  }
}

}  // namespace

double best_time(std::span<const Timing> timings) {
  double best = std::numeric_limits<double>::infinity();
  for (const Timing& timing : timings) best = std::min(best, timing.measurement.seconds);
  return best;
}

void time_candidates(std::deque<BuiltCandidate>& queue, std::vector<Timing>& timings,
                     double solver_seconds, Turn& turn) {
  const TimingLock lock(turn.interrupt);
  const Problem problem = queue.front().plan->problem();
  const Device device = queue.front().plan->device();
  const Testbed testbed(problem, device, turn.context);
  for (; !queue.empty() && turn.seconds > 0; queue.pop_front()) {
    turn.interrupt.poll();
    const BuiltCandidate& built = queue.front();
    if (spent_on(built.solver, timings) > solver_seconds ||
        is_given_up(solver_chain(built.plan->recipe()), timings)) {
      continue;
    }
    const Stopwatch stopwatch;
    try {
      const Measurement measurement = testbed.time(*built.plan, best_time(timings));
      timings.push_back({built, measurement, stopwatch.seconds()});
      log(concat("#   ", measurement.seconds * 1e6, " us  ", built.plan->recipe(), ", host ",
                 measurement.host_seconds * 1e6, " us, timed in ", 1e3 * stopwatch.seconds(),
                 " ms"));
    } catch (const Error& error) {
      report_failure(built.solver, problem, error);
    }
    turn.seconds -= stopwatch.seconds();
  }
  if (device.kind == Device::Kind::cpu && queue.empty()) {
    rerun_early_ones(timings, testbed, solver_seconds, turn.interrupt);
  }
}

std::shared_ptr<const Plan> pick_fastest(std::span<const Timing> timings) {
  return timings.empty() ? nullptr : std::ranges::min_element(timings, {}, score)->built.plan;
}

}  // namespace faltung
