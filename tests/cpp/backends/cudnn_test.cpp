// cuDNN's recipes, read back and run without its heuristics, and what it must not be given.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "backends/gpu/vendors/cudnn/faults.hpp"
#include "backends/gpu/vendors/cudnn/options.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/guarded.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using gpu::cudnn::Options;

TEST(Cudnn, OptionsAreReadOnlyAsTheyAreWritten) {
  const Options options = Options::parse("engine=62,k2=0,k13=-1").value_or(Options{});
  EXPECT_EQ(options.engine, 62);
  EXPECT_EQ(options.knobs, (std::map<int, int64_t>{{2, 0}, {13, -1}}));
  for (const char* text : {"", "engine=", "tile=4", "engine=1,", "engine=1,k2", "engine=1,k2=x",
                           "engine=1,k2=1,k2=1", "engine=99999999999999999999"}) {
    EXPECT_FALSE(Options::parse(text)) << text;
  }
}

TEST(Cudnn, AWantedRecipeIsOfferedAloneAtAnotherSizeAndABadOneIsIgnored) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  std::vector<Solver> solvers = default_solvers();
  std::erase_if(solvers, [](const Solver& solver) { return solver.name != "cuda.cudnn"; });
  const auto ask = [&](const Problem& problem, const std::string& wanted_recipe) {
    return gather_offers(solvers, problem, device, kAllowAll, {wanted_recipe}).front().offer;
  };

  for (const std::string pass : {"forward", "data", "weight"}) {
    const std::string layer = pass + " bf16 c=32 k=64 kernel=3 pad=1 x=last w=last y=last ";
    const Problem tuned = canonical(parse_problem(layer + "n=2 in=12x12 out=12x12"));
    const Problem other = canonical(parse_problem(layer + "n=3 in=11x14 out=11x14"));
    const Offer all = ask(tuned, "");
    if (all.refusal.find("cannot load") != std::string::npos) GTEST_SKIP() << all.refusal;
    if (!gpu::cudnn::is_checked(
            {gpu::cudnn::version_number(), gpu::Gpu::at(device).hardware().capability})) {
      GTEST_SKIP() << "here the heuristics always choose";
    }
    const auto ready = std::ranges::find_if(
        all.candidates, [](const Candidate& each) { return each.build().has_value(); });
    ASSERT_NE(ready, all.candidates.end());

    const Offer alone = ask(other, options_of(ready->recipe));
    ASSERT_EQ(alone.candidates.size(), 1) << ready->recipe;
    EXPECT_EQ(alone.candidates.front().recipe, ready->recipe);
    EXPECT_EQ(check_candidates(other, device, alone.candidates), 1);
    for (const std::string& bad : {std::string("engine=9999"), std::string("engine=-1"),
                                   options_of(ready->recipe) + ",k99=7"}) {
      EXPECT_EQ(ask(tuned, bad).candidates.size(), all.candidates.size()) << bad;
    }
  }
}

Problem weight_pass(const std::string& layer) {
  return canonical(parse_problem("weight " + layer));
}

TEST(Cudnn, ProblemsThatSomeEnginesGetWrongComeOutRight) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  const std::array layers{
      "f32 g=2 c=5 k=1 in=2x5 out=1x4 kernel=2 stride=1x2",
      "f32 c=2 k=40 in=8x10 out=7x12 kernel=2 pad=0x2 x=last w=last y=last accumulate",
      "f32 n=3 g=9 c=4 k=4 in=66 out=66 kernel=5 pad=2 x=last w=last y=last",
      "f32 n=3 c=15 k=3 in=36x6 out=36x6 kernel=5 pad=2",
      "bf16 n=4 g=3 c=4 k=4 in=16x24 out=16x24 kernel=3 pad=1 x=last w=last y=last",
      "f32 n=64 c=2 k=2 in=128x128 out=128x128 kernel=3 pad=1",
      "bf16 n=64 c=3 k=41 in=14x16 out=15x16 kernel=3 pad=1 x=last w=last y=last",
      "bf16 n=96 c=16 k=29 in=63x21 out=63x21 kernel=1 x=last w=last y=last",
      "bf16 n=7 g=2 c=1 k=5 in=32x22 out=34x22 kernel=3 pad=2x1 accumulate",
      "f16 n=3 g=16 c=1 k=1 in=60x35 out=60x33 kernel=3 pad=1x0"};
  for_each_index(device, layers.size(), [&](std::size_t i) {
    const Problem problem = weight_pass(layers[i]);
    const auto offers = gather_offers(default_solvers(), problem, device, kAllowAll);
    EXPECT_GT(check_candidates(problem, device, ranked(offers)), 0) << layers[i];
  });
}

