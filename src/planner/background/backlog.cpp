#include "planner/background/backlog.hpp"

#include <algorithm>

namespace faltung {
namespace {

constexpr std::size_t kCapacity = 1024;
/// How often the jobs are looked at while none can advance, in seconds.
constexpr double kPollInterval = 0.01;
/// The seconds without a new layer that end a first step, and the most that one is taken to last.
constexpr double kQuiet = 0.4;
constexpr double kLongestFirstStep = 5;

}  // namespace

Backlog::Flag Backlog::add(const std::function<std::shared_ptr<Job>()>& start) {
  std::unique_lock lock(mutex_);
  if (entries_.size() >= kCapacity) return entries_.front().is_over;
  lock.unlock();
  const Entry entry{start()};
  lock.lock();
  entries_.push_back(entry);
  size_ = entries_.size();
  return entry.is_over;
}

std::optional<Backlog::Entry> Backlog::find(const PlanKey& key) {
  drop_stopped();
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(entries_, [&](const Entry& each) { return each.job->key() == key; });
  return found == entries_.end() ? std::nullopt : std::optional(*found);
}

std::vector<std::shared_ptr<Job>> Backlog::jobs_on(Device device) {
  drop_stopped();
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Job>> jobs;
  for (const Entry& entry : entries_) {
    if (entry.job->key().device == device) jobs.push_back(entry.job);
  }
  return jobs;
}

void Backlog::remove(const Job& job) {
  take_out([&](const Job& each) { return &each == &job; });
}

void Backlog::clear() {
  drop_stopped();
  take_out([](const Job&) { return true; });
}

void Backlog::give_way() {
  if (size_ == 0) last_idle_ = seconds_now();
  if (seconds_now() - last_idle_ > kLongestFirstStep) return;
  rest(kQuiet);
  postpone_tasks(kQuiet);
}

bool Backlog::wants_turn(Device device) {
  if (size_ == 0 || seconds_now() < next_turn_) return false;
  if (next_on(device)) return true;
  rest(kPollInterval);
  return false;
}

std::shared_ptr<Job> Backlog::next_on(Device device) {
  std::shared_ptr<Job> next;
  for (const std::shared_ptr<Job>& job : jobs_on(device)) {
    if (job->is_done()) return job;  // Its waiter was interrupted.
    if ((!next || job->priority() > next->priority()) && job->can_advance()) next = job;
  }
  return next;
}

std::vector<Backlog::Entry> Backlog::take_out(const std::function<bool(const Job&)>& matches) {
  const std::scoped_lock lock(mutex_);
  const auto gone = std::ranges::stable_partition(
      entries_, [&](const Entry& each) { return !matches(*each.job); });
  std::vector taken(gone.begin(), gone.end());
  entries_.erase(gone.begin(), gone.end());
  size_ = entries_.size();
  for (const Entry& entry : taken) *entry.is_over = true;
  return taken;
}

void Backlog::drop_stopped() {
  std::unique_lock lock(mutex_);
  if (entries_.empty() || !entries_.front().job->is_stopped()) return;
  lock.unlock();
  // A fork may have caught such a job in the middle of a change, so it is never destroyed.
  std::ignore = new std::vector(take_out(&Job::is_stopped));
}

}  // namespace faltung
