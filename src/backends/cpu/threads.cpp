#include "backends/cpu/threads.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include <hwy/base.h>

#include "support/fork.hpp"

namespace faltung::cpu {
namespace {

constexpr std::align_val_t kLineAlignment{64};

struct ScratchBlock {
  struct Free {
    void operator()(void* data) const { operator delete(data, kLineAlignment); }
  };
  std::unique_ptr<void, Free> data;
  std::size_t bytes = 0;
};

struct ScratchStack {
  std::vector<ScratchBlock> blocks;
  std::size_t used = 0;
};

thread_local ScratchStack scratch_stack;

}  // namespace

int threads_of(const Context& context) {
  // GNU OpenMP waits forever for a team whose threads a fork has left behind.
  if (is_forked()) return 1;
  return context.threads > 0 ? context.threads : omp_get_max_threads();
}

int planned_threads() {
  // Past this, smaller tiles would cost a process that is confined to a few cores too much.
  static constexpr long kMost = 32;
  return made_once(
      [] { return static_cast<int>(std::clamp(sysconf(_SC_NPROCESSORS_CONF), 2L, kMost)); });
}

/// Neighbouring tasks share tiles and pages, so they are taken in runs, which shrink to the end.
void Tasks::take_run() {
  Share& share = shares_[(own_ + emptied_) % shares_.size()];
  const int64_t left = share.end - share.next.load(std::memory_order_relaxed);
  if (left <= 0) {
    ++emptied_;
    return;
  }
  const int64_t run = std::max<int64_t>(left / 2, 1);
  next_ = std::min(share.next.fetch_add(run, std::memory_order_relaxed), share.end);
  end_ = std::min(next_ + run, share.end);
}

std::optional<int64_t> Tasks::next() {
  while (next_ == end_ && emptied_ < shares_.size()) take_run();
  return next_ < end_ ? std::optional(next_++) : std::nullopt;
}

std::optional<int64_t> Tasks::peek() {
  if (next_ == end_ && emptied_ == 0) take_run();
  return next_ < end_ ? std::optional(next_) : std::nullopt;
}

void share_tasks(int64_t count, const Context& context, const std::function<void(Tasks&)>& worker) {
  // A team of another size would make OpenMP end and start threads, so idle ones join too.
  const int threads = count <= 1 ? 1 : threads_of(context);
  if (threads == 1) {
    Share all{.end = count};
    Tasks tasks({&all, 1}, 0);
    worker(tasks);
    return;
  }

  const int64_t parts = std::min<int64_t>(threads, count);
  const auto start = [&](int64_t i) { return count / parts * i + std::min(i, count % parts); };
  std::vector<Share> shares(parts);
  for (int64_t i = 0; i < parts; ++i) {
    shares[i].next.store(start(i), std::memory_order_relaxed);
    shares[i].end = start(i + 1);
  }

  std::exception_ptr error;
  std::once_flag first_error;
  const auto work = [&](int part) {
    try {
      Tasks tasks(shares, part);
      if (part < parts) worker(tasks);
    } catch (...) {
      std::call_once(first_error, [&] { error = std::current_exception(); });
    }
  };
  if (context.pool != nullptr) {
    context.pool->run(static_cast<int>(parts), work);
  } else {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num());
  }
  if (error) std::rethrow_exception(error);
}

ScratchBytes::ScratchBytes(std::size_t bytes) {
  ScratchStack& stack = scratch_stack;
  if (stack.used == stack.blocks.size()) stack.blocks.emplace_back();
  ScratchBlock& block = stack.blocks[stack.used];
  // Under AddressSanitizer a block is exact, so that an overrun is seen, and full of NaN, so that a
  // stale read is.
  if (block.bytes < bytes || HWY_IS_ASAN) {
    block = {};
    block.data.reset(operator new(bytes, kLineAlignment));
    block.bytes = bytes;
    if (HWY_IS_ASAN) std::memset(block.data.get(), 0xff, bytes);
  }
  data_ = block.data.get();
  ++stack.used;
}

ScratchBytes::~ScratchBytes() { --scratch_stack.used; }

}  // namespace faltung::cpu
