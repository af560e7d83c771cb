// Lets a caller end one call's planning, which is spread over many threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <semaphore>
#include <thread>

#include "faltung/context.hpp"

namespace faltung {

/// Made on the caller's thread. It must outlive the threads that work for the call.
class Interrupt {
 public:
  /// How long a wait lasts between two checks.
  static constexpr std::chrono::milliseconds kPollInterval{10};

  explicit Interrupt(const Context& context) : check_(context.check_interrupt) {}

  /// On the caller's thread, throws whatever the context's check does. Does nothing on others.
  void poll() {
    if (check_ == nullptr || std::this_thread::get_id() != caller_) return;
    try {
      check_();
    } catch (...) {
      interrupted_ = true;
      throw;
    }
  }

  /// `future.get()`, polling meanwhile.
  template <class T>
  T await(std::future<T>& future) {
    while (future.wait_for(kPollInterval) == std::future_status::timeout) poll();
    return future.get();
  }

  /// `compile()`, or an empty result after an interrupt. A compiler cannot be stopped, so only as
  /// many run at once as there are cores, and an interrupt waits for those alone.
  template <class Compile>
  auto unless_interrupted(const Compile& compile) {
    struct Turn {
      std::counting_semaphore<>& cores;
      ~Turn() { cores.release(); }
    };
    cores_.acquire();
    const Turn turn{cores_};
    return interrupted_ ? decltype(compile())() : compile();
  }

 private:
  void (*check_)();
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> interrupted_ = false;
  std::counting_semaphore<> cores_{std::max(std::thread::hardware_concurrency(), 2U)};
};

}  // namespace faltung
