// A backward problem's race against the winners of its two passes.
#include "planner/apart.hpp"

#include <gmock/gmock.h>

#include <thread>

#include "api/call.hpp"
#include "harness/array.hpp"
#include "harness/tuner.hpp"
#include "problem/backward.hpp"
#include "support/stopwatch.hpp"

namespace faltung::testing {
namespace {

using namespace std::chrono_literals;

constexpr Device kCpu = Device::cpu();
const Policy kBackground{.search = Search::background};

Problem backward(int batch = 2) {
  return parse_problem(concat("backward f32 g=3 in=9 out=7 kernel=3 dx=first dw=first n=", batch));
}

/// One solver with two candidates for each pass, and one for the backward pass.
class Apart : public ::testing::Test {
 protected:
  Planner& restart() {
    const auto offer = [this](const Request& request) {
      const Problem problem = request.problem;
      const auto run = [this, problem](const Operands& operands, std::byte*, const Context&) {
        ++runs.at(static_cast<std::size_t>(problem.pass));
        if (problem.pass == slow) std::this_thread::sleep_for(20ms);
        cpu::reference(problem, operands);
      };
      const auto build = [run] { return Executable{run}; };
      if (problem.pass != Pass::backward) {
        return Offer{{{.recipe = "a", .cost = 1e-6, .build = build},
                      {.recipe = "b", .cost = 1e-6, .build = build}}};
      }
      return Offer{{{.cost = cost_as_one, .build = build, .compiles = compiles}}};
    };
    runs = {};
    const std::vector<Solver> solvers{
        {.name = "own", .offer = offer, .supports = {Feature::backward}}};
    return planner.emplace(solvers, Planner::kDefaultCapacity, folder.path());
  }

  int runs_of(Pass pass) const { return runs.at(static_cast<std::size_t>(pass)); }

  ScratchFolder folder;
  std::array<int, 4> runs{};
  Pass slow = Pass::data;
  double cost_as_one = 1e-5;
  bool compiles = false;
  std::optional<Planner> planner;
};

TEST_F(Apart, TheQuickerWinsAndIsStored) {
  for (const Pass pass : {Pass::data, Pass::backward}) {
    slow = pass;
    const Problem problem = backward(pass == Pass::data ? 2 : 50);
    const char* const winner = pass == Pass::data ? "own" : "apart(winners)";
    EXPECT_FALSE(restart().has_stored(problem, kCpu));
    EXPECT_EQ(planner->plan(problem, kCpu)->recipe(), winner);

    EXPECT_TRUE(restart().has_stored(problem, kCpu));
    const auto plan = planner->plan(problem, kCpu, kBackground);
    EXPECT_EQ(plan->recipe(), winner);
    EXPECT_FALSE(plan->is_stopgap());
    EXPECT_THAT(runs, ::testing::Each(0));
  }
}

TEST_F(Apart, ThePassesKeepTheirStoredResults) {
  restart().plan(std::array{data_pass_of(backward()), weight_pass_of(backward())}, kCpu);
  const int to_tune_alone = runs_of(Pass::data);
  restart().plan(backward(), kCpu);
  EXPECT_EQ(folder.files().size(), 3);
  EXPECT_LT(runs_of(Pass::data), to_tune_alone);  // Only its winner ran, in the race.
}

TEST_F(Apart, AKernelThatIsFarFromTheFloorIsNotCompiled) {
  slow = Pass::forward;
  cost_as_one = 1;
  compiles = true;
  EXPECT_TRUE(runs_apart(*restart().plan(backward(), kCpu)));
  EXPECT_EQ(runs_of(Pass::backward), 0);
}

TEST_F(Apart, InTheBackgroundThePassesServeUntilTheRaceIsOver) {
  const auto stopgap = restart().plan(backward(), kCpu, kBackground);
  EXPECT_TRUE(stopgap->is_stopgap());
  EXPECT_TRUE(runs_apart(*stopgap));
  EXPECT_THAT(runs, ::testing::Each(0));
  EXPECT_EQ(planner->backlog(), 2);

  planner->finish_tuning(kCpu);
  EXPECT_TRUE(stopgap->is_outdated());
  const auto winner = planner->plan(backward(), kCpu, kBackground);
  EXPECT_FALSE(winner->is_stopgap());
  EXPECT_EQ(winner->recipe(), "own");
}

TEST_F(Apart, CallersTurnsAloneEndTheRace) {
  restart();
  const Stopwatch stopwatch;
  while (planner->plan(backward(), kCpu, kBackground)->is_stopgap() && stopwatch.seconds() < 60)
    std::this_thread::sleep_for(1ms);
  EXPECT_EQ(planner->plan(backward(), kCpu, kBackground)->recipe(), "own");
}

TEST_F(Apart, ACallOnTheCpuStartsNoRace) {
  const Array x = Array::filled({2, 3, 9}, 1);
  const Array w = Array::filled({3, 1, 3}, 1);
  const Array dy = Array::filled({2, 3, 7}, 1);
  const Call call(Operation::backward,
                  {{"x", x}, {"w", w}, {"dy", dy}, {"dx", Array(x)}, {"dw", Array(w)}},
                  {.groups = 3}, {.planner = &restart()});
  EXPECT_EQ(planner->cached_plans(), 2);
}

}  // namespace
}  // namespace faltung::testing
