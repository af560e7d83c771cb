// A table of costs holds only for the counts that it was fitted with. These tests compare each
// model with its stored timings, and so fail if a change needs a new fit.
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

/// Rebuilding a program takes a while, so it reads only one line in so many.
constexpr int kStep = 5;

TEST(CostModels, ExplainTheTimingsThatTheyAreFittedTo) {
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(FALTUNG_COST_TIMINGS)) {
    const std::string stem = entry.path().stem();
    const Solver solver = solver_named("cuda." + stem.substr(stem.find('_') + 1));
    std::ifstream file(entry.path());
    double errors = 0;
    int count = 0;
    int index = 0;
    for (std::string line; std::getline(file, line); ++index) {
      if (index % kStep != 1) continue;
      std::string problem;
      std::string recipe;
      char comma = 0;
      gpu::Hardware hardware;
      double microseconds = 0;
      std::istringstream(line) >> std::quoted(problem) >> comma >> std::quoted(recipe) >> comma >>
          hardware.bandwidth >> comma >> microseconds;
      const std::vector<gpu::Program> programs =
          programs_of(solver, canonical(parse_problem(problem)), hardware, gpu::Recipe(recipe));
      const auto program = std::ranges::find(programs, recipe, &gpu::Program::options);
      ASSERT_NE(program, programs.end()) << line;
      EXPECT_TRUE(program->estimate) << line;
      errors += std::abs(std::log(1e6 * program->cost / microseconds));
      ++count;
    }
    EXPECT_LT(std::expm1(errors / count), 0.2) << solver.name;
    ++files;
  }
  EXPECT_EQ(files, 13);
}

}  // namespace
}  // namespace faltung::testing
