// Tuning in the background, with a compiler that finishes only when a test lets it.
#include <gmock/gmock.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <thread>

#include "api/call.hpp"
#include "harness/tuner.hpp"
#include "support/process.hpp"
#include "support/stopwatch.hpp"

namespace faltung::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;

const Policy kBackground{.search = Search::background};
constexpr Device kCpu = Device::cpu();

/// Waits for a condition, far longer than it should take.
template <class Condition>
bool eventually(const Condition& condition) {
  const Stopwatch stopwatch;
  while (!condition()) {
    if (stopwatch.seconds() > 60) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

struct Full : Allocator {
  void* allocate(std::size_t /*bytes*/, Device /*device*/, void* /*stream*/) override {
    ++refusals;
    return nullptr;
  }
  void deallocate(void* /*block*/, Device /*device*/, void* /*stream*/) noexcept override {}

  int refusals = 0;
};

/// A vendor that is ready but slow, and an own kernel that is quick but must be compiled.
class InBackground : public Tuner {
 protected:
  InBackground() {
    const auto run = [this](std::chrono::milliseconds time) {
      return [this, time](const Operands&, std::byte*, const Context& context) {
        ++runs;
        thread_counts.insert(context.threads);
        ran_elsewhere = ran_elsewhere || std::this_thread::get_id() != caller;
        std::this_thread::sleep_for(time);
      };
    };
    const auto vendor = [=](const Request&) {
      return Offer{{{.cost = 2e-3, .build = [=] { return Executable{run(20ms)}; }}}};
    };
    const auto own = [=, this](const Request& request) {
      const bool is_ready = request.problem.batch == ready_batch;
      const auto build = [=, this] {
        if (!is_ready) compile();
        return Executable{run(0ms)};
      };
      return Offer{{{.cost = 1e-3, .build = build, .compiles = !is_ready}}};
    };
    solvers = {{.name = "own", .offer = own},
               {.name = "vendor", .kind = Solver::Kind::vendor, .offer = vendor}};
    restart();
  }

  ~InBackground() override {
    compiler_is_free = true;
    planner.reset();
  }

  void compile() {
    const int now = ++compiling;
    for (int most = most_at_once; most < now && !most_at_once.compare_exchange_weak(most, now);) {
    }
    ++compilations;
    eventually([&] { return compiler_is_free.load(); });
    --compiling;
  }

  /// As a new process would.
  void restart() { planner.emplace(solvers, Planner::kDefaultCapacity, folder.path()); }

  std::shared_ptr<const Plan> ask(const Problem& problem = layer(2, 50)) {
    return planner->plan(problem, kCpu, kBackground);
  }

  /// Asks again and again until there is a winner, and returns each plan that served.
  std::vector<std::string> history(const Problem& problem = layer(2, 50)) {
    std::vector<std::string> recipes;
    EXPECT_TRUE(eventually([&] {
      const auto plan = ask(problem);
      if (recipes.empty() || recipes.back() != plan->recipe()) recipes.push_back(plan->recipe());
      return !plan->is_stopgap();
    }));
    return recipes;
  }

  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> compiler_is_free = false;
  std::atomic<bool> ran_elsewhere = false;
  std::atomic<int> compilations = 0;
  std::atomic<int> compiling = 0;
  std::atomic<int> most_at_once = 0;
  std::set<int> thread_counts;
  int64_t ready_batch = 0;
  std::optional<Planner> planner;
};

TEST_F(InBackground, AStopgapServesAtOnceAndTheWinnerTakesOverOnce) {
  const auto stopgap = ask();
  EXPECT_TRUE(stopgap->is_stopgap());
  EXPECT_EQ(runs, 0);
  ASSERT_TRUE(eventually([&] { return ask() == stopgap && compilations == 1; }));
  EXPECT_FALSE(stopgap->is_outdated());
  EXPECT_TRUE(folder.files().empty());

  compiler_is_free = true;
  EXPECT_THAT(history(), ::testing::AnyOf(ElementsAre("vendor", "own"), ElementsAre("own")));
  EXPECT_TRUE(stopgap->is_outdated());
  EXPECT_FALSE(ran_elsewhere);
  EXPECT_EQ(planner->backlog(), 0);
  EXPECT_FALSE(tunes(layer(2, 50)));
  EXPECT_EQ(recipe, "own");
}

TEST_F(InBackground, ACallerWhoWaitsJoinsTheTuningThatIsUnderWay) {
  const auto stopgap = ask();
  ASSERT_TRUE(eventually([&] { return ask() && compilations == 1; }));
  compiler_is_free = true;
  const auto winner = planner->plan(layer(2, 50), kCpu);
  EXPECT_EQ(winner->recipe(), "own");
  EXPECT_EQ(compilations, 1);
  EXPECT_TRUE(stopgap->is_outdated());
  EXPECT_EQ(ask(), winner);
}

TEST_F(InBackground, ACallerWhoWaitsForOneLayerLetsTheOthersStartCompiling) {
  if (share_of_cores() < 2) GTEST_SKIP() << "there is one core";
  ask(layer(2, 50));
  ask(layer(2, 50, "g=2"));
  const std::jthread release([&] {
    eventually([&] { return compilations == 2; });
    compiler_is_free = true;
  });
  planner->plan(layer(2, 50), kCpu);
  EXPECT_EQ(most_at_once, 2);
}

TEST_F(InBackground, RunnersUpAreCompiledOnlyForASolverThatDidWellInALongPass) {
  std::mutex mutex;
  std::multiset<std::string> compiled;
  const auto solver_of = [&](const std::string& name, std::chrono::milliseconds time) {
    const auto build = [&, name, time] {
      const std::scoped_lock lock(mutex);
      compiled.insert(name);
      return Executable{[time](auto&&...) { std::this_thread::sleep_for(time); }};
    };
    Offer offer;
    for (const char* tile : {"a", "b", "c"}) {
      offer.candidates.push_back({.recipe = tile, .cost = 1, .build = build, .compiles = true});
    }
    return Solver{.name = name, .offer = [offer](const Request&) { return offer; }};
  };
  const Solver vendor = solvers.back();
  const auto compiled_if_quick_takes = [&](std::chrono::milliseconds time, const Problem& problem) {
    compiled.clear();
    solvers = {solver_of("quick", time), solver_of("slow", 100ms), vendor};
    solvers.back().offer = [offer = vendor.offer](const Request& request) {
      Offer stopgap = offer(request);
      stopgap.candidates.front().cost = 1e3;  // So it is not timed.
      return stopgap;
    };
    restart();
    history(problem);
    return compiled;
  };
  EXPECT_THAT(compiled_if_quick_takes(0ms, layer(2, 50)), ElementsAre("quick", "slow"));
  EXPECT_THAT(compiled_if_quick_takes(1ms, layer(2, 50, "g=2")),
              ElementsAre("quick", "quick", "quick", "slow"));
}

TEST_F(InBackground, FixedBitsNeverGetAStopgap) {
  compiler_is_free = true;
  const Policy policy{.search = Search::background, .deterministic = true};
  EXPECT_EQ(planner->plan(layer(2, 50), kCpu, policy)->recipe(), "own");
  EXPECT_EQ(planner->backlog(), 0);
}

TEST_F(InBackground, OneSizeOfALayerIsTimedAndFinishingServesThemAll) {
  for (int length = 50; length < 60; ++length) ask(layer(2, length));
  EXPECT_EQ(planner->backlog(), 1);
  compiler_is_free = true;
  planner->finish_tuning(kCpu);
  EXPECT_EQ(folder.files().size(), 1);
  for (int length = 50; length < 60; ++length) {
    EXPECT_FALSE(ask(layer(2, length))->is_stopgap());
    EXPECT_EQ(ask(layer(2, length))->recipe(), "own");
  }
}

TEST_F(InBackground, FinishingKeepsToTheThreadsThatEachProblemWasCalledWith) {
  for (const int length : {50, 51})
    planner->plan(layer(2, length), kCpu, kBackground, {.threads = 3});
  compiler_is_free = true;
  planner->finish_tuning(kCpu, {.threads = 5});
  EXPECT_THAT(thread_counts, ElementsAre(3));
  EXPECT_EQ(folder.files().size(), 1);
}

TEST_F(InBackground, AStoredWinnerServesAtOnceUnlessItMustBeCompiled) {
  compiler_is_free = true;
  tunes(layer(2, 50));
  compiler_is_free = false;
  runs = 0;
  for (const int batch : {2, 3}) {
    ready_batch = batch;
    restart();
    EXPECT_FALSE(ask(layer(batch, 50))->is_stopgap());
  }
  EXPECT_EQ(ask()->recipe(), "vendor");
  compiler_is_free = true;
  EXPECT_EQ(history().back(), "own");
  EXPECT_EQ(runs, 0);
}

TEST_F(InBackground, NoMoreKernelsCompileAtOnceThanThereAreCores) {
  solvers.pop_back();
  solvers.push_back({.name = "general", .offer = [](const Request&) {
                       return Offer{{{.cost = 0.04, .build = [] { return Executable{}; }}}};
                     }});
  restart();
  for (int groups = 1; groups <= share_of_cores() + 4; ++groups) {
    EXPECT_EQ(ask(layer(2, 50, concat("g=", groups)))->recipe(), "general");
  }
  ASSERT_TRUE(eventually([&] { return compiling > 0; }));
  std::this_thread::sleep_for(100ms);
  EXPECT_LE(most_at_once, share_of_cores());
}

TEST_F(InBackground, ACallTellsWhenItShouldBeMadeAgain) {
  compiler_is_free = true;
  const auto tensor = [](const Dims& sizes) {
    return Tensor{nullptr, DType::f32, kCpu, sizes, dense_strides(sizes, Channels::first)};
  };
  const NamedTensors tensors{
      {"x", tensor({2, 2, 50})}, {"w", tensor({3, 2, 1})}, {"y", tensor({2, 3, 50})}};
  const auto make = [&] {
    return Call(Operation::forward, tensors, {}, {.policy = kBackground, .planner = &*planner});
  };
  const auto no_stream = [] { return nullptr; };
  Call call = make();
  ASSERT_TRUE(eventually([&] {
    if (call.is_stale(no_stream)) call = make();
    return call.plans().front()->recipe() == "own";
  }));
  EXPECT_FALSE(call.is_stale(no_stream));
}

TEST_F(InBackground, AnInterruptedTurnLosesNothing) {
  compiler_is_free = true;
  const Context interrupted{.check_interrupt = [] { throw std::logic_error("interrupted"); }};
  ask();
  ASSERT_TRUE(eventually([&] { return planner->wants_turn(kCpu); }));
  EXPECT_THROW(planner->finish_tuning(kCpu, interrupted), std::logic_error);
  EXPECT_EQ(history().back(), "own");
}

TEST_F(InBackground, WithNoRoomToTimeTheEstimateDecidesAndNothingIsStored) {
  Full full;
  compiler_is_free = true;
  ASSERT_TRUE(eventually([&] {
    return !planner->plan(layer(2, 50), kCpu, kBackground, {.allocator = &full})->is_stopgap();
  }));
  EXPECT_EQ(ask()->recipe(), "own");
  EXPECT_GT(full.refusals, 1);
  EXPECT_TRUE(folder.files().empty());
}

TEST_F(InBackground, NorIsTheWinnerAmongTheFewThatThereWasRoomFor) {
  ASSERT_TRUE(eventually([&] { return ask() && compilations == 1; }));
  compiler_is_free = true;
  Full full;
  planner->finish_tuning(kCpu, {.allocator = &full});
  EXPECT_EQ(ask()->recipe(), "vendor");
  EXPECT_TRUE(folder.files().empty());
}

TEST_F(InBackground, AForkedChildTunesForItselfWhileTheParentCompiles) {
  ASSERT_TRUE(eventually([&] { return ask() && compiling == 1; }));
  const auto child = [&] {
    compiler_is_free = true;
    std::_Exit(history().back() == "own" ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "fast");  // A plain fork.
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

TEST_F(InBackground, AnExitWaitsForTheCompilerBeforeAnythingIsTornDown) {
  static std::atomic<int>* still_compiling = nullptr;
  still_compiling = &compiling;
  const auto child = [&] {
    eventually([&] { return ask() && compiling == 1; });
    std::atexit([] { std::_Exit(*still_compiling); });
    std::thread([&] {
      std::this_thread::sleep_for(200ms);
      compiler_is_free = true;
    }).detach();
    std::exit(2);
  };
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

TEST(ShareOfCores, IsDividedAmongTheRanksOfAMachine) {
  setenv("LOCAL_WORLD_SIZE", std::to_string(sysconf(_SC_NPROCESSORS_ONLN)).c_str(), 1);
  EXPECT_EQ(share_of_cores(), 1);
  unsetenv("LOCAL_WORLD_SIZE");
}

}  // namespace
}  // namespace faltung::testing