/// How many results are not zero, if the source is all zeros but for one huge element.
int64_t results_that_one_element_reaches(const Problem& problem, const Executable& executable) {
  const Operand source = problem.pass == Pass::data ? Operand::y : Operand::x;
  std::deque<Guarded> tensors;
  Operands operands;
  for (const Operand operand : kFactors) {
    const View shape = view(problem, operand);
    std::vector<double> values(shape.elements());
    for (std::size_t i = 0; i < values.size(); ++i) {
      // In the weight pass most of y is zero too, so that most taps meet only zeros.
      const bool silent = operand == source || (problem.pass == Pass::weight && i % 5 != 0);
      values[i] = silent ? 0 : 1.0 + static_cast<double>(i % 7) / 8;
    }
    if (operand == source) values[values.size() / 2 + 5 * shape.sizes[4] + 5] = 1e9;
    tensors.emplace_back(shape, problem.dtype, Layout::kFullAlignment, Device::cuda())
        .write(values);
    member(operands, operand) = tensors.back().data();
  }
  const Buffer workspace(executable.workspace_size, Device::cuda(), {});
  executable.run(operands, workspace.bytes().data(), {});
  const std::vector<double> results = tensors[static_cast<std::size_t>(written(problem))].read();
  return std::ranges::count_if(results, [](double value) { return value != 0; });
}

/// cuDNN's notes have missed a transform before. One mixes neighbouring windows, and so shows in
/// the results that a huge element of the source does not reach.
TEST(Cudnn, AnEngineThatIsNoTransformKeepsAHugeValueInItsWindows) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  std::vector<Solver> solvers = default_solvers();
  std::erase_if(solvers, [](const Solver& solver) { return solver.name != "cuda.cudnn"; });
  const auto direct = [&](const Problem& problem) {
    return ranked(gather_offers(default_solvers(), problem, device, {.solvers = "cuda.direct"}))
        .at(0);
  };
  int ran = 0;
  for (const char* pass : {"forward f32 ", "data f32 ", "weight f32 "}) {
    for (const char* layer :
         {"n=8 c=64 k=64 in=28x28 out=28x28 kernel=3 pad=1",
          "n=8 c=64 k=64 in=28x28 out=28x28 kernel=3 pad=1 x=last w=last y=last",
          "n=32 c=256 k=256 in=14x14 out=14x14 kernel=3 pad=1",
          "n=16 c=32 k=32 in=28x28 out=28x28 kernel=5 pad=2",
          "n=16 c=32 k=32 in=32x32 out=22x22 kernel=11",
          "n=4 c=16 k=16 in=12x12x12 out=8x8x8 kernel=5"}) {
      const Problem problem = parse_problem(concat(pass, layer));
      const int64_t expected = results_that_one_element_reaches(problem, *direct(problem).build());
      const auto offers = gather_offers(solvers, problem, device, {.math = {.tf32 = true}});
      for (const Candidate& candidate : ranked(offers)) {
        const std::optional<Executable> executable = candidate.build();
        if (!executable) continue;
        EXPECT_EQ(results_that_one_element_reaches(problem, *executable), expected)
            << candidate.recipe << " on " << pass << layer;
        ++ran;
      }
    }
  }
  if (ran == 0) GTEST_SKIP() << "there is no cuDNN";
}

}  // namespace
}  // namespace faltung::testing
