// A solver gets only the features that its row names, and adapters supply the rest.
#include "problem/features.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backends/cpu/reference.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

/// In the order of kFeatures, each with that feature, and with no other that it can do without.
constexpr std::array kProblems{
    "forward f32 n=2 c=3 k=4 in=9 out=7 kernel=3 bias=y",
    "weight f32 n=2 c=3 k=4 in=9 out=7 kernel=3 bias=y",
    "data f32 n=2 c=3 k=4 in=9 out=7 kernel=3 accumulate",
    "data f32 n=2 c=3 k=4 in=9 out=9 kernel=3 pad=1 padding_mode=reflect",
    "data f32 n=2 c=3 k=4 in=9 out=7 kernel=3 residual=last",
    "forward f32 n=2 c=3 k=4 in=9 out=7 kernel=3 activation=leaky_relu slope=0.5",
    "weight f32 c=3 k=4 in=9 out=9 kernel=3 pad=2 segments=3",
    "data f32 n=2 c=3 k=4 in=9 out=9 kernel=3 pad=2 history=first",
    "forward f32 n=2 c=3 k=4 in=9 out=9 kernel=3 pad=2 next_history=last",
    "backward f32 n=2 c=3 k=4 in=9 out=7 kernel=3 activation=silu dx=first dw=first",
    "forward bf16 n=2 c=3 k=4 in=9 out=7 kernel=3 moments",
    "data f32 n=2 c=3 k=4 in=9 out=7 kernel=3 prologue=silu affine=sample primal=last",
};
static_assert(kProblems.size() == kFeatures.size());

/// Each feature in turn is the trial: as on the day that it is added, no row names it.
TEST(Features, EverySolverDeclinesATrialFeatureWithoutBeingAsked) {
  for (std::size_t i = 0; i < kFeatures.size(); ++i) {
    std::vector<Solver> solvers = default_solvers();
    for (Solver& solver : solvers) {
      if (kFeatures.at(i).feature == Feature::backward)
        solver.supports.push_back(Feature::activation);
      std::erase(solver.supports, kFeatures.at(i).feature);
      solver.device.reset();
      if (solver.kind == Solver::Kind::empty) solver.kind = Solver::Kind::own;
      solver.offer = [](const Request&) { return Offer{{Candidate{}}}; };
    }
    const auto answers = Planner(solvers).explain(parse_problem(kProblems.at(i)), Device::cpu());
    ASSERT_EQ(answers.size(), solvers.size());
    for (const auto& [solver, offer] : answers) {
      EXPECT_EQ(offer.refusal, concat("it does not support ", kFeatures.at(i).name)) << solver;
    }
  }
}

TEST(Features, AdaptersSupplyEachAroundASolverThatNamesNone) {
  std::vector<Solver> solvers = default_solvers();
  const auto offer = [](const Request& request) {
    for (const FeatureRow& row : kFeatures) EXPECT_FALSE(row.is_in(request.problem)) << row.name;
    return cpu::offer_reference(request);
  };
  solvers.push_back({.name = "plain", .offer = offer});
  const Planner planner(solvers);
  std::vector<std::string> texts(kProblems.begin(), kProblems.end());
  for (const char* pass : {"forward", "weight"}) {
    texts.push_back(concat(pass, " f32 c=3 k=4 in=4x5 out=4x5 kernel=3 pad=1 bias=y accumulate ",
                           "padding_mode=circular,zeros"));
  }
  for (const std::string& text : texts) {
    const Problem problem = parse_problem(text);
    const auto candidates = ranked(planner.explain(problem, Device::cpu(), {.solvers = "plain"}));
    EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 0) << text;
  }
}

class PaddingModes : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (const std::string why = unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }

  static void check(const std::string& text, const Policy& policy, std::string_view chain) {
    const Problem problem = parse_problem(text);
    std::vector<Candidate> candidates = ranked(Planner().explain(problem, GetParam(), policy));
    std::erase_if(candidates,
                  [&](const Candidate& each) { return !each.recipe.starts_with(chain); });
    candidates.resize(std::min<std::size_t>(candidates.size(), 1));
    EXPECT_EQ(check_candidates(problem, GetParam(), candidates), 1) << text;
  }
};

TEST_P(PaddingModes, MayBeManyTimesAsWideAsTheInput) {
  for (const char* mode : {"reflect", "replicate", "circular"}) {
    for (const char* pass : {"forward", "data", "weight"}) {
      check(concat(pass,
                   " f32 n=2 c=2 k=2 in=1x2x5 out=6x19x44 kernel=2 pad=3x9x23 padding_mode=", mode),
            {.vendor = false}, "pad(");
    }
  }
}

TEST_P(PaddingModes, NeedNoWorkspace) {
  for (const char* mode : {"reflect,circular", "replicate,reflect"}) {
    for (const char* pass : {"forward bias=y", "data accumulate", "weight bias=y"}) {
      const auto words = split(pass, ' ');
      const Problem problem = parse_problem(concat(
          words[0], " f32 n=2 c=4 k=4 in=9x3 out=5x11 kernel=5x2 stride=2x1 pad=2x5 padding_mode=",
          mode, ' ', words[1]));
      const Policy policy{.search = Search::estimate, .max_workspace = 0};
      EXPECT_EQ(Planner().plan(problem, GetParam(), policy)->workspace_size(), 0);
      check(to_string(problem), policy, "pad(in_place, ");
    }
  }
}

TEST(PaddingModesInPlace, AreFoundAgainInTheStore) {
  const ScratchFolder folder;
  const Problem problem =
      parse_problem("data f32 g=4 in=9x9 out=9x9 kernel=3 pad=1 padding_mode=reflect");
  const Policy policy{.max_workspace = 0};
  Planner planner(default_solvers(), Planner::kDefaultCapacity, folder.path());
  planner.plan(problem, Device::cpu(), policy);
  EXPECT_TRUE(planner.has_stored(problem, Device::cpu(), policy));
}

INSTANTIATE_TEST_SUITE_P(Features, PaddingModes, ::testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; });

}  // namespace
}  // namespace faltung::testing
