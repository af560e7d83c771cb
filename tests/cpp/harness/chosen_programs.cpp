#include "harness/chosen_programs.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "harness/conformance.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {

std::vector<gpu::Program> sample_programs(const std::string& solver, const Problem& problem,
                                          const gpu::Hardware& hardware, std::size_t count) {
  std::vector<gpu::Program> programs =
      programs_of(solver_named(solver), problem, hardware, gpu::Recipe("", true));
  if (programs.empty()) return programs;
  std::shuffle(programs.begin() + 1, programs.end(), std::mt19937(setting("FALTUNG_TEST_SEED", 1)));
  programs.resize(std::min(programs.size(), count));
  return programs;
}

std::string chosen_sources(const Problem& problem, ProgramChoice* choose,
                           const gpu::Hardware& hardware) {
  const std::vector<gpu::Program> programs = choose(problem);
  EXPECT_FALSE(programs.empty()) << to_string(problem);
  std::string text;
  for (const gpu::Program& program : programs) {
    for (const gpu::Launch& launch : program.launches) {
      EXPECT_LE(launch.shared_bytes, hardware.shared_bytes);
      text += launch.source.text;
    }
  }
  return text;
}

void check_chosen_programs(const std::vector<Problem>& problems, ProgramChoice* choose, int least,
                           int most) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  gpu::Gpu& gpu = gpu::Gpu::at(device);
  const int capability = gpu.hardware().capability;
  if (capability < least || capability > most) GTEST_SKIP() << "it is not for sm_" << capability;
  for_each_index(device, problems.size(), [&](std::size_t i) {
    std::vector<Candidate> candidates;
    for (const gpu::Program& program : choose(problems[i])) {
      candidates.push_back({.recipe = program.options, .traits = {.tf32 = program.tf32}});
      candidates.back().build = [&gpu, program] { return gpu::executable(gpu, program); };
    }
    EXPECT_EQ(check_candidates(problems[i], device, candidates), candidates.size());
  });
}

}  // namespace faltung::testing
