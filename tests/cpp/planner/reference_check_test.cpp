// Holding plans against the reference, as the command line and unproven devices do.
#include "planner/verify/reference_check.hpp"

#include <gtest/gtest.h>

#include "backends/cpu/reference.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

/// The reference, after which one element of what it wrote is changed.
Plan spoiled(const Problem& problem, int64_t element, double change) {
  const auto run = [=](const Operands& operands, std::byte*, const Context&) {
    cpu::reference(problem, operands);
    if (change != 0) static_cast<double*>(member(operands, written(problem)))[element] += change;
  };
  return {problem, Device::cpu(), {}, {run}};
}

TEST(ReferenceCheck, ASampleIsAsExactAsTheWhole) {
  std::mt19937_64 engine(3);
  for (int checked = 0; checked < 100;) {
    const Problem problem = random_problem(engine);
    if (problem.dtype != DType::f64) continue;
    const ReferenceCheck answer(problem, Device::cpu(), {}, checked++ % 2 == 0 ? 1e9 : 0);
    EXPECT_LE(answer.error_of(spoiled(problem, 0, 0)), 1e-14) << to_string(problem);
  }
}

TEST(ReferenceCheck, KeepsTheFirstAndLastResultsOfALargeProblem) {
  for (const std::string pass : {"forward", "data", "weight"}) {
    const Problem problem = parse_problem(pass + " f64 n=5 g=2 c=2 k=3 in=6 out=4 kernel=3");
    const int64_t last = view(problem, written(problem)).elements() - 1;
    const ReferenceCheck all(problem, Device::cpu(), {});
    const ReferenceCheck ends(problem, Device::cpu(), {}, /*multiply_adds=*/1);
    EXPECT_GT(ends.error_of(spoiled(problem, 0, 1)), 0.01);
    EXPECT_GT(ends.error_of(spoiled(problem, last, 1)), 0.01);
    EXPECT_LE(ends.error_of(spoiled(problem, last / 2, 1)), 1e-14);
    EXPECT_GT(all.error_of(spoiled(problem, last / 2, 1)), 0.01);
  }
}

TEST(ReferenceCheck, FindsAWrongMeanOrVariance) {
  const Problem problem =
      parse_problem("forward f64 n=5 c=2 k=3 in=600 out=598 kernel=3 y=last moments");
  const auto error_with = [&](int moment, double change) {
    const auto run = [=](const Operands& operands, std::byte*, const Context&) {
      cpu::reference(problem, operands);
      static_cast<double*>(operands.moments)[moment] += change;
    };
    return ReferenceCheck(problem, Device::cpu(), {}, 1)
        .error_of({problem, Device::cpu(), {}, {run}});
  };
  EXPECT_LE(error_with(0, 0), 1e-14);
  EXPECT_GT(error_with(2, 0.1), 0.01);
  EXPECT_GT(error_with(5, 0.1), 0.01);
}

TEST(ReferenceCheck, FindsAWrongGradientOfAnAffine) {
  const Problem problem = parse_problem(
      "data f64 n=5 c=2 k=3 in=60 out=58 kernel=3 prologue=relu affine=sample primal=last");
  const auto error_with = [&](int index, double change) {
    const auto run = [=](const Operands& operands, std::byte*, const Context&) {
      cpu::reference(problem, operands);
      static_cast<double*>(operands.daffine)[index] += change;
    };
    return ReferenceCheck(problem, Device::cpu(), {}, 1)
        .error_of({problem, Device::cpu(), {}, {run}});
  };
  EXPECT_LE(error_with(0, 0), 1e-14);
  EXPECT_GT(error_with(9, 1), 0.01);
  EXPECT_GT(error_with(19, 1), 0.01);
}

}  // namespace
}  // namespace faltung::testing
