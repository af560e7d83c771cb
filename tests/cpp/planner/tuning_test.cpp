// What the planner remembers, borrows and distrusts. Nothing here depends on which candidate is the
// fastest.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>
#include <utility>

#include "backends/cpu/reference.hpp"
#include "faltung/planner.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/store/recall.hpp"
#include "planner/tuning/timing.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

Problem layer(int batch, int length, std::string_view more = "") {
  return parse_problem(
      concat("forward f32 c=2 k=3 kernel=1 n=", batch, " in=", length, " out=", length, ' ', more));
}

class Tuner : public ::testing::Test {
 protected:
  /// Computes with the reference, counts its runs, and then adds `fault` to the first output.
  Solver solver(std::string name, Solver::Kind kind = Solver::Kind::own, float fault = 0) {
    const auto offer = [this, fault](const Request& request) {
      const auto run = [this, fault, problem = request.problem](const Operands& operands,
                                                                std::byte*, const Context&) {
        ++runs;
        cpu::reference(problem, operands);
        *static_cast<float*>(operands.y) += fault;
      };
      Offer result;
      for (const std::string& tile : tiles) {
        result.candidates.push_back(
            {.recipe = tile, .cost = 1, .build = [run] { return Executable{run}; }});
      }
      return result;
    };
    return {.name = std::move(name),
            .kind = kind,
            .offer = offer,
            .supports = {Feature::bias, Feature::accumulate}};
  }

  /// Plans in a new planner, as a new process would, and says whether anything was timed.
  bool tunes(const Problem& problem, const Policy& policy = {}, const Context& context = {}) {
    Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
    return tunes_in(planner, problem, policy, context);
  }

  bool tunes_in(Planner& planner, const Problem& problem, const Policy& policy = {},
                const Context& context = {}) {
    runs = 0;
    recipe = planner.plan(problem, Device::cpu(), policy, context)->recipe();
    return runs > 0;
  }

  /// Makes the one stored result name another winner.
  void store_winner(const std::string& winner, const std::string& fallback = "") {
    const std::filesystem::path file = folder.files().at(0);
    TuningRecord record = parse_record(read_file(file)).value();
    record.recipe = winner;
    record.fallback = fallback.empty() ? winner : fallback;
    std::ofstream(file) << to_string(record);
  }

  ScratchFolder folder;
  std::atomic<int> runs = 0;
  std::vector<std::string> tiles{"wide", "tall"};
  std::vector<Solver> solvers{solver("a"), solver("b")};
  std::string recipe;
};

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

TEST_F(Tuner, AWrongEstimateDoesNotDecide) {
  const auto priced = [](const char* name, double cost, std::chrono::milliseconds time) {
    const auto run = [time](const Operands&, std::byte*, const Context&) {
      std::this_thread::sleep_for(time);
    };
    const Candidate candidate{.cost = cost, .build = [run] { return Executable{run}; }};
    return Solver{.name = name, .offer = [=](const Request&) { return Offer{{candidate}}; }};
  };
  solvers = {priced("boaster", 1e-9, std::chrono::milliseconds(300)), priced("modest", 1e-3, {})};
  tunes(layer(2, 50));
  EXPECT_EQ(recipe, "modest");
}

TEST_F(Tuner, ASlowCandidateRunsOnce) {
  solvers.back().offer = [](const Request&) { return Offer::decline("it is out"); };
  solvers.front().offer = [this](const Request&) {
    const auto run = [this](const Operands&, std::byte*, const Context&) {
      ++runs;
      std::this_thread::sleep_for(std::chrono::milliseconds(1100));
    };
    const auto build = [run] { return Executable{run}; };
    return Offer{
        {{.recipe = "a", .cost = 1, .build = build}, {.recipe = "b", .cost = 1, .build = build}}};
  };
  tunes(layer(2, 50));
  EXPECT_EQ(runs, 1);
}

TEST_F(Tuner, AStoredReferenceIsTunedAnew) {
  solvers = {solver("cpu.gemm"), solver("cpu.reference")};
  tiles = {""};
  tunes(layer(2, 50));
  store_winner("cpu.reference");
  EXPECT_TRUE(tunes(layer(2, 50)));
}

TEST_F(Tuner, AnInterruptEndsTheRaceAndKeepsNothing) {
  struct Interrupted : std::exception {};
  static std::atomic<int>* runs_so_far = nullptr;
  runs_so_far = &runs;
  const auto check = [] {
    if (*runs_so_far > 0) throw Interrupted();
  };
  Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
  EXPECT_THROW(tunes_in(planner, layer(2, 50), {}, {.check_interrupt = check}), Interrupted);
  EXPECT_EQ(planner.cached_plans(), 0);
  EXPECT_TRUE(folder.files().empty());
  EXPECT_TRUE(tunes_in(planner, layer(2, 50)));
}

