// hipRTC compiles every portable kernel, in every dtype and pass, for waves of 64 and of 32.
#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "backends/gpu/copy.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/environment.hpp"
#include "support/problems.hpp"

namespace faltung::testing {
namespace {

constexpr gpu::Hardware kAmd{.capability = 0, .multiprocessors = 104, .shared_bytes = 64 << 10};
constexpr std::array kArchitectures{"gfx90a", "gfx942", "gfx1100"};

/// The first source that seeded problems give for each kernel, pass and dtype.
std::vector<gpu::KernelSource> covering_list() {
  std::map<std::tuple<std::string, Pass, DType>, gpu::KernelSource> sources;
  std::mt19937_64 engine(1);
  for (int draw = 0; draw < 1000; ++draw) {
    const Problem problem = random_problem(engine);
    const auto add = [&](const gpu::Program& program, Pass pass) {
      for (const gpu::Launch& launch : program.launches) {
        EXPECT_LE(launch.shared_bytes, kAmd.shared_bytes) << to_string(problem);
        sources.try_emplace({launch.source.name, pass, problem.dtype}, launch.source);
      }
    };
    for (const gpu::OwnSolver& solver : gpu::kOwnSolvers) {
      if (!solver.portable || is_empty(problem) != (solver.kind == Solver::Kind::empty)) continue;
      for (const auto& each : solver.propose(problem, kAmd).programs) add(each, problem.pass);
    }
    if (is_empty(problem)) continue;
    add(gpu::copy_program({problem.dtype, view(problem, Operand::x).sizes, problem.x,
                           dense_layout(problem, Operand::x, Channels::last)}),
        Pass::forward);
  }
  std::vector<gpu::KernelSource> list;
  list.reserve(sources.size());
  for (const auto& [key, source] : sources) list.push_back(source);
  return list;
}

class Hiprtc : public ::testing::TestWithParam<const char*> {};

TEST_P(Hiprtc, CompilesEveryPortableKernel) {
  const std::vector<gpu::KernelSource> sources = covering_list();
  ASSERT_FALSE(sources.empty());
  for (const gpu::KernelSource& source : sources) {
    EXPECT_NE(gpu::compile(source, GetParam()).find(source.name + ".kd"), std::string::npos);
  }
}

INSTANTIATE_TEST_SUITE_P(Amd, Hiprtc, ::testing::ValuesIn(kArchitectures),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace faltung::testing
