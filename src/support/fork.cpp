#include "support/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

namespace faltung {
namespace {

/// Linux marks a process that has been forked and has not called exec. See proc_pid_stat(5).
bool has_fork_flag() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  constexpr int kFieldsFromNameToFlags = 6;
  std::string line;
  std::ifstream status("/proc/self/stat");  // Other systems lack it, and the flags stay zero.
  std::getline(status, line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < kFieldsFromNameToFlags; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

std::atomic<bool> forked = has_fork_flag();

struct Registry {
  std::mutex mutex;
  std::set<std::mutex*> members;
};

/// Never destroyed, since a member may outlive any static object.
Registry& registry() {
  static auto* const instance = new Registry();
  return *instance;
}

void before_fork() {
  registry().mutex.lock();
  for (std::mutex* member : registry().members) member->lock();
}

void after_fork() {
  for (std::mutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

[[maybe_unused]] const int kForkWatch = pthread_atfork(before_fork, after_fork, [] {
  forked = true;
  after_fork();
});

}  // namespace

bool is_forked() { return forked; }

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().members.erase(this);
}

}  // namespace faltung