TEST_F(Tuner, AnInterruptWaitsForNoCompilationThatHasNotStarted) {
  static std::atomic<int> started;
  static std::atomic<bool> interrupted;
  started = 0;
  interrupted = false;
  const int cores = static_cast<int>(std::max(std::thread::hardware_concurrency(), 2U));
  const auto build = [] {
    ++started;
    interrupted.wait(false);
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    return Executable{};
  };
  solvers.assign(cores + 8, {.offer = [=](const Request&) {
                   return Offer{{{.cost = 1, .build = build, .compiles = true}}};
                 }});
  for (std::size_t i = 0; i < solvers.size(); ++i) solvers[i].name = concat("solver", i);
  const auto check = [] {
    if (started == 0) return;
    interrupted = true;
    interrupted.notify_all();
    throw std::logic_error("interrupted");
  };
  EXPECT_THROW(tunes(layer(2, 50), {}, {.check_interrupt = check}), std::logic_error);
  EXPECT_LE(started, cores);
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

TEST_F(Tuner, SizesThatKeepCompilingBorrowTheFallback) {
  tunes(layer(2, 50));
  store_winner("a[tall]", "b[wide]");
  solvers.front().offer = [offer = solvers.front().offer](const Request& request) {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    Offer result = offer(request);
    for (Candidate& candidate : result.candidates) candidate.compiles = true;
    return result;
  };
  Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
  for (int length = 51; length < 56; ++length) {
    EXPECT_FALSE(tunes_in(planner, layer(2, length)));
    EXPECT_EQ(recipe, length < 54 ? "a[tall]" : "b[wide]");
  }
  tunes_in(planner, layer(2, 50));
  EXPECT_EQ(recipe, "a[tall]");  // The size that was tuned keeps its winner.
}

TEST_F(Tuner, InHasteAReadyKernelOnTheWinnersRouteComesFirst) {
  tunes(layer(2, 50));
  store_winner("a[wide]", "b[wide]");
  const TuningRecord record = parse_record(read_file(folder.files().at(0))).value();
  solvers.front().offer = [offer = solvers.front().offer](const Request& request) {
    Offer result = offer(request);
    result.candidates.front().compiles = true;
    return result;
  };
  const PlanKey key = PlanKey::of(layer(2, 51), Device::cpu(), {}, 0);
  EXPECT_EQ(borrow(record, solvers, key, /*no_compile=*/false)->recipe(), "a[wide]");
  EXPECT_EQ(borrow(record, solvers, key, /*no_compile=*/true)->recipe(), "a[tall]");
}

TEST_F(Tuner, AVendorThatIsTooSlowToBeTimedIsTheFallbackIfItsKernelIsShort) {
  const auto priced = [](Solver solver, double cost) {
    solver.offer = [offer = solver.offer, cost](const Request& request) {
      Offer result = offer(request);
      for (Candidate& candidate : result.candidates) candidate.cost = cost;
      return result;
    };
    return solver;
  };
  const auto fallback = [&](double vendors_estimate) {
    const ScratchFolder store;
    Planner({priced(solver("own"), 1e-5),
             priced(solver("vendor", Solver::Kind::vendor), vendors_estimate)},
            Planner::kDefaultCapacity, store.path())
        .plan(layer(2, 50), Device::cpu());
    return parse_record(read_file(store.files().at(0))).value().fallback;
  };
  EXPECT_EQ(fallback(9e-4), "vendor[wide]");
  EXPECT_THAT(fallback(2e-3), ::testing::StartsWith("own"));
}

BuiltCandidate built(const char* name, bool vendor) {
  const Candidate candidate{.recipe = name, .traits = {.vendor = vendor}};
  return {std::make_shared<Plan>(layer(1, 1), Device::cpu(), candidate, Executable{}), name};
}

TEST(PickFastest, TheFastestWinsAndAVendorWithinTwiceItsTimeIsTheFallback) {
  const BuiltCandidate own = built("own", false);
  const BuiltCandidate vendor = built("vendor", true);
  const auto outcome = [&](double vendors_seconds) {
    const auto [winner, fallback] =
        pick_fastest({{vendor, {vendors_seconds, {7}}}, {own, {1, {7}}}});
    return concat(winner->recipe(), ", ", fallback);
  };
  EXPECT_EQ(outcome(0.9), "vendor, vendor");
  EXPECT_EQ(outcome(1.9), "own, vendor");
  EXPECT_EQ(outcome(2.1), "own, own");
}

TEST(PickFastest, OfTwoThatAreLevelTheOneThatSparesTheHostWins) {
  const BuiltCandidate light = built("light", false);
  const BuiltCandidate heavy = built("heavy", false);
  const auto winner = [&](double lights_seconds) {
    return pick_fastest({{heavy, {50, {7}, 30}}, {light, {lights_seconds, {7}, 5}}})
        .winner->recipe();
  };
  EXPECT_EQ(winner(51), "light");
  EXPECT_EQ(winner(55), "heavy");
}

TEST_F(Tuner, ProblemsThatAreAskedTogetherAreBuiltTogether) {
  // Each build waits for the other's, so one after another would leave the first alone.
  std::array<std::promise<void>, 2> started;
  const std::array others{started[1].get_future(), started[0].get_future()};
  std::atomic<int> met = 0;
  const auto offer = [&](const Request& request) {
    const auto build = [&, i = request.problem.batch - 1] {
      started.at(i).set_value();
      met += others.at(i).wait_for(std::chrono::minutes(1)) == std::future_status::ready ? 1 : 0;
      return Executable{};
    };
    return Offer{{{.cost = 1, .build = build}}};
  };
  Planner planner({{.name = "a", .offer = offer}});
  const std::array problems{layer(1, 5), layer(2, 500)};
  const auto plans = planner.plan(problems, Device::cpu());
  EXPECT_EQ(met, 2);
  EXPECT_THAT(plans, ::testing::ElementsAre(planner.plan(problems[0], Device::cpu()),
                                            planner.plan(problems[1], Device::cpu())));
  EXPECT_EQ(plans[1]->problem().batch, 2);
}

TEST_F(Tuner, ACandidateThatCompilesNeedsABetterEstimate) {
  std::array<bool, 4> built{};
  const auto offer = [&](const Request&) {
    Offer result;
    for (const auto& [cost, compiles] :
         {std::pair{1.0, true}, {1.4, true}, {2, true}, {3, false}}) {
      const auto build = [&flag = built.at(result.candidates.size())] {
        flag = true;
        return Executable{[](const Operands&, std::byte*, const Context&) {}};
      };
      result.candidates.push_back(
          {.recipe = concat(cost), .cost = cost, .build = build, .compiles = compiles});
    }
    return result;
  };
  Planner({{.name = "a", .offer = offer}}).plan(layer(1, 5), Device::cpu());
  EXPECT_THAT(built, ::testing::ElementsAre(true, true, false, true));
}

TEST_F(Tuner, AKernelIsCompiledOnlyIfItCouldMatchAVendorsTime) {
  const auto is_compiled = [&](double own_estimate, double vendors_estimate) {
    std::atomic<bool> built = false;
    const auto idle = [] { return Executable{[](const Operands&, std::byte*, const Context&) {}}; };
    const auto own = [&](const Request&) {
      const auto build = [&] {
        built = true;
        return idle();
      };
      return Offer{{{.cost = own_estimate, .build = build, .compiles = true}}};
    };
    const auto vendor = [&](const Request&) {
      return Offer{{{.cost = vendors_estimate, .build = idle}}};
    };
    Planner({{.name = "own", .offer = own},
             {.name = "vendor", .kind = Solver::Kind::vendor, .offer = vendor}})
        .plan(layer(1, 5), Device::cpu());
    return built.load();
  };
  // The vendor's run takes more than a picosecond, and less than an hour.
  EXPECT_TRUE(is_compiled(1e-12, 2e-12));
  EXPECT_FALSE(is_compiled(3600, 2 * 3600));
  EXPECT_TRUE(is_compiled(3600, 3 * 3600));  // A clear lead waits for no timing.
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

TEST_F(Tuner, AWrongResultIsOutvoted) {
  for (const float fault : {1.0F, NAN}) {
    Planner planner({solver("wrong", Solver::Kind::own, fault), solver("a"), solver("b")});
    CaptureStderr();
    tunes_in(planner, layer(2, 50));
    const std::string warnings = GetCapturedStderr();
    EXPECT_THAT(warnings, HasSubstr("dropping wrong[wide], whose result disagrees with that of a"));
    EXPECT_THAT(warnings, ::testing::Not(HasSubstr("dropping b")));
    EXPECT_FALSE(recipe.starts_with("wrong"));
  }
}

TEST_F(Tuner, ATieGoesToOwnKernels) {
  Planner planner({solver("vendor", Solver::Kind::vendor, 1), solver("own")});
  CaptureStderr();
  tunes_in(planner, layer(2, 50, "accumulate"));
  EXPECT_THAT(GetCapturedStderr(), ::testing::Not(HasSubstr("dropping own")));
  EXPECT_TRUE(recipe.starts_with("own"));
}

}  // namespace
}  // namespace faltung::testing
