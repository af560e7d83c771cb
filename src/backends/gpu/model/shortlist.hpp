// A solver can spread its work over a GPU in thousands of ways. Each that it offers costs a
// compilation, so it offers a few: the quickest by its estimate, no two of a kind.
#pragma once

#include <algorithm>
#include <vector>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

inline constexpr std::size_t kOfferedPrograms = 4;
/// Estimates are seldom so wrong that one this far behind the best would win.
inline constexpr double kHopeless = 1.3;

/// A Schedule has its estimated `seconds`, and a `kind()` that near twins share. If a recipe is
/// wanted, the list is that one alone.
template <class Schedule, class Write>
ProgramOffer shortlist(std::vector<Schedule> schedules, const Recipe& wanted,
                       const Write& program_of) {
  std::stable_sort(schedules.begin(), schedules.end(),
                   [](const Schedule& a, const Schedule& b) { return a.seconds < b.seconds; });
  ProgramOffer offered =
      ProgramOffer::decline("no tiling fits the registers and the shared memory");
  std::vector<decltype(schedules.front().kind())> taken;
  for (const Schedule& schedule : schedules) {
    if (!wanted.is_open()) {
      if (Program program = program_of(schedule); program.options == wanted.text())
        return {{program}};
      continue;
    }
    if (taken.size() == kOfferedPrograms ||
        schedule.seconds > kHopeless * schedules.front().seconds)
      break;
    if (std::find(taken.begin(), taken.end(), schedule.kind()) != taken.end()) continue;
    taken.push_back(schedule.kind());
    offered.programs.push_back(program_of(schedule));
  }
  return offered;
}

}  // namespace faltung::gpu
