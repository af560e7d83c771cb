// Threads and forks. CI runs the first under ThreadSanitizer, which cannot see into OpenMP, so each
// call there keeps to its own thread.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>
#include <vector>

#include "faltung/faltung.hpp"
#include "harness/scratch_folder.hpp"

namespace faltung::testing {
namespace {

/// Convolves ones with ones, and says whether every output counts the taps.
bool convolves(std::int64_t channels, std::int64_t side, const Execution& execution) {
  const std::vector<float> x(2 * channels * side * side, 1);
  const std::vector<float> w(channels * channels * 4, 1);
  std::vector<float> y(2 * channels * (side - 1) * (side - 1));
  conv({.x = Tensor::view(x.data(), {2, channels, side, side}),
        .w = Tensor::view(w.data(), {channels, channels, 2, 2}),
        .y = Tensor::view(y.data(), {2, channels, side - 1, side - 1})},
       {}, execution);
  return y == std::vector(y.size(), static_cast<float>(4 * channels));
}

TEST(Concurrency, ManyThreadsShareOnePlannerWhileItTunesAndEvicts) {
  const ScratchFolder folder;
  Planner planner(default_solvers(), /*capacity=*/5, folder.path());
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int i = 0; i < 24; ++i) {
        const int which = (i + thread / 2) % 12;
        EXPECT_TRUE(
            convolves(1 + which % 3, 3 + which, {.context = {.threads = 1}, .planner = &planner}));
        if (thread == 0 && i % 10 == 9) planner.clear();
      }
    });
  }
  threads.clear();
  EXPECT_LE(planner.cached_plans(), 5);
}

TEST(Concurrency, ManyThreadsTuneInTheBackgroundOrWaitForIt) {
  Planner planner;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int i = 0; i < 12 || planner.backlog() > 0; ++i) {
        const Search search = thread == 0 && i % 4 == 3 ? Search::measure : Search::background;
        const Execution execution{{.search = search}, {.threads = 1}, &planner};
        EXPECT_TRUE(convolves(1 + i % 6, 3 + i % 4, execution));
        if (thread == 1 && i == 1) planner.finish_tuning(Device::cpu());
      }
    });
  }
}

TEST(Fork, AChildRunsOldAndNewPlansAfterItsParentUsedThreads) {
  const Execution execution{.context = {.threads = 2}};
  ASSERT_TRUE(convolves(32, 40, execution));
  GTEST_FLAG_SET(death_test_style, "fast");  // A bare fork.
  const auto child = [&] {
    alarm(120);  // Turns a deadlock into a failure.
    std::_Exit(convolves(32, 40, execution) && convolves(16, 40, execution) ? 0 : 1);
  };
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

TEST(Fork, AChildPlansThoughAnotherThreadWasTuningAtTheFork) {
  std::atomic<bool> done = false;
  const std::jthread tuner([&] {
    for (std::int64_t i = 0; !done; ++i)
      convolves(1 + i % 64, 9, {.policy = {.max_workspace = static_cast<std::size_t>(i)}});
  });
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      std::_Exit(convolves(3, 100, {}) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  done = true;
}

}  // namespace
}  // namespace faltung::testing
