// A table of costs holds only for the counts that it was fitted with. These tests compare each
// model with its stored timings, and so fail if a change needs a new fit.
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "backends/gpu/families/gemm_planar/cost.hpp"
#include "backends/gpu/model/cost_model.hpp"
#include "cost_timings.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

/// Rebuilding a program takes a while, so it reads only one line in so many.
constexpr std::size_t kStep = 5;

TEST(CostModels, ExplainTheTimingsThatTheyAreFittedTo) {
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(FALTUNG_COST_TIMINGS)) {
    const std::string stem = entry.path().stem();
    const Solver solver = solver_named("cuda." + stem.substr(stem.find('_') + 1));
    std::ifstream file(entry.path());
    double errors = 0;
    int count = 0;
    const std::vector<gpu::CostTiming> timings = gpu::read_cost_timings(file);
    for (std::size_t i = 0; i < timings.size(); i += kStep) {
      const auto& [problem, recipe, bandwidth, microseconds] = timings[i];
      SCOPED_TRACE(concat(problem, ": ", recipe));
      const gpu::Hardware hardware{.bandwidth = bandwidth};
      const std::vector<gpu::Program> programs =
          programs_of(solver, canonical(parse_problem(problem)), hardware, gpu::Recipe(recipe));
      const auto program = std::ranges::find(programs, recipe, &gpu::Program::options);
      ASSERT_NE(program, programs.end());
      EXPECT_TRUE(program->estimate);
      errors += std::abs(std::log(1e6 * program->cost / microseconds));
      ++count;
    }
    EXPECT_LT(std::expm1(errors / count), 0.2) << solver.name;
    ++files;
  }
  EXPECT_EQ(files, 14);
}

TEST(CostModels, CountPackingAndReducingWhereAProgramDoesBoth) {
  const auto cycles = [](double packed_bytes, double partial_bytes) {
    gpu::planar::Counts counts;
    counts.packed_bytes = packed_bytes;
    counts.partial_bytes = partial_bytes;
    return gpu::weight_launch_cycles(counts, gpu::planar::hopper_costs());
  };
  EXPECT_EQ(cycles(0, 0), 0);
  EXPECT_DOUBLE_EQ(cycles(1e6, 1e6), cycles(1e6, 0) + cycles(0, 1e6));
}

}  // namespace
}  // namespace faltung::testing
