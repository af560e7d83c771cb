#include "runner.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdint>
#include <deque>
#include <mutex>

namespace {

using boost::context::fiber;

constexpr std::size_t kStackBytes = 512 << 10;

enum class State : std::uint8_t { ready, at_barrier, at_wave_sum, ended };

struct Thread {
  fiber self;
  State state = State::ended;
  float value = 0;  ///< What it brings to a wait.
};

class Runner {
 public:
  int launch(void (*kernel)(void**), void** arguments, runner_grid launched,
             void (*before_block)()) {
    const std::scoped_lock lock(mutex_);
    kernel_ = kernel;
    arguments_ = arguments;
    grid = launched;
    while (threads_.size() < grid.threads) add_thread();
    abandoned_ = 0;
    ++launches_;
    for (unsigned i = 0; i < grid.blocks; ++i) {
      block = launches_ % 2 == 0 ? i : grid.blocks - 1 - i;
      is_reversed_ = (launches_ + block) % 2 == 1;
      if (before_block != nullptr) before_block();
      run_block();
    }
    return abandoned_;
  }

  /// On a fibre. Returns the sum of what all who waited have brought.
  float wait(State state, float value) {
    threads_[thread].state = state;
    threads_[thread].value = value;
    fiber scheduler = std::move(scheduler_).resume();
    scheduler_ = std::move(scheduler);
    return threads_[thread].value;
  }

  runner_grid grid{};
  unsigned block = 0;
  unsigned thread = 0;

 private:
  /// A fibre serves one block after another, and never ends.
  void add_thread() {
    const auto serve = [this](fiber&& scheduler) -> fiber {
      scheduler_ = std::move(scheduler);
      while (true) {
        kernel_(arguments_);
        wait(State::ended, 0);
      }
    };
    threads_.push_back(
        {{std::allocator_arg, boost::context::protected_fixedsize_stack(kStackBytes), serve}});
  }

  [[nodiscard]] unsigned in_order(unsigned i, unsigned count) const {
    return is_reversed_ ? count - 1 - i : i;
  }

  void run_block() {
    for (unsigned i = 0; i < grid.threads; ++i) threads_[i].state = State::ready;
    const unsigned waves = (grid.threads + grid.wave_width - 1) / grid.wave_width;
    do {
      for (unsigned wave = 0; wave < waves; ++wave) {
        const unsigned first = in_order(wave, waves) * grid.wave_width;
        run_wave(first, std::min(grid.wave_width, grid.threads - first));
      }
    } while (release(State::at_barrier, 0, grid.threads));
  }

  void run_wave(unsigned first, unsigned count) {
    do {
      for (unsigned lane = 0; lane < count; ++lane) {
        thread = first + in_order(lane, count);
        Thread& each = threads_[thread];
        if (each.state == State::ready) each.self = std::move(each.self).resume();
      }
    } while (release(State::at_wave_sum, first, count));
  }

  /// Readies those that wait in this state. False if there are none.
  bool release(State state, unsigned first, unsigned count) {
    float sum = 0;
    unsigned waiting = 0;
    for (unsigned i = first; i < first + count; ++i) {
      if (threads_[i].state != state) continue;
      sum += threads_[i].value;
      ++waiting;
    }
    if (waiting == 0) return false;
    for (unsigned i = first; i < first + count; ++i) {
      if (threads_[i].state != state) continue;
      threads_[i].state = State::ready;
      threads_[i].value = sum;
    }
    abandoned_ += waiting < count ? 1 : 0;
    return true;
  }

  std::mutex mutex_;
  std::deque<Thread> threads_;
  fiber scheduler_;
  void (*kernel_)(void**) = nullptr;
  void** arguments_ = nullptr;
  unsigned launches_ = 0;
  bool is_reversed_ = false;
  int abandoned_ = 0;
};

/// Never destroyed, which would unwind the fibres.
Runner& runner = *new Runner();

}  // namespace

int runner_launch(void (*kernel)(void**), void** arguments, runner_grid grid,
                  void (*before_block)()) {
  return runner.launch(kernel, arguments, grid, before_block);
}

unsigned runner_thread() { return runner.thread; }
unsigned runner_block() { return runner.block; }
unsigned runner_threads() { return runner.grid.threads; }
unsigned runner_blocks() { return runner.grid.blocks; }
unsigned runner_wave_width() { return runner.grid.wave_width; }

int runner_barrier(int vote) {
  return runner.wait(State::at_barrier, vote != 0 ? 1 : 0) != 0 ? 1 : 0;
}
float runner_wave_sum(float value) { return runner.wait(State::at_wave_sum, value); }
