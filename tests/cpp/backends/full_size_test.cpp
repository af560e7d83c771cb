// Tilings depend on a problem's size, and the conformance test has only small ones. Here every own
// candidate for layers of real size is compared with a sample of the reference's results.
#include <gtest/gtest.h>

#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "planner/offers/offers.hpp"
#include "planner/verify/reference_check.hpp"
#include "problem/accuracy.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

constexpr double kReferenceMultiplyAdds = 2e7;

std::vector<Problem> layers(std::string_view dtype, int batch) {
  std::vector<Problem> problems;
  for (const char* layer :
       {"c=64 k=64 in=56x56 out=56x56 kernel=3 pad=1",
        "c=256 k=512 in=14x14 out=7x7 kernel=3 stride=2 pad=1",
        "c=256 k=64 in=56x56 out=56x56 kernel=1",
        "c=3 k=64 in=224x224 out=112x112 kernel=7 stride=2 pad=3",
        "g=32 c=8 k=8 in=28x28 out=28x28 kernel=3 pad=1",
        "g=96 in=112x112 out=56x56 kernel=3 stride=2 pad=1",
        "g=128 in=28x28 out=28x28 kernel=13 pad=6", "g=512 in=2000 out=2000 kernel=4 pad=3",
        "g=54 in=8x28x28 out=8x28x28 kernel=3 pad=1"}) {
    for (const char* pass : {"forward ", "data ", "weight "}) {
      for (const char* layout : {"", " x=last w=last y=last"}) {
        problems.push_back(
            canonical(parse_problem(concat(pass, dtype, " n=", batch, ' ', layer, layout))));
      }
    }
  }
  return problems;
}

void check_own_candidates(const std::vector<Problem>& problems, Device device) {
  std::vector<Solver> solvers = default_solvers();
  std::erase_if(solvers, [](const Solver& solver) {
    return solver.kind != Solver::Kind::own || solver.name.ends_with(".reference") ||
           solver.name.ends_with(".direct");
  });
  for_each_index(device, problems.size(), [&](std::size_t i) {
    const Problem& problem = problems[i];
    const ReferenceCheck answer(problem, device, {}, kReferenceMultiplyAdds);
    const auto candidates = ranked(gather_offers(solvers, problem, device, kAllowAll));
    EXPECT_FALSE(candidates.empty()) << to_string(problem);
    for (const Candidate& candidate : candidates) {
      const Plan plan(problem, device, candidate, candidate.build().value());
      EXPECT_LE(answer.error_of(plan), error_bound(problem.dtype, candidate.traits))
          << candidate.recipe << " on " << to_string(problem);
    }
  });
}

TEST(FullSize, EveryCandidateIsRightOnTheCpu) {
  check_own_candidates(layers("f32", 2), Device::cpu());
}

TEST(FullSize, EveryCandidateIsRightOnAGpu) {
  if (const std::string why = unavailable(Device::cuda()); !why.empty()) GTEST_SKIP() << why;
  check_own_candidates(layers("f16", 64), Device::cuda());
}

}  // namespace
}  // namespace faltung::testing
