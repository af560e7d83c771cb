#include "support/tasks.hpp"

#include <unistd.h>

#include <algorithm>
#include <list>
#include <thread>
#include <tuple>
#include <utility>

#include "support/fork.hpp"
#include "support/process.hpp"
#include "support/stopwatch.hpp"

namespace faltung {

using namespace std::chrono_literals;

/// Never destroyed. One that has stopped, or that a fork has copied without its threads, is
/// replaced.
struct TaskPool {
  /// NVRTC holds a lock for about a sixteenth of its time, so many more would only queue.
  static constexpr int kMaxThreads = 24;
  static constexpr int kNiceness = 5;

  struct Task {
    TaskGroup* group;
    std::function<void()> run;
  };

  static TaskPool& current() {
    static constinit std::atomic<TaskPool*> latest = nullptr;
    TaskPool* pool = latest;
    if (pool != nullptr && !pool->is_stopped()) return *pool;
    auto fresh = std::make_unique<TaskPool>();
    fresh->earlier = pool;
    return latest.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  [[nodiscard]] bool is_stopped() const { return stopped || process != getpid(); }

  void work() {
    std::ignore = nice(kNiceness);  // On Linux it holds for this thread alone.
    const auto rank = [](const Task& task) {
      return std::pair(task.group->is_hurried(), task.group->priority());
    };
    std::unique_lock lock(mutex);
    while (!queue.empty() && !stopped) {
      const auto next = std::ranges::max_element(queue, {}, rank);
      if (!next->group->is_hurried() && seconds_now() < postponed_until) {
        lock.unlock();
        std::this_thread::sleep_for(5ms);
        lock.lock();
        continue;
      }
      Task task = std::move(*next);
      queue.erase(next);
      ++task.group->running_;
      lock.unlock();
      std::exchange(task.run, nullptr)();
      --task.group->running_;
      lock.lock();
    }
    --threads;
  }

  const pid_t process = getpid();
  const int most_threads = std::min(share_of_cores(), kMaxThreads);
  const TaskPool* earlier = nullptr;  // So that no leak checker reports it.
  std::atomic<bool> stopped = false;
  std::atomic<int> threads = 0;
  ForkSafeMutex mutex;
  std::list<Task> queue;
  std::atomic<double> postponed_until = 0;
};

namespace {

/// A thread's own objects are destroyed before any static one, such as the compiler's.
struct StopAtExit {
  ~StopAtExit() { stop_tasks(); }
};

[[maybe_unused]] const bool kWatchesExit = [] {
  if (!is_main_thread()) return false;
  thread_local const StopAtExit watch;
  return true;
}();

}  // namespace

TaskGroup::TaskGroup() : pool_(TaskPool::current()) {}

TaskGroup::~TaskGroup() {
  if (pool_.process != getpid()) return;
  std::list<TaskPool::Task> dropped;  // Destroyed outside the lock.
  std::unique_lock lock(pool_.mutex);
  ending_ = true;
  for (auto next = pool_.queue.begin(); next != pool_.queue.end();) {
    const auto task = next++;
    if (task->group == this) dropped.splice(dropped.end(), pool_.queue, task);
  }
  lock.unlock();
  while (running_ > 0) std::this_thread::sleep_for(20us);
}

bool TaskGroup::is_stopped() const { return pool_.is_stopped(); }

void TaskGroup::submit(std::function<void()> task) {
  const std::scoped_lock lock(pool_.mutex);
  if (ending_) return;
  if (pool_.threads < pool_.most_threads) {
    std::thread(&TaskPool::work, &pool_).detach();
    ++pool_.threads;
  }
  pool_.queue.push_back({this, std::move(task)});
}

void postpone_tasks(double seconds) {
  TaskPool::current().postponed_until = seconds_now() + seconds;
}

void stop_tasks() {
  constexpr double kMaxSeconds = 5;
  TaskPool& pool = TaskPool::current();
  pool.stopped = true;
  const Stopwatch stopwatch;
  while (pool.threads > 0 && stopwatch.seconds() < kMaxSeconds) std::this_thread::sleep_for(1ms);
}

}  // namespace faltung
