// A solver can spread its work over a GPU in thousands of ways. Each that it offers costs a
// compilation, so it offers a few: the quickest by its estimate, no two of a kind. An exhaustive
// search gets one of every kind that has a chance, and then their twins.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

inline constexpr std::size_t kOfferedPrograms = 8;
inline constexpr std::size_t kProgramsIfExhaustive = 256;

/// Estimates are seldom so wrong that a schedule this far behind the best would win.
inline double hopeless_ratio(const Recipe& wanted) { return wanted.is_exhaustive() ? 2 : 1.3; }

/// A Schedule has its estimated `seconds`, and a `kind()` that near twins share. If a recipe is
/// wanted, the list is that one alone.
template <class Schedule, class Write>
ProgramOffer shortlist(std::vector<Schedule> schedules, const Recipe& wanted,
                       const Write& program_of) {
  std::stable_sort(schedules.begin(), schedules.end(),
                   [](const Schedule& a, const Schedule& b) { return a.seconds < b.seconds; });
  ProgramOffer offered =
      ProgramOffer::decline("no tiling fits the registers and the shared memory");
  if (!wanted.is_open()) {
    for (const Schedule& schedule : schedules) {
      if (Program program = program_of(schedule); program.options == wanted.text())
        return {{program}};
    }
    return offered;
  }

  const std::size_t most = wanted.is_exhaustive() ? kProgramsIfExhaustive : kOfferedPrograms;
  std::vector<decltype(schedules.front().kind())> kinds;
  std::set<std::string> recipes;
  const auto take = [&](bool twins) {
    for (const Schedule& schedule : schedules) {
      if (offered.programs.size() == most ||
          schedule.seconds > hopeless_ratio(wanted) * schedules.front().seconds)
        return;
      if (!twins && std::ranges::count(kinds, schedule.kind()) > 0) continue;
      kinds.push_back(schedule.kind());
      Program program = program_of(schedule);
      if (recipes.insert(program.options).second) offered.programs.push_back(std::move(program));
    }
  };
  take(/*twins=*/false);
  if (wanted.is_exhaustive()) take(/*twins=*/true);
  return offered;
}

/// The same for the schedules that `for_each(visit)` yields. It keeps only those that have a
/// chance.
template <class Schedule, class ForEach, class Write>
ProgramOffer shortlist_among(const ForEach& for_each, const Recipe& wanted,
                             const Write& program_of) {
  std::vector<Schedule> schedules;
  double best = std::numeric_limits<double>::infinity();
  for_each(std::function([&](const Schedule& schedule) {
    if (wanted.is_open()) best = std::min(best, schedule.seconds);
    if (schedule.seconds <= hopeless_ratio(wanted) * best) schedules.push_back(schedule);
  }));
  return shortlist(std::move(schedules), wanted, program_of);
}

}  // namespace faltung::gpu
