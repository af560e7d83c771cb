// A fork copies one thread, and leaves whatever the others were doing half done in the child.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

namespace faltung {

/// Whether this process is the copy that a fork made, even if faltung was loaded only afterwards.
bool is_forked();

/// A mutex that no thread holds during a fork, so that the child finds it free and its data whole.
/// A fork waits for it: hold it only briefly, and take no other lock meanwhile.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
};

/// What `make()` gave when this was first called with it. The value is never destroyed, so other
/// threads may use it while the process exits. Unlike a static variable, it has no lock for a fork
/// to copy: threads that come at once each make a value, and one of those is kept.
template <class Make>
auto& made_once(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<Value*> kept = nullptr;
  Value* first = kept;
  if (first != nullptr) return *first;
  std::unique_ptr<Value> made(new Value(make()));
  return kept.compare_exchange_strong(first, made.get()) ? *made.release() : *first;
}

}  // namespace faltung
