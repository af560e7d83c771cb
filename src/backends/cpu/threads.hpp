// Sharing tasks among threads, and the memory that each thread works in.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "faltung/context.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

/// How many threads a plan should be able to keep busy. It follows from the hardware and not from
/// the threads in use, so that neither plans nor results depend on those.
int planned_threads();

/// How many threads a call runs on.
int threads_of(const Context& context);

/// Neighbouring task numbers that one thread starts on, and the others help with once they are
/// idle.
struct alignas(64) Share {
  std::atomic<int64_t> next = 0;
  int64_t end = 0;
};

/// One thread's view of the task numbers. It has the same share in every run, and so finds in its
/// own cache what it left there, or what a loop with a static schedule did.
class Tasks {
 public:
  Tasks(std::span<Share> shares, std::size_t own) : shares_(shares), own_(own) {}

  std::optional<int64_t> next();
  /// What `next` will give, unless that is another thread's task, which it is too early to take.
  std::optional<int64_t> peek();

 private:
  void take_run();

  std::span<Share> shares_;
  std::size_t own_;
  std::size_t emptied_ = 0;  ///< Shares, from its own on.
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
