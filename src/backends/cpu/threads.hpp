// Sharing tasks among threads, and the memory that each thread works in.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <optional>

#include "core/integers.hpp"
#include "faltung/context.hpp"

namespace faltung::cpu {

/// How many threads a plan should be able to keep busy. It follows from the hardware and not from
/// the threads in use, so that neither plans nor results depend on those.
int planned_threads();

/// How many threads a call runs on.
int threads_of(const Context& context);

/// One thread's end of a shared queue of task numbers.
class Tasks {
 public:
  Tasks(std::atomic<int64_t>& taken, int64_t count, int threads)
      : taken_(taken), count_(count), threads_(threads) {}

  std::optional<int64_t> next();
  /// What `next` will give, unless so few tasks are left that it is too early to take one.
  std::optional<int64_t> peek();

 private:
  [[nodiscard]] int64_t left() const { return count_ - taken_.load(std::memory_order_relaxed); }
  void take_run();

  std::atomic<int64_t>& taken_;
  int64_t count_;
  int64_t threads_;
  int64_t next_ = 0;
  int64_t end_ = 0;
};

/// Calls `worker` once on each thread, to set itself up and drain the queue. Rethrows its errors.
void share_tasks(int64_t count, const Context& context, const std::function<void(Tasks&)>& worker);

/// Memory that the calling thread keeps from one run to the next, aligned to a cache line. It holds
/// garbage at first. Blocks must be released in the reverse order of their taking.
class ScratchBytes {
 public:
  explicit ScratchBytes(std::size_t bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_;
};

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t elements) : bytes_(static_cast<std::size_t>(elements) * sizeof(T)) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(bytes_.data()); }

 private:
  ScratchBytes bytes_;
};

}  // namespace faltung::cpu
