// The candidates that only an exhaustive search is offered.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "backends/gpu/gpu.hpp"
#include "harness/conformance.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "planner/offers/offers.hpp"
#include "problem/shape.hpp"

namespace faltung::testing {
namespace {

/// Those of the long list that the short one lacks. It must lack none of the short one's.
template <class Item>
std::vector<Item> further(std::vector<Item> many, const std::vector<Item>& few,
                          std::string Item::* recipe) {
  std::set<std::string> recipes;
  for (const Item& item : many) EXPECT_TRUE(recipes.insert(item.*recipe).second) << item.*recipe;
  for (const Item& item : few) {
    EXPECT_EQ(std::erase_if(many, [&](const Item& each) { return each.*recipe == item.*recipe; }),
              1)
        << item.*recipe;
  }
  return many;
}

void check_further_candidates(const std::string& name, Device device) {
  SCOPED_TRACE(name);
  const std::vector solvers{solver_named(name)};
  const Policy exhaustive{.search = Search::exhaustive, .math = kAllowAll.math};
  std::mt19937_64 engine(setting("FALTUNG_TEST_SEED", 4));
  const int count = (samples() + 7) / 8;
  std::vector<std::pair<Problem, std::vector<Candidate>>> drawn;
  for (int draw = 0; draw < 2000 * count && std::ssize(drawn) < count; ++draw) {
    const Problem problem = random_problem(engine);
    const auto offered = [&](const Policy& policy, const std::string& wanted = "") {
      return ranked(gather_offers(solvers, problem, device, policy, {wanted}));
    };
    auto candidates = further(offered(exhaustive), offered(kAllowAll), &Candidate::recipe);
    if (candidates.empty()) continue;
    std::ranges::shuffle(candidates, engine);
    candidates.resize(std::min<std::size_t>(candidates.size(), 2));
    // A usual search follows a stored result of an exhaustive one.
    const std::string& recipe = candidates.front().recipe;
    EXPECT_EQ(
        std::ranges::count(offered(kAllowAll, options_of(recipe)), recipe, &Candidate::recipe), 1)
        << recipe << " on " << to_string(problem);
    drawn.emplace_back(problem, std::move(candidates));
  }
  EXPECT_EQ(std::ssize(drawn), count);
  for_each_index(device, drawn.size(), [&](std::size_t i) {
    EXPECT_GT(check_candidates(drawn[i].first, device, drawn[i].second), 0);
  });
}

TEST(ExhaustiveSearch, FurtherCandidatesConformOnTheCpu) {
  for (const char* name : {"cpu.gemm", "cpu.gemm_weight", "cpu.depthwise", "cpu.depthwise_weight"})
    check_further_candidates(name, Device::cpu());
}

/// A last vector that steps back must stay in its tile, so in place such channels are not cut.
TEST(ExhaustiveSearch, EveryTilingOfRaggedDepthwiseChannelsConforms) {
  const std::vector solvers{solver_named("cpu.depthwise"), solver_named("cpu.depthwise_weight")};
  for (const std::string pass : {"forward", "weight"}) {
    const Problem problem = canonical(
        parse_problem(pass + " f32 g=129 in=14x14 out=14x14 kernel=7 pad=3 x=last y=last bias=y"));
    const auto candidates =
        ranked(gather_offers(solvers, problem, Device::cpu(), {.search = Search::exhaustive}));
    EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 2);
    for (const Candidate& candidate : candidates) {
      const auto has = [&](const char* text) {
        return candidate.recipe.find(text) != std::string::npos;
      };
      if (has("direct") && has("tile=")) {
        EXPECT_TRUE(has("tile=1x129x")) << candidate.recipe;
      }
    }
  }
}

/// cuda.pointwise has so few that a usual search gets nearly all.
constexpr std::array kGpuSolversWithTiles{"cuda.depthwise_planes",
                                          "cuda.depthwise_pixels",
                                          "cuda.depthwise_bands",
                                          "cuda.gemm",
                                          "cuda.wgmma",
                                          "cuda.planar",
                                          "cuda.col2im",
                                          "cuda.thin",
                                          "cuda.grouped_planes",
                                          "cuda.grouped_pixels",
                                          "cuda.tiled"};

TEST(ExhaustiveSearch, FurtherCandidatesConformOnAGpu) {
  if (const std::string why = unavailable(Device::cuda()); !why.empty()) GTEST_SKIP() << why;
  for (const char* name : kGpuSolversWithTiles) check_further_candidates(name, Device::cuda());
}

TEST(ExhaustiveSearch, EachGpuSolverOffersMoreProgramsAndRebuildsThem) {
  const gpu::Hardware hardware{.capability = 90};
  std::map<std::string, std::size_t> most;
  for (const char* text : {
           "forward bf16 n=128 c=256 k=256 in=14x14 out=14x14 kernel=3 pad=1 x=last w=last y=last",
           "weight bf16 n=128 c=64 k=256 in=56x56 out=56x56 kernel=1",
           "data f32 n=16 k=64 in=8000 out=1599 kernel=10 stride=5",
           "forward f16 n=128 g=32 c=8 k=8 in=28x28 out=28x28 kernel=3 pad=1",
           "data f16 n=128 g=32 c=8 k=8 in=28x28 out=28x28 kernel=3 pad=1 x=last y=last",
           "data bf16 n=128 g=96 in=56x56 out=56x56 kernel=7 pad=3",
           "forward bf16 n=8 c=64 k=3 in=128x128 out=128x128 kernel=3 pad=1",
           "weight bf16 n=128 g=96 in=56x56 out=56x56 kernel=3 pad=1 x=last y=last",
       }) {
    const Problem problem = canonical(parse_problem(text));
    for (const char* name : kGpuSolversWithTiles) {
      SCOPED_TRACE(std::string(name) + " on " + text);
      const auto offered = [&](const gpu::Recipe& wanted) {
        return programs_of(solver_named(name), problem, hardware, wanted);
      };
      const auto programs = further(offered(gpu::Recipe("", /*is_exhaustive=*/true)),
                                    offered(gpu::Recipe()), &gpu::Program::options);
      most[name] = std::max(most[name], programs.size());
      for (const gpu::Program& program : programs) {
        const std::vector<gpu::Program> again = offered(gpu::Recipe(program.options));
        ASSERT_EQ(again.size(), 1) << program.options;
        EXPECT_EQ(again.front().launches.back().source, program.launches.back().source);
      }
    }
  }
  for (const char* name : kGpuSolversWithTiles) EXPECT_GE(most[name], 2) << name;
  EXPECT_GT(most["cuda.gemm"], 100);
}

}  // namespace
}  // namespace faltung::testing
