// What the planner remembers, where that holds, and what other sizes borrow.
#include <gmock/gmock.h>

#include "harness/tuner.hpp"

namespace faltung::testing {
namespace {

using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

TEST_F(Tuner, ALaterPlannerFollowsTheStoredResult) {
  EXPECT_TRUE(tunes(layer(2, 50)));
  for (const char* winner : {"a[tall]", "b[wide]"}) {
    store_winner(winner);
    EXPECT_FALSE(tunes(layer(2, 50)));
    EXPECT_EQ(recipe, winner);
  }
}

TEST_F(Tuner, TheStoredTextIsAsDocumented) {
  solvers.front().library = [] { return "Lib 1.2"; };
  tunes(layer(2, 50), {}, {.threads = 3});
  EXPECT_THAT(read_file(folder.files().at(0)),
              ::testing::MatchesRegex("faltung tuning 1\n"
                                      "device     .*, threads=3\n"
                                      "solvers    a/1 \\(Lib 1.2\\), b/1\n"
                                      "math       plain\n"
                                      "workspace  4294967296\n"
                                      "search     measure\n"
                                      "problem    forward f32 n=2 .*\n"
                                      "recipe     [ab]\\[(wide|tall)\\]\n"
                                      "standby    [ab]\\[(wide|tall)\\]\n"));
}

TEST_F(Tuner, AResultHoldsOnlyUnderItsKey) {
  const Problem problem = layer(2, 50);
  EXPECT_TRUE(tunes(problem));
  EXPECT_FALSE(tunes(problem, {.vendor = false}));  // The same solvers.
  EXPECT_TRUE(tunes(problem, {.math = {.tf32 = true}}));
  EXPECT_TRUE(tunes(problem, {.math = {.transforms = true}}));
  EXPECT_TRUE(tunes(problem, {.max_workspace = 5}));
  EXPECT_TRUE(tunes(problem, {}, {.threads = 77}));
  solvers.front().revision = 2;
  EXPECT_TRUE(tunes(problem));
  solvers.front().library = [] { return "Lib 2"; };
  EXPECT_TRUE(tunes(problem));
}

TEST_F(Tuner, ANewSolverDiscardsOnlyTheResultsOfProblemsThatItTakes) {
  const Problem other = layer(2, 50, "g=2");
  EXPECT_TRUE(tunes(layer(2, 50)) && tunes(other));
  solvers.push_back({.name = "c", .offer = [offer = solver("").offer](const Request& request) {
                       return request.problem.groups == 2 ? offer(request)
                                                          : Offer::decline("it needs groups");
                     }});
  EXPECT_TRUE(tunes(other));
  Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
  EXPECT_FALSE(tunes_in(planner, layer(2, 50)));
  EXPECT_FALSE(tunes_in(planner, layer(3, 50)));
}

TEST_F(Tuner, AResultOutlivesAPatchReleaseAndTheRemovalOfALoser) {
  std::string version = "Lib 9.19.0";
  solvers.front().library = [&] { return version; };
  EXPECT_TRUE(tunes(layer(2, 50)));
  store_winner("a[tall]");
  version = "Lib 9.19.12";
  EXPECT_FALSE(tunes(layer(2, 50)));
  EXPECT_FALSE(tunes(layer(2, 50), {.solvers = "a"}));
  EXPECT_TRUE(tunes(layer(2, 50), {.solvers = "b"}));
  version = "Lib 9.1.0";
  EXPECT_TRUE(tunes(layer(2, 50)));
}

TEST_F(Tuner, AResultServesAStricterMathIfItsWinnerTakesNoShortcut) {
  solvers.back().offer = [offer = solvers.back().offer](const Request& request) {
    Offer result = offer(request);
    result.candidates.back().traits.transform = true;
    return result;
  };
  tunes(layer(2, 50), {.math = {.tf32 = true, .transforms = true}});
  store_winner("b[wide]");
  EXPECT_FALSE(tunes(layer(2, 50)));
  EXPECT_EQ(recipe, "b[wide]");
  store_winner("b[tall]");
  EXPECT_TRUE(tunes(layer(2, 50)));
}

TEST_F(Tuner, AStoredReferenceIsTunedAnew) {
  solvers = {solver("cpu.gemm"), solver("cpu.reference")};
  tiles = {""};
  tunes(layer(2, 50));
  store_winner("cpu.reference");
  EXPECT_TRUE(tunes(layer(2, 50)));
}

TEST_F(Tuner, AThoroughResultServesAQuickSearchButNotTheReverse) {
  EXPECT_TRUE(tunes(layer(2, 50)));
  EXPECT_TRUE(tunes(layer(2, 50), {.search = Search::exhaustive}));
  EXPECT_FALSE(tunes(layer(2, 50), {.search = Search::exhaustive}));
  EXPECT_FALSE(tunes(layer(2, 50)));
}

TEST_F(Tuner, FixedBitsIgnoreTheStore) {
  tunes(layer(2, 50));
  store_winner("b[tall]");
  EXPECT_FALSE(tunes(layer(2, 50), {.deterministic = true}));
  EXPECT_EQ(recipe, "a[wide]");
}

TEST_F(Tuner, ADamagedOrStaleResultIsReplaced) {
  tunes(layer(2, 50));
  const std::filesystem::path file = folder.files().at(0);
  const std::string sound = read_file(file);
  std::vector<std::string> damaged{"faltung tuning 2" + sound.substr(16), std::string(300, '\0')};
  for (std::size_t size = 0; size < sound.size(); size += 7)
    damaged.push_back(sound.substr(0, size));
  damaged.push_back(sound.substr(0, sound.find('[')) + "[no longer offered]\nstandby    a\n");

  for (const std::string& text : damaged) {
    std::ofstream(file) << text;
    EXPECT_TRUE(tunes(layer(2, 50))) << text;
    EXPECT_FALSE(tunes(layer(2, 50))) << text;
  }
}

TEST_F(Tuner, AnotherBatchOrSizeBorrowsTheRecipe) {
  tunes(layer(2, 50));
  store_winner("b[tall]");
  for (const Problem& other : {layer(3, 50), layer(2, 37), layer(4, 100)}) {
    EXPECT_FALSE(tunes(other));
    EXPECT_EQ(recipe, "b[tall]");
  }
  tiles = {"square"};
  EXPECT_FALSE(tunes(layer(2, 51)));
  EXPECT_EQ(recipe, "b[square]");
}

TEST_F(Tuner, ASolverLearnsWhichRecipeThePlannerIsAfter) {
  std::string wanted_recipe = "never asked";
  solvers.back().offer = [&, offer = solvers.back().offer](const Request& request) {
    wanted_recipe = request.wanted_recipe;
    return offer(request);
  };
  tunes(layer(2, 50));
  EXPECT_EQ(wanted_recipe, "");
  store_winner("b[tall]");
  tunes(layer(2, 50));
  EXPECT_EQ(wanted_recipe, "tall");
  // At another size an own solver's tile must stand comparison. A vendor's search is too slow.
  tunes(layer(3, 50));
  EXPECT_EQ(wanted_recipe, "");
  solvers.back().kind = Solver::Kind::vendor;
  tunes(layer(3, 50));
  EXPECT_EQ(wanted_recipe, "tall");
}

TEST_F(Tuner, AnotherSizeTakesAKernelThatIsReadyIfItsEstimateIsClose) {
  tunes(layer(2, 50));
  store_winner("a[wide]");
  double ready_cost = 0;
  solvers.front().offer = [&, offer = solvers.front().offer](const Request& request) {
    Offer result = offer(request);
    result.candidates.front().compiles = true;
    result.candidates.back().cost = ready_cost;
    return result;
  };
  for (const auto& [cost, winner] : {std::pair{1.1, "a[tall]"}, {1.4, "a[wide]"}}) {
    ready_cost = cost;
    EXPECT_FALSE(tunes(layer(2, 51)));
    EXPECT_EQ(recipe, winner);
  }
}

TEST_F(Tuner, OnlyTheStoredWinnerIsAskedAgain) {
  tunes(layer(2, 50));
  store_winner("b[tall]");
  solvers.front().offer = [](const Request&) -> Offer { throw std::logic_error("asked"); };
  EXPECT_FALSE(tunes(layer(2, 50)));
  EXPECT_FALSE(tunes(layer(2, 60)));
}

TEST_F(Tuner, OtherProblemsDoNotBorrow) {
  Planner planner(solvers);
  EXPECT_TRUE(tunes_in(planner, layer(2, 50)));
  EXPECT_FALSE(tunes_in(planner, layer(2, 60)));
  EXPECT_TRUE(tunes_in(planner, layer(2, 61), {.search = Search::exhaustive}));
  EXPECT_TRUE(tunes_in(planner, layer(20, 50)));
  EXPECT_TRUE(tunes_in(planner, layer(2, 50, "x=last")));
  EXPECT_TRUE(tunes_in(planner, layer(2, 50, "bias=y")));
}

TEST_F(Tuner, TenThousandShapesLeaveABoundedCacheAndFewRaces) {
  Planner planner(solvers);
  int count = 0;
  for (int length = 2; length < 10'002; ++length)
    count += tunes_in(planner, layer(1, length)) ? 1 : 0;
  EXPECT_EQ(planner.cached_plans(), Planner::kDefaultCapacity);
  EXPECT_EQ(count, 7);  // Each time that the length has passed four times the last.
}

TEST_F(Tuner, AFolderThatCannotBeWrittenCostsOneWarning) {
  std::ofstream(folder.path() / "file") << "not a folder";
  Planner planner(solvers, Planner::kDefaultCapacity, folder.path() / "file");
  CaptureStderr();
  EXPECT_TRUE(tunes_in(planner, layer(2, 50)));
  EXPECT_TRUE(tunes_in(planner, layer(200, 50)));
  EXPECT_THAT(GetCapturedStderr(),
              ::testing::MatchesRegex("# faltung warning: cannot write[^\n]*\n"));
}

}  // namespace
}  // namespace faltung::testing
