#include "plan/race.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>
#include <set>
#include <thread>

#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "plan/accuracy.hpp"
#include "plan/offers.hpp"

namespace faltung {
namespace {

/// The vote is there to catch wrong kernels, which are far off.
constexpr double kLeastTolerance = 1e-3;
/// The host's time mostly hides behind the device's, but not where a network's layers are short.
constexpr double kHostShare = 0.1;
/// A route is given up once this many of its entrants, and none but those, have been far behind.
constexpr int kMostLosses = 3;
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

double score(const Finisher& finisher) {
  return finisher.trial.seconds + kHostShare * finisher.trial.host_seconds;
}

bool is_given_up(const std::string& route, std::span<const Finisher> finishers) {
  const double best = best_time(finishers);
  int losses = 0;
  for (const auto& [entrant, trial] : finishers) {
    if (route_of(entrant.plan->recipe()) != route) continue;
    if (trial.seconds < kFarBehind * best) return false;
    ++losses;
  }
  return losses >= kMostLosses;
}

bool agree(const Finisher& a, const Finisher& b) {
  const auto bound = [](const Plan& plan) {
    return error_bound(plan.problem().dtype, plan.traits());
  };
  const double looser = std::max(bound(*a.entrant.plan), bound(*b.entrant.plan));
  return relative_error(a.trial.sample, b.trial.sample) <=
         std::max(kBoundsApart * looser, kLeastTolerance);
}

/// The finisher that most solvers agree with. A solver has one vote, since its variants share their
/// faults; and a tie goes to faltung's own kernels, which its tests have checked.
const Finisher& most_trusted(const std::vector<Finisher>& finishers) {
  const auto trust = [&](const Finisher& finisher) {
    std::set<std::string_view> solvers;
    for (const Finisher& other : finishers) {
      if (agree(other, finisher)) solvers.insert(other.entrant.solver);
    }
    return std::pair(solvers.size(), !finisher.entrant.plan->traits().vendor);
  };
  return *std::max_element(finishers.begin(), finishers.end(),
                           [&](const auto& a, const auto& b) { return trust(a) < trust(b); });
}

/// Other work on a CPU may slow all the first entrants and then stop, which would hand the race to
/// a late one. So those that ran before the leader run again after it.
void rerun_early_ones(std::span<Finisher> finishers, const Testbed& testbed,
                      const std::function<bool()>& out_of_time) {
  const auto leader = std::ranges::min_element(finishers, {}, score);
  for (auto early = finishers.begin(); early != leader && !out_of_time(); ++early) {
    if (early->trial.seconds > kFarBehind * leader->trial.seconds) continue;
    try {
      Trial again = testbed.time(*early->entrant.plan, leader->trial.seconds);
      log(concat("#   ", again.seconds * 1e6, " us  ", early->entrant.plan->recipe(), ", again"));
      if (again.seconds < early->trial.seconds) early->trial = std::move(again);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its first time stands.
    }
  }
}

}  // namespace

double best_time(std::span<const Finisher> finishers) {
  double best = std::numeric_limits<double>::infinity();
  for (const Finisher& finisher : finishers) best = std::min(best, finisher.trial.seconds);
  return best;
}

void race(std::span<const Entrant> entrants, double seconds, const Context& context,
          Interrupt& interrupt, std::vector<Finisher>& finishers) {
  const TimingLock lock(interrupt);
  const Stopwatch stopwatch;
  const std::size_t earlier = finishers.size();
  const auto out_of_time = [&] {
    interrupt.poll();
    return finishers.size() > earlier && stopwatch.seconds() > seconds;
  };

  const Plan& first = *entrants.front().plan;
  Testbed testbed(first.problem(), first.device(), context);
  for (const Entrant& entrant : entrants) {
    if (out_of_time()) break;
    if (is_given_up(route_of(entrant.plan->recipe()), finishers)) continue;
    try {
      finishers.push_back({entrant, testbed.time(*entrant.plan, best_time(finishers))});
      const Trial& trial = finishers.back().trial;
      log(concat("#   ", trial.seconds * 1e6, " us  ", entrant.plan->recipe(), ", host ",
                 trial.host_seconds * 1e6, " us"));
    } catch (const Error& error) {
      report_failure(entrant.solver, first.problem(), error);
    }
  }
  if (first.device().kind == Device::Kind::cpu) rerun_early_ones(finishers, testbed, out_of_time);
}

Outcome judge(std::vector<Finisher> finishers) {
  if (finishers.empty()) return {};

  const Finisher witness = most_trusted(finishers);
  std::erase_if(finishers, [&](const Finisher& finisher) {
    if (finisher.entrant.plan == witness.entrant.plan || agree(finisher, witness)) return false;
    const Plan& plan = *finisher.entrant.plan;
    warn(concat("dropping ", plan.recipe(), ", whose result disagrees with that of ",
                witness.entrant.plan->recipe(), " on \"", to_string(plan.problem()), '"'));
    return true;
  });
  std::stable_sort(finishers.begin(), finishers.end(),
                   [](const Finisher& a, const Finisher& b) { return score(a) < score(b); });

  const Finisher& winner = finishers.front();
  const auto vendors = std::find_if(finishers.begin(), finishers.end(), [&](const Finisher& each) {
    return each.entrant.plan->traits().vendor &&
           can_stand_by(each.trial.seconds, winner.trial.seconds);
  });
  const Finisher& standby = vendors != finishers.end() ? *vendors : winner;
  return {winner.entrant.plan, standby.entrant.plan->recipe()};
}

}  // namespace faltung
