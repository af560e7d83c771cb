// The backward pass without an activation: the kernels that take it whole, and the adapter.
#include "harness/backward.hpp"

#include <gtest/gtest.h>

#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "planner/offers/offers.hpp"
#include "problem/backward.hpp"

namespace faltung::testing {
namespace {

TEST(Backward, DepthwiseKernelsConformOnAGpu) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  for_each_index(device, kBackwardLayers.size(), [&](std::size_t i) {
    const Problem problem = parse_problem(kBackwardLayers.at(i));
    auto candidates = ranked(Planner().explain(problem, device, {.solvers = "cuda.depthwise_p*"}));
    std::erase_if(candidates,
                  [](const Candidate& each) { return !each.recipe.starts_with("cuda"); });
    candidates.resize(std::min<std::size_t>(candidates.size(), 2));
    EXPECT_GT(check_candidates(problem, device, candidates), 0) << to_string(problem);
  });
}

TEST(Backward, ACallTakesOneKernelOnAGpuIfThatWins) {
  if (const std::string why = unavailable(Device::cuda()); !why.empty()) GTEST_SKIP() << why;
  check_backward_call(Device::cuda());
}

TEST(Backward, TheAdapterNeedsNoActivation) {
  for (const char* results : {"dx=last dw=first db=first", "dx=first", "db=first",
                              "dx=first dw=first prologue=relu affine"}) {
    const Problem problem =
        parse_problem(std::string("backward f32 n=2 c=3 k=4 in=9 out=7 kernel=3 ") + results);
    auto candidates = ranked(Planner().explain(problem, Device::cpu(), {.vendor = false}));
    std::erase_if(candidates,
                  [](const Candidate& each) { return !each.recipe.starts_with("passes"); });
    EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 0) << results;
  }
}

TEST(Backward, OnlyPassesOfOneLayerMakeOne) {
  const auto join = [](const std::string& data, const std::string& weight) {
    const std::string layer = " f32 n=2 g=3 in=9 out=7 kernel=3 ";
    return backward_of(parse_problem("data" + layer + data),
                       parse_problem("weight" + layer + weight));
  };
  EXPECT_EQ(to_string(join("x=last", "bias=y").value_or(Problem())),
            to_string(parse_problem(
                "backward f32 n=2 g=3 in=9 out=7 kernel=3 dx=last dw=first db=first@4")));
  EXPECT_EQ(join("y=last", ""), std::nullopt);
  EXPECT_EQ(join("", "bias=x"), std::nullopt);
  EXPECT_EQ(join("accumulate", "accumulate"), std::nullopt);
}

}  // namespace
}  // namespace faltung::testing
