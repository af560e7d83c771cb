// Vendors' kernels lose accuracy on long sums, and get those only in pieces.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backends/cpu/reference.hpp"
#include "harness/conformance.hpp"
#include "planner/offers/offers.hpp"
#include "problem/accuracy.hpp"

namespace faltung::testing {
namespace {

int64_t terms_of(const std::string& text) { return most_terms(canonical(parse_problem(text))); }

TEST(LongSums, AreCountedForEachPass) {
  const std::string layer = " f32 n=5 g=2 c=3 k=7 in=9x11 out=4x5 kernel=3 stride=2";
  EXPECT_EQ(terms_of("forward" + layer), 3 * 3 * 3);
  EXPECT_EQ(terms_of("data" + layer), 7 * 2 * 2);
  EXPECT_EQ(terms_of("weight" + layer), 5 * 4 * 5);
}

/// What the planner may choose from, if the only kernel is a vendor's that takes anything.
std::vector<Explanation> offers_for(const Problem& problem) {
  const auto offer = [](const Request& request) {
    EXPECT_LE(most_terms(request.problem), most_terms_for_vendors(request.problem.dtype));
    return cpu::offer_reference(request);
  };
  std::vector<Solver> solvers = default_solvers();
  solvers.insert(solvers.begin(), {.name = "chain", .kind = Solver::Kind::vendor, .offer = offer});
  return Planner(solvers).explain(problem, Device::cpu(), {.solvers = "chain"});
}

TEST(LongSums, AVendorIsGivenThemUpToItsLimit) {
  const Problem longest = parse_problem("weight f32 n=2 in=65536 out=65536 kernel=1");
  EXPECT_EQ(ranked(offers_for(longest)).at(0).recipe, "chain");
  const Problem longer = parse_problem("forward f32 c=131073 in=1 out=1 kernel=1");
  EXPECT_THAT(offers_for(longer).front().offer.refusal, ::testing::HasSubstr("over 131072"));
}

TEST(LongSums, AWeightPassReachesAVendorInPieces) {
  for (const char* text : {"weight f32 n=7 k=2 in=200x200 out=200x200 kernel=2 pad=1 bias=y",
                           "weight f32 n=2 in=5x52000 out=5x52000 kernel=3x1 pad=1x0 accumulate",
                           "weight f16 in=524291 out=524290 kernel=2"}) {
    const Problem problem = canonical(parse_problem(text));
    const std::vector<Candidate> candidates = ranked(offers_for(problem));
    ASSERT_FALSE(candidates.empty()) << text;
    EXPECT_THAT(candidates.front().recipe, ::testing::StartsWith("split(")) << text;
    EXPECT_EQ(check_candidates(problem, Device::cpu(), std::span(candidates).first(1)), 1);
  }
}

}  // namespace
}  // namespace faltung::testing
