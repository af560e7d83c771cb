// Slow work, such as compiling, on one pool of threads that the whole process shares.
//
// The pool has as many threads as the process has cores to itself, and none while it is idle. They
// run at a low priority, so that the program's own threads come first.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>

namespace faltung {

struct TaskPool;

/// Tasks that share a priority and a lifetime. Thread-safe. A task must not wait for another.
class TaskGroup {
 public:
  TaskGroup();
  /// Drops the tasks that have not started, and waits for those that have.
  ~TaskGroup();
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;

  template <class Task>
  auto run(Task task) {
    const auto packaged = std::make_shared<std::packaged_task<decltype(task())()>>(std::move(task));
    auto future = packaged->get_future();
    submit([packaged] { (*packaged)(); });
    return future;
  }

  /// The highest goes first, and among equals the earliest.
  void set_priority(double priority) { priority_ = priority; }
  [[nodiscard]] double priority() const { return priority_; }
  /// Somebody waits for these tasks, so from now on they go before any priority.
  void hurry() { hurried_ = true; }
  [[nodiscard]] bool is_hurried() const { return hurried_; }

  /// Whether its tasks will never run: after `stop_tasks`, or in the child of a fork.
  [[nodiscard]] bool is_stopped() const;

 private:
  friend TaskPool;
  void submit(std::function<void()> task);

  TaskPool& pool_;
  std::atomic<double> priority_ = 0;
  std::atomic<bool> hurried_ = false;
  std::atomic<int> running_ = 0;
  bool ending_ = false;  // Guarded by the pool's mutex.
};

/// For so long, only tasks that somebody waits for start.
void postpone_tasks(double seconds);

/// Stops every group that exists, and waits a few seconds at most for the tasks that are running.
/// An exit must do so before it tears down the compiler. The main thread's does by itself.
void stop_tasks();

template <class T>
bool is_ready(const std::future<T>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace faltung
