// Every candidate of every solver against the fp64 reference. The solver list drives it all.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>

#include "backends/cpu/reference.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

constexpr std::array kDevices{Device::cpu(), Device::cuda()};

std::string identifier(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return std::isalnum(c) == 0; }, '_');
  return text;
}

class EdgeCases : public ::testing::TestWithParam<Device> {};

TEST_P(EdgeCases, EveryKernelConforms) {
  const Device device = GetParam();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  std::vector<Solver> solvers = default_solvers();
  // Here the reference would only be compared with itself, and take most of the time.
  std::erase_if(solvers, [](const Solver& solver) {
    return solver.kind == Solver::Kind::adapter || solver.name == "cpu.reference";
  });
  const Planner planner(solvers);

  const std::vector<Problem> problems = edge_cases();
  ASSERT_FALSE(problems.empty());
  for_each_index(device, problems.size(), [&](std::size_t i) {
    std::vector<Candidate> candidates;
    for (const Explanation& answer : planner.explain(problems[i], device, kAllowAll)) {
      const std::vector<Candidate>& offered = answer.offer.candidates;
      candidates.insert(candidates.end(), offered.begin(), offered.end());
      EXPECT_TRUE(!offered.empty() || !answer.offer.refusal.empty())
          << answer.solver << " declined without a reason";
    }
    EXPECT_TRUE(std::any_of(candidates.begin(), candidates.end(),
                            [](const Candidate& candidate) { return !candidate.traits.vendor; }))
        << "no own kernel takes " << to_string(problems[i]);
    const auto own = std::ranges::count(
        candidates, false, [](const Candidate& candidate) { return candidate.traits.vendor; });
    EXPECT_GE(check_candidates(problems[i], device, candidates), own) << to_string(problems[i]);
  });
}

INSTANTIATE_TEST_SUITE_P(Conformance, EdgeCases, ::testing::ValuesIn(kDevices),
                         [](const auto& test) { return identifier(to_string(test.param)); });

TEST(Conformance, AVendorThatCannotAccumulateGetsItsBiasAfterwards) {
  std::vector<Solver> solvers = default_solvers();
  solvers.push_back({.name = "plain", .kind = Solver::Kind::vendor, .offer = cpu::offer_reference});
  for (const char* text : {"forward f16 n=2 c=3 k=4 in=9 out=7 kernel=3 bias=y",
                           "data f32 n=2 c=3 k=4 in=9 out=7 kernel=3 bias=x"}) {
    const Problem problem = parse_problem(text);
    const auto offers = Planner(solvers).explain(problem, Device::cpu(), {.solvers = "plain"});
    const std::vector<Candidate> candidates = ranked(offers);
    ASSERT_GT(check_candidates(problem, Device::cpu(), candidates), 0);
    EXPECT_EQ(candidates.front().recipe, "bias(plain)");
  }
}

/// Most of their windows lie in padding, or their filters or strides pass what one stencil holds.
TEST(Conformance, CpuKernelsOnLongFilters) {
  const Planner planner;
  for (const char* layer : {"f32 n=2 c=2 k=3 in=1039 out=40 kernel=1000",
                            "bf16 g=2 in=45 out=1044 kernel=1000 pad=999 accumulate",
                            "f64 n=2 c=3 k=2 in=21x50 out=2x3 kernel=20x15 stride=1x4 dilation=1x3",
                            "f32 in=70005 out=6 kernel=70000 accumulate",
                            "f16 k=2 in=5 out=4 kernel=70000 stride=20000 pad=69999",
                            "bf16 in=301x261 out=2x2 kernel=300x260",
                            "f32 in=310x520 out=2x2 kernel=2 stride=300x260 dilation=2 pad=1"}) {
    for (const char* pass : {"forward bias=y", "data bias=x", "weight bias=y"}) {
      const auto words = split(pass, ' ');
      const Problem problem = parse_problem(concat(words[0], ' ', layer, ' ', words[1]));
      std::vector<Candidate> candidates =
          ranked(planner.explain(problem, Device::cpu(), {.vendor = false}));
      std::erase_if(candidates,
                    [](const Candidate& each) { return !each.recipe.starts_with("cpu.gemm"); });
      EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 0) << to_string(problem);
    }
  }
}

struct Subject {
  Solver solver;
  Device device;
};

void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.solver.name; }

std::vector<Subject> subjects() {
  std::vector<Subject> all;
  for (const Solver& solver : default_solvers()) {
    for (const Device device : kDevices) {
      if (solver.device.value_or(device.kind) == device.kind) all.push_back({solver, device});
    }
  }
  return all;
}

class RandomProblems : public ::testing::TestWithParam<Subject> {};

TEST_P(RandomProblems, EveryCandidateConforms) {
  const auto& [solver, device] = GetParam();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  // An adapter multiplies the candidates of all the solvers behind it.
  const int count = solver.kind == Solver::Kind::adapter ? (samples() + 3) / 4 : samples();
  const bool wraps_many = solver.kind == Solver::Kind::adapter &&
                          (is_for_sequences(solver) || solver.name == "patches");
  const int ran = check_solver(solver, device, count, setting("FALTUNG_TEST_SEED", 2),
                               wraps_many ? kSmallSize : HUGE_VAL);
  if (ran == 0 && solver.kind == Solver::Kind::vendor) {
    const Problem plain = parse_problem("forward f32 c=8 k=8 in=8x8 out=6x6 kernel=3");
    const std::string why = Planner({solver}).explain(plain, device).front().offer.refusal;
    if (why.find("cannot load") != std::string::npos) GTEST_SKIP() << why;
  }
  EXPECT_GT(ran, 0) << "it took none of the random problems";
}

INSTANTIATE_TEST_SUITE_P(Conformance, RandomProblems, ::testing::ValuesIn(subjects()),
                         [](const auto& test) {
                           const Subject& subject = test.param;
                           const std::string device = to_string(subject.device) + '_';
                           return identifier((subject.solver.device ? "" : device) +
                                             subject.solver.name);
                         });

}  // namespace
}  // namespace faltung::testing
