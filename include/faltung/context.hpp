#pragma once

#include <cstddef>
#include <functional>

#include "faltung/tensor.hpp"

namespace faltung {

/// Workspaces start at a multiple of this many bytes.
inline constexpr std::size_t kWorkspaceAlignment = 64;

/// A source of temporary device memory, ordered on a stream as a framework's allocator is: a block
/// may be handed back while work that uses it is still queued on that stream.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Memory aligned to kWorkspaceAlignment, or null when there is not enough.
  virtual void* allocate(std::size_t bytes, Device device, void* stream) = 0;
  virtual void deallocate(void* block, Device device, void* stream) noexcept = 0;
};

/// The caller's own threads, for the CPU's kernels to use in place of OpenMP's.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  /// Calls `work` on up to `parts` threads at once, the caller's included, each with another index
  /// below `parts`. Returns when those calls have. Any one of them can do all the work, so a busy
  /// pool may make just one. `work` does not throw.
  virtual void run(int parts, const std::function<void(int)>& work) = 0;
};

/// What a call borrows from its caller.
struct Context {
  void* stream = nullptr;          ///< A cudaStream_t or hipStream_t. Null is the default one.
  Allocator* allocator = nullptr;  ///< Null uses the device's own.
  int threads = 0;                 ///< On the CPU. Zero follows OpenMP.
  /// Optional. The planner calls it on the caller's thread, many times a second, while it tunes or
  /// waits. What it throws ends the planning and reaches the caller. It must not be an Error.
  void (*check_interrupt)() = nullptr;
  ThreadPool* pool = nullptr;  ///< Null uses OpenMP.
};

}  // namespace faltung
