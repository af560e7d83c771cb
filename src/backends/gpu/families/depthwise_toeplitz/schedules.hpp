// The ways to run a problem, each with its counts and a function that writes its program.
#pragma once

#include <functional>
#include <tuple>

#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/depthwise_toeplitz/cost.hpp"

namespace faltung::gpu::toeplitz {

struct Schedule {
  kernels::ToeplitzConfig config;
  bool is_turned = false;  ///< Whether the kernel takes the problem's rows for its columns.
  int64_t jobs = 0;
  int64_t jobs_per_split = 0;
  Counts counts;
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    return std::tuple(is_turned, config.tma, config.channels(), config.rows, config.chunks,
                      config.stages, config.slices * config.pairs);
  }
  [[nodiscard]] int64_t splits() const { return ceil_div(jobs, jobs_per_split); }
};

/// Calls `visit` with each schedule that fits the hardware and the recipe.
void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const std::function<void(const Schedule&)>& visit);

Program program_of(const Schedule& schedule, const Problem& stated);

}  // namespace faltung::gpu::toeplitz
