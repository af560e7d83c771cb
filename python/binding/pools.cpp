#include "pools.hpp"

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "support/fork.hpp"

namespace faltung::python {
namespace {

/// The threads that help a caller. Those that come too late find the team closed.
class Team {
 public:
  explicit Team(const std::function<void(int)>& work) : work_(&work) {}

  void help(int part) {
    std::unique_lock lock(mutex_);
    const auto* const work = work_;
    if (work == nullptr) return;
    ++busy_;
    lock.unlock();
    (*work)(part);
    lock.lock();
    if (--busy_ == 0) idle_.notify_one();
  }

  void close() {
    std::unique_lock lock(mutex_);
    work_ = nullptr;
    idle_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  const std::function<void(int)>* work_;
  int busy_ = 0;
};

class OwnPool final : public QueuePool {
 private:
  void submit(int helper, std::function<void()> task) override {
    const std::scoped_lock lock(mutex_);
    for (; threads_ < helper; ++threads_) std::thread([this] { serve(); }).detach();
    tasks_.push_back(std::move(task));
    waiting_.notify_one();
  }

  [[noreturn]] void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      waiting_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;  // A forked child runs on one thread, and never takes it.
  std::condition_variable waiting_;
  std::deque<std::function<void()>> tasks_;
  int threads_ = 0;
};

}  // namespace

void QueuePool::run(int parts, const std::function<void(int)>& work) {
  const auto team = std::make_shared<Team>(work);
  const std::unique_ptr<Team, void (*)(Team*)> closer(team.get(),
                                                      [](Team* each) { each->close(); });
  for (int part = 1; part < parts; ++part) submit(part, [team, part] { team->help(part); });
  work(0);
}

ThreadPool& own_pool() {
  return made_once([] { return OwnPool(); });
}

}  // namespace faltung::python
