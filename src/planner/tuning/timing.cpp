#include "planner/tuning/timing.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>
#include <thread>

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
    while (holder.exchange(getpid()) == getpid()) {
      interrupt.poll();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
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
  for (const auto& [built, measurement] : timings) {
    if (solver_chain(built.plan->recipe()) != chain) continue;
    if (measurement.seconds < kFarBehind * best) return false;
    ++losses;
  }
  return losses >= kMaxLosses;
}

/// Other work on a CPU may slow all the first candidates and then stop, which would favour a late
/// one. So those that ran before the leader run again after it.
void rerun_early_ones(std::span<Timing> timings, const Testbed& testbed,
                      const std::function<bool()>& out_of_time) {
  const auto leader = std::ranges::min_element(timings, {}, score);
  for (auto early = timings.begin(); early != leader && !out_of_time(); ++early) {
    if (early->measurement.seconds > kFarBehind * leader->measurement.seconds) continue;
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

void time_candidates(std::span<const BuiltCandidate> built_candidates, double seconds,
                     const Context& context, Interrupt& interrupt, std::vector<Timing>& timings) {
  const TimingLock lock(interrupt);
  const Stopwatch stopwatch;
  const std::size_t earlier = timings.size();
  const auto out_of_time = [&] {
    interrupt.poll();
    return timings.size() > earlier && stopwatch.seconds() > seconds;
  };

  const Plan& first = *built_candidates.front().plan;
  Testbed testbed(first.problem(), first.device(), context);
  for (const BuiltCandidate& built : built_candidates) {
    if (out_of_time()) break;
    if (is_given_up(solver_chain(built.plan->recipe()), timings)) continue;
    try {
      timings.push_back({built, testbed.time(*built.plan, best_time(timings))});
      const Measurement& measurement = timings.back().measurement;
      log(concat("#   ", measurement.seconds * 1e6, " us  ", built.plan->recipe(), ", host ",
                 measurement.host_seconds * 1e6, " us"));
    } catch (const Error& error) {
      report_failure(built.solver, first.problem(), error);
    }
  }
  if (first.device().kind == Device::Kind::cpu) rerun_early_ones(timings, testbed, out_of_time);
}

Outcome pick_fastest(std::vector<Timing> timings) {
  if (timings.empty()) return {};
  std::stable_sort(timings.begin(), timings.end(),
                   [](const Timing& a, const Timing& b) { return score(a) < score(b); });

  const Timing& winner = timings.front();
  const auto vendors = std::find_if(timings.begin(), timings.end(), [&](const Timing& each) {
    return each.built.plan->traits().vendor &&
           can_be_fallback(each.measurement.seconds, winner.measurement.seconds);
  });
  const Timing& fallback = vendors != timings.end() ? *vendors : winner;
  return {winner.built.plan, fallback.built.plan->recipe()};
}

}  // namespace faltung
