#include "planner/norms/norms.hpp"

#include <limits>
#include <ranges>

#include "backends/backend.hpp"
#include "planner/interrupt.hpp"
#include "planner/key.hpp"
#include "planner/verify/norm_check.hpp"
#include "support/fork.hpp"
#include "support/lru_cache.hpp"
#include "support/tasks.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

using Compilation = std::shared_future<void>;

bool is_done(const Compilation& compilation) {
  return compilation.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

/// A few kernels serve all norms, so every one that was asked for is kept.
struct Compilations {
  Compilations() { tasks.hurry(); }  // Each is short, and speeds up many layers.

  TaskGroup tasks;
  LruCache<std::string, Compilation> started{SIZE_MAX};
  LruCache<std::string, bool> checked{SIZE_MAX};
};

Compilations& compilations() {
  return made_once([] { return Compilations(); });
}

void wait_for(const std::vector<Compilation>& pending, const Context& context) {
  Interrupt interrupt(context);
  while (!std::ranges::all_of(pending, is_done) && !compilations().tasks.is_stopped()) {
    interrupt.pause();
  }
}

}  // namespace

std::optional<NormFunction> build_norm(const Norm& norm, const NormCandidate& candidate,
                                       Device device, const Policy& policy,
                                       const Context& context) {
  Backend& backend = backend_of(device);
  auto& [tasks, started, checked] = compilations();
  std::vector<Compilation> pending;
  std::string all_sources = to_string(device);
  for (const auto& [source, compile] : candidate.kernels) {
    all_sources += source;
    if (!compile) continue;
    const std::string key = to_string(device) + source;
    if (!started.find(key)) started.assign(key, tasks.run(compile).share());
    pending.push_back(*started.find(key));
  }
  if (!std::ranges::all_of(pending, is_done)) {
    if (is_in_background(policy) && !backend.is_capturing(context)) return std::nullopt;
    wait_for(pending, context);
  }

  NormFunction run = candidate.build();
  if (backend.is_tested()) return run;
  if (!checked.find(all_sources)) {
    backend.outside_capture(context, [&](const Context& outside) {
      checked.assign(all_sources,
                     agrees_with_reference(norm, run, candidate.workspace_size, device, outside));
    });
  }
  if (!*checked.find(all_sources)) throw Error(concat(candidate.recipe, " is off the reference"));
  return run;
}

void finish_norms(const Context& context) {
  auto& started = compilations().started;
  std::vector<Compilation> all;
  for (const std::string& key : started.keys()) all.push_back(*started.find(key));
  wait_for(all, context);
}

}  // namespace faltung
