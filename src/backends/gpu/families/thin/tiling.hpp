// The ways to cut a thin layer into boxes and threads' tiles, and what each costs.
#pragma once

#include <array>
#include <tuple>
#include <vector>

#include "backends/gpu/families/thin/config.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::thin {

struct Schedule {
  kernels::ThinConfig config;
  std::array<int64_t, 3> boxes{};  ///< Along each axis.
  int64_t jobs = 0;
  int64_t splits = 0;
  Workload workload;  ///< Of the kernel that multiplies.
  double seconds = 0;

  [[nodiscard]] std::tuple<int, int, int, int> kind() const {
    return {config.channels, config.runs * config.run, config.channel_lanes, config.grain};
  }
};

/// Those that fit the hardware and the recipe, each with its best box.
std::vector<Schedule> schedules_of(const Problem& problem, const Hardware& hardware,
                                   const Recipe& wanted);

}  // namespace faltung::gpu::thin
