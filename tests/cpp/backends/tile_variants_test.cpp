// The other tilings that a usual search on the CPU times for its leader.
#include <gtest/gtest.h>

#include "backends/cpu/cpu.hpp"
#include "harness/conformance.hpp"
#include "planner/offers/offers.hpp"
#include "planner/store/recall.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

class TileVariants : public ::testing::TestWithParam<const char*> {
 protected:
  static PlanKey key_at(int side) {
    const std::string text = concat(GetParam(), " n=2 in=", side, 'x', side, " out=", side, 'x',
                                    side, " kernel=3 pad=1 x=last y=last");
    return {.problem = canonical(parse_problem(text)), .device = Device::cpu()};
  }

  /// The candidate of a tiled solver that the estimates like least, so that no fallback finds it.
  [[nodiscard]] Candidate underdog() const {
    auto candidates = ranked(gather_offers(solvers_, key_.problem, key_.device, key_.policy));
    const double least = candidates.front().cost;
    std::erase_if(candidates,
                  [&](const Candidate& each) { return !each.variants || each.cost > 1.3 * least; });
    return candidates.at(candidates.size() - 1);
  }

  const std::vector<Solver> solvers_ = cpu::solvers();
  const PlanKey key_ = key_at(28);
};

TEST_P(TileVariants, AreAFewTilingsOfTheSameSchemeThatConform) {
  const Candidate candidate = underdog();
  const std::vector<Candidate> variants = candidate.variants();
  EXPECT_LE(variants.size(), 8);
  for (const Candidate& variant : variants) {
    EXPECT_TRUE(options_of(variant.recipe).starts_with(options_of(candidate.recipe) + ",tile="))
        << variant.recipe;
  }
  EXPECT_GT(check_candidates(key_.problem, key_.device, variants), 1);
}

TEST_P(TileVariants, AreRebuiltFromTheirRecipes) {
  for (const Candidate& variant : underdog().variants()) {
    const PlanPointer plan = rebuild(variant.recipe, solvers_, key_);
    ASSERT_TRUE(plan) << variant.recipe;
    EXPECT_EQ(plan->recipe(), variant.recipe);
  }
}

TEST_P(TileVariants, LendTheirSchemeToAnotherSize) {
  const Candidate candidate = underdog();
  const auto borrowed = candidates_like(candidate.variants().at(0).recipe, solvers_, key_at(30));
  EXPECT_EQ(borrowed.at(0).recipe, candidate.recipe);
}

INSTANTIATE_TEST_SUITE_P(Cpu, TileVariants,
                         ::testing::Values("forward f32 c=48 k=48", "weight f32 c=48 k=48",
                                           "data f32 g=96", "weight f32 g=96"));

}  // namespace
}  // namespace faltung::testing
