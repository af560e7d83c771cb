// A fork copies one thread, and leaves whatever the others were doing half done in the child.
#pragma once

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

}  // namespace faltung
