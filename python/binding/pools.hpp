// Sharing a kernel's work with threads that take tasks from a queue.
#pragma once

#include <functional>

#include "faltung/context.hpp"

namespace faltung::python {

class QueuePool : public ThreadPool {
 public:
  /// The caller may be one of the pool's threads, so it waits for no task that has not begun.
  void run(int parts, const std::function<void(int)>& work) final;

 private:
  /// `helper` counts from one within a run. A task may be dropped.
  virtual void submit(int helper, std::function<void()> task) = 0;
};

/// Threads of faltung's own, which start when they are first needed and sleep between tasks.
ThreadPool& own_pool();

}  // namespace faltung::python
