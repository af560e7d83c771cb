// The jobs that nobody waits for, and when they get a turn on a caller's thread.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "planner/job.hpp"
#include "support/fork.hpp"

namespace faltung {

/// Thread-safe.
class Backlog {
 public:
  /// Set once its job has left the backlog.
  using Flag = std::shared_ptr<std::atomic<bool>>;
  struct Entry {
    std::shared_ptr<Job> job;
    Flag is_over = std::make_shared<std::atomic<bool>>(false);
  };

  ~Backlog() { clear(); }

  /// A program that meets new sizes in every step would fill it without end. So when it is full,
  /// this starts nothing and returns the flag of the oldest job.
  Flag add(const std::function<std::shared_ptr<Job>()>& start);
  [[nodiscard]] std::optional<Entry> find(const PlanKey& key);
  [[nodiscard]] std::vector<std::shared_ptr<Job>> jobs_on(Device device);
  void remove(const Job& job);
  void clear();
  [[nodiscard]] std::size_t size() const { return size_; }

  /// No turn is due for so many seconds.
  void rest(double seconds) { next_turn_ = seconds_now() + seconds; }
  /// A new layer has come, so a first step is under way. For a moment nothing compiles or is timed.
  void give_way();
  /// Whether a turn is due, and some job could use it.
  [[nodiscard]] bool wants_turn(Device device);
  /// The most urgent of the jobs that can advance or are done, or null.
  [[nodiscard]] std::shared_ptr<Job> next_on(Device device);

 private:
  /// Returns them, so that they are destroyed outside the lock.
  std::vector<Entry> take_out(const std::function<bool(const Job&)>& matches);
  void drop_stopped();

  ForkSafeMutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<std::size_t> size_ = 0;  // Read without the lock.
  std::atomic<double> next_turn_ = 0;
  std::atomic<double> last_idle_ = 0;
};

}  // namespace faltung
