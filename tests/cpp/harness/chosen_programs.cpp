#include "harness/chosen_programs.hpp"

#include <gtest/gtest.h>

#include "backends/gpu/execute.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {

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
