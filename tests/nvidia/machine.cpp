#include "machine.hpp"

namespace stub {

Machine& machine() {
  static Machine instance;
  return instance;
}

std::recursive_mutex& mutex() {
  static std::recursive_mutex instance;
  return instance;
}

bool require(bool holds, const std::string& rule) {
  const std::scoped_lock lock(mutex());
  if (!holds) machine().breaches.push_back(rule);
  return holds;
}

void* capturing_stream() { return &mutex(); }

}  // namespace stub
