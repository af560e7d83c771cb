// Which candidates the planner builds, times and distrusts. Nothing here depends on which is the
// fastest.
#include <gmock/gmock.h>

#include <cmath>
#include <future>
#include <thread>
#include <utility>

#include "harness/tuner.hpp"
#include "planner/tuning/timing.hpp"
#include "support/process.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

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

TEST_F(Tuner, OnlyTheLeadersVariantsAreTimed) {
  static std::atomic<int> asked;
  asked = 0;
  const auto taking = [](const char* name, int milliseconds) {
    const auto run = [milliseconds](const Operands&, std::byte*, const Context&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    };
    return Candidate{.recipe = name, .cost = 1, .build = [run] { return Executable{run}; }};
  };
  Candidate leader = taking("leader", 60);
  leader.variants = [=] { return std::vector{taking("variant", 0)}; };
  Candidate laggard = taking("laggard", 300);
  laggard.variants = [] { return ++asked, std::vector<Candidate>(); };
  solvers = {{.name = "a", .offer = [=](const Request&) { return Offer{{leader}}; }},
             {.name = "b", .offer = [=](const Request&) { return Offer{{laggard}}; }}};
  tunes(layer(2, 50));
  EXPECT_EQ(recipe, "a[variant]");
  EXPECT_EQ(asked, 0);
}

TEST_F(Tuner, AnAdapterDoesNotPassOnItsChildsVariants) {
  const auto child = [](const Request&) {
    return Offer{{{.variants = [] { return std::vector<Candidate>(); }}}};
  };
  const auto copy = [](const Request& request) {
    return Offer{request.candidates_for(request.problem)};
  };
  solvers = {{.name = "child", .offer = child},
             {.name = "copy", .kind = Solver::Kind::adapter, .offer = copy}};
  const auto offers = Planner(solvers).explain(layer(2, 50), Device::cpu(), {});
  EXPECT_TRUE(offers.at(0).offer.candidates.at(0).variants);
  EXPECT_FALSE(offers.at(1).offer.candidates.at(0).variants);
}

TEST_F(Tuner, ASolverRacesAnAdapterOfItselfThatHasTheBetterEstimate) {
  const auto slow_copy = [](const Request& request) {
    Offer offer{request.candidates_for(request.problem)};
    for (Candidate& candidate : offer.candidates) {
      candidate.cost *= 0.9;
      candidate.build = [child = *candidate.build()] {
        return Executable{
            [=](const Operands& operands, std::byte* workspace, const Context& context) {
              std::this_thread::sleep_for(std::chrono::milliseconds(20));
              child.run(operands, workspace, context);
            }};
      };
    }
    return offer;
  };
  tiles = {"wide"};
  solvers = {solver("a"), {.name = "copy", .kind = Solver::Kind::adapter, .offer = slow_copy}};
  tunes(layer(2, 50), {.search = Search::estimate});
  EXPECT_EQ(recipe, "copy(a[wide])");
  tunes(layer(2, 50));
  EXPECT_EQ(recipe, "a[wide]");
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
  const int cores = share_of_cores();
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

BuiltCandidate built(const char* name) {
  const Candidate candidate{.recipe = name};
  return {std::make_shared<Plan>(layer(1, 1), Device::cpu(), candidate, Executable{}), name};
}

TEST(PickFastest, OfTwoThatAreLevelTheOneThatSparesTheHostWins) {
  const BuiltCandidate light = built("light");
  const BuiltCandidate heavy = built("heavy");
  const auto winner = [&](double lights_seconds) {
    return pick_fastest(
               std::vector<Timing>{{heavy, {50, {7}, 30}}, {light, {lights_seconds, {7}, 5}}})
        ->recipe();
  };
  EXPECT_EQ(winner(51), "light");
  EXPECT_EQ(winner(55), "heavy");
}

TEST_F(Tuner, ProblemsThatAreAskedTogetherAreBuiltTogether) {
  if (share_of_cores() < 2) GTEST_SKIP() << "there is one core";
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
  EXPECT_TRUE(is_compiled(3600, 5 * 3600));  // A vendor that is far behind is not timed.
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
