#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "faltung/cache.hpp"
#include "faltung/context.hpp"
#include "faltung/policy.hpp"
#include "faltung/problem.hpp"
#include "faltung/solver.hpp"

namespace faltung {

/// What to run for one problem on one device. Immutable, and so safe to share between threads.
class FALTUNG_API Plan {
 public:
  Plan(const Problem& problem, Device device, const Candidate& candidate, Executable executable);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Device device() const { return device_; }
  /// Such as "relayout(cuda.cudnn[engine=7])".
  [[nodiscard]] const std::string& recipe() const { return recipe_; }
  [[nodiscard]] const Traits& traits() const { return traits_; }
  [[nodiscard]] std::size_t workspace_size() const { return executable_.workspace_size; }

  /// Whether it only serves until Search::background has found the winner.
  [[nodiscard]] bool is_stopgap() const { return outdated_ != nullptr; }
  /// Whether it is a stopgap, and the planner should be asked again. It still runs.
  [[nodiscard]] bool is_outdated() const { return is_stopgap() && *outdated_; }
  /// A copy that is a stopgap, and is outdated once the flag is set.
  [[nodiscard]] Plan until(std::shared_ptr<const std::atomic<bool>> outdated) const;

  /// Runs the plan, or on a GPU queues it. Never allocates device memory, compiles or synchronises.
  /// Throws ArgumentError if a pointer is missing or less aligned than the problem says, or if the
  /// workspace is short. On the CPU it also checks the offsets of segments.
  void run(const Operands& operands, std::span<std::byte> workspace = {},
           const Context& context = {}) const;

 private:
  Problem problem_;
  Device device_;
  std::string recipe_;
  Traits traits_;
  Executable executable_;
  std::vector<int> alignments_;  // What each operand's address needs. Zero if it has no elements.
  std::shared_ptr<const std::atomic<bool>> outdated_;
};

/// One solver's answer, after the policy has had its say.
struct Explanation {
  std::string solver;
  Offer offer;
};

/// Chooses among the solvers and remembers its choices. Thread-safe.
class FALTUNG_API Planner {
 public:
  static constexpr std::size_t kDefaultCapacity = 4096;

  /// Keeps at most `capacity` plans, and drops the one that was used longest ago. Tuning results
  /// also go into `folder`, if there is one, where other planners and processes find them.
  explicit Planner(std::vector<Solver> solvers = default_solvers(),
                   std::size_t capacity = kDefaultCapacity,
                   const std::filesystem::path& folder = {});
  ~Planner();
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  /// The planner that the convolution functions use unless they are given another. It keeps its
  /// tuning results in cache_folder().
  static Planner& global();

  /// The best plan that the policy allows. Timing runs on scratch tensors from the context's
  /// allocator. Throws UnsupportedError, with every solver's reason, if there is none.
  ///
  /// While the context's stream is being captured into a graph, it gives no stopgap: it waits, and
  /// times on a stream and in memory of its own.
  std::shared_ptr<const Plan> plan(const Problem& problem, Device device, const Policy& policy = {},
                                   const Context& context = {});
  /// A plan for each problem. Their kernels are compiled at the same time, which is quicker than
  /// asking for one after another.
  std::vector<std::shared_ptr<const Plan>> plan(std::span<const Problem> problems, Device device,
                                                const Policy& policy = {},
                                                const Context& context = {});

  /// Whether a call of `plan` with Search::background would now do some timing. Whoever keeps plans
  /// should then ask for them again, or the tuning stands still. It takes nanoseconds.
  [[nodiscard]] bool wants_turn(Device device) const;
  /// How many problems are being tuned in the background.
  [[nodiscard]] std::size_t backlog() const;
  /// Returns once every problem that has been given a stopgap on this device has its winner.
  /// Each is tuned on as many threads as it was called with, whatever this context says.
  void finish_tuning(Device device, const Context& context = {});

  /// Every solver's candidates or its reason for declining, in the order of the solver list.
  [[nodiscard]] std::vector<Explanation> explain(const Problem& problem, Device device,
                                                 const Policy& policy = {}) const;

  /// Whether the folder holds a tuning result that `plan` would follow for this very problem.
  [[nodiscard]] bool has_stored(const Problem& problem, Device device, const Policy& policy = {},
                                const Context& context = {}) const;

  [[nodiscard]] std::size_t cached_plans() const;
  /// Forgets all that is held in memory.
  void clear();
  /// Goes up with each `clear`. Whoever keeps plans should then ask for them again.
  [[nodiscard]] int generation() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace faltung
