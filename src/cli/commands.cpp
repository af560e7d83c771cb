#include "cli/commands.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <map>

#include "backends/backend.hpp"
#include "backends/gpu/gpu.hpp"
#include "cli/edge_cases.hpp"
#include "cli/floor.hpp"
#include "faltung/faltung.h"
#include "planner/offers/offers.hpp"
#include "planner/testbed.hpp"
#include "planner/verify/reference_check.hpp"
#include "problem/accuracy.hpp"
#include "support/disk_cache.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung::cli {
namespace {

constexpr double kMicroseconds = 1e6;
/// The reference, as a rule, which would take minutes on a real layer.
constexpr double kHopelessCostRatio = 100;
constexpr double kAffordableSeconds = 0.1;
constexpr const char* kNoSolver = "no solver can run this problem; `faltung explain` says why";

std::vector<Explanation> ask_solvers(const Problem& problem, const Target& target) {
  backend_of(target.device);  // Says that a GPU is missing once, and not as each solver's refusal.
  return Planner::global().explain(problem, target.device, target.policy);
}

/// Calls `use(plan)` for each candidate that is not hopeless and can be built within the policy.
void for_each_plan(const Problem& problem, const Target& target,
                   const std::function<void(const Plan&)>& use) {
  const std::vector<Candidate> candidates = ranked(ask_solvers(problem, target));
  for (const Candidate& candidate : candidates) {
    if (candidate.cost >
        std::max(kHopelessCostRatio * candidates.front().cost, kAffordableSeconds)) {
      break;
    }
    std::optional<Executable> executable = candidate.build();
    if (!executable || executable->workspace_size > target.policy.max_workspace) continue;
    use(Plan(problem, target.device, candidate, *std::move(executable)));
  }
}

std::string traits_text(const Traits& traits) {
  std::string text = traits.vendor ? "vendor" : "own";
  if (!traits.deterministic) text += ",nondeterministic";
  if (traits.tf32) text += ",tf32";
  if (traits.transform) text += ",transform";
  return text;
}

/// A training run can do without it, but tuning ahead of time would be for nothing.
void require_cache_folder() {
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) throw Error("there is no cache folder: set FALTUNG_CACHE_DIR");
  std::error_code error = make_private_folders(folder);
  if (!error && access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error) {
    throw Error(concat("cannot write to ", folder.string(), " (", error.message(),
                       "): set FALTUNG_CACHE_DIR"));
  }
}

int gpu_count(Device::Kind kind) {
  try {
    return gpu::device_count(kind);
  } catch (const Error&) {
    return 0;
  }
}

/// The policies under which a training run may meet the problem. Where TF32 is merely allowed, the
/// drop-in keeps it from layers with one channel on either side of a group.
std::vector<Policy> policies_for(const Problem& problem, Policy policy) {
  std::vector<Policy> policies{policy};
  if (policy.math.tf32 && problem.dtype == DType::f32 &&
      std::min(problem.in_channels, problem.out_channels) == 1) {
    policy.math.tf32 = false;
    policies.insert(policies.begin(), policy);  // Or it might just follow the other result.
  }
  return policies;
}

/// The winner's recipe. Throws Error unless the cache folder holds it afterwards.
std::string tune_one(const Problem& problem, Policy policy, const Target& target) {
  Planner& planner = Planner::global();
  policy.borrow = false;
  const auto winner = planner.plan(problem, target.device, policy, target.context);
  // An empty problem needs no tuning.
  if (is_empty(problem) || planner.has_stored(problem, target.device, policy, target.context))
    return winner->recipe();
  throw Error(concat("no result was stored for \"", to_string(problem),
                     "\": there was no memory to time it in, or ", cache_folder().string(),
                     " did not take it"));
}

void show_progress(std::size_t done, std::size_t total) {
  constexpr std::size_t kWidth = 40;
  if (isatty(STDERR_FILENO) == 0 || logging()) return;
  const std::size_t filled = done * kWidth / total;
  std::cerr << "\r[" << std::string(filled, '#') << std::string(kWidth - filled, '.') << "] "
            << done << " of " << total << (done == total ? "\n" : "") << std::flush;
}

}  // namespace

Table info() {
  Table table{.columns = {"kind", "name", "available", "detail"}};
  const auto add = [&](const char* kind, const std::string& name, const auto& describe) {
    try {
      table.rows.push_back({kind, name, "yes", describe()});
      return true;
    } catch (const Error& error) {
      table.rows.push_back({kind, name, "no", error.what()});
      return false;
    }
  };
  const auto add_device = [&](Device device) {
    return add("device", to_string(device), [&] { return backend_of(device).description({}); });
  };

  add("version", "faltung", [] { return faltung_version(); });
  add("folder", "cache", [] {
    if (cache_folder().empty()) throw Error("FALTUNG_CACHE_DIR is empty, or there is no home");
    return cache_folder().string();
  });
  std::map<Device::Kind, int> counts{{Device::Kind::cpu, add_device(Device::cpu())}};
  for (const Device::Kind kind : {Device::Kind::cuda, Device::Kind::hip}) {
    counts[kind] = add_device({kind, 0});  // With no driver or no GPU, this row says why.
    for (int index = 1; index < gpu_count(kind); ++index) counts[kind] += add_device({kind, index});
  }
  if (is_switched_on("FALTUNG_METAL")) counts[Device::Kind::metal] = add_device(Device::metal());

  for (const Solver& solver : default_solvers()) {
    add(solver.kind == Solver::Kind::adapter ? "adapter" : "solver", solver.name, [&] {
      const std::string library = solver.library ? concat(", ", solver.library()) : "";
      if (solver.device && counts[*solver.device] == 0) throw Error("no GPU" + library);
      return concat("revision ", solver.revision, library);
    });
  }
  return table;
}

Table explain(const Problem& problem, const Target& target) {
  Table table{.columns = {"solver", "estimate_us", "traits", "recipe", "refusal"},
              .failure = "no solver can run this problem"};
  for (const auto& [solver, offer] : ask_solvers(problem, target)) {
    if (offer.candidates.empty()) table.rows.push_back({solver, {}, {}, {}, offer.refusal});
    for (const Candidate& candidate : offer.candidates) {
      table.rows.push_back({solver,
                            kMicroseconds * candidate.cost,
                            traits_text(candidate.traits),
                            candidate.recipe,
                            {}});
      table.failure.clear();
    }
  }
  return table;
}

Table check(const Problem& problem, const Target& target) {
  Table table{.columns = {"result", "error", "bound", "recipe"}};
  const ReferenceCheck answer(problem, target.device, target.context);
  for_each_plan(problem, target, [&](const Plan& plan) {
    const double error = answer.error_of(plan);
    const double bound = error_bound(problem.dtype, plan.traits());
    const bool right = error <= bound;
    table.rows.push_back({right ? "ok" : "WRONG", error, bound, plan.recipe()});
    if (!right) table.failure = "a candidate's error is beyond the bound";
  });
  if (table.rows.empty()) table.failure = kNoSolver;
  return table;
}

Table check_edge_cases(const Target& target) {
  Table table{.columns = {"problem", "result", "error", "bound", "recipe"}};
  const auto cases = edge_cases();
  std::size_t plans = 0;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    show_progress(i, cases.size());
    for (const Problem& problem : cases[i]) {
      if (target.device == Device::metal() && problem.dtype == DType::f64) continue;
      auto rows = check(problem, target).rows;
      if (!is_empty(problem)) plans += rows.size();  // No filter keeps out the solver for those.
      if (rows.empty() && target.policy.solvers.empty()) rows.push_back({"NO PLAN", {}, {}, {}});
      for (std::vector<Cell>& row : rows) {
        if (row.front() == Cell("ok")) continue;
        row.insert(row.begin(), to_string(problem));
        table.rows.push_back(std::move(row));
      }
    }
  }
  show_progress(cases.size(), cases.size());
  if (!table.rows.empty()) table.failure = concat(table.rows.size(), " checks failed");
  if (plans == 0) table.failure = "no solver can run any of the problems";
  if (table.failure.empty()) table.rows.push_back({"all", "ok", {}, {}, concat(plans, " plans")});
  return table;
}

Table bench(const Problem& problem, const Target& target) {
  Table table{.columns = {"time_us", "floor_us", "workspace", "recipe"}};
  const double floor = floor_seconds(problem, target);
  const Testbed testbed(problem, target.device, target.context);
  for_each_plan(problem, target, [&](const Plan& plan) {
    table.rows.push_back({kMicroseconds * testbed.time(plan).seconds, kMicroseconds * floor,
                          static_cast<double>(plan.workspace_size()), plan.recipe()});
  });
  std::sort(table.rows.begin(), table.rows.end());
  if (table.rows.empty()) table.failure = kNoSolver;
  return table;
}

Table tune(std::span<const Problem> problems, const Target& target) {
  Table table{.columns = {"recipe", "tf32", "problem"}};
  require_cache_folder();
  backend_of(target.device);
  for (std::size_t done = 0; done < problems.size(); ++done) {
    show_progress(done, problems.size());
    const Problem& problem = problems[done];
    for (const Policy& policy : policies_for(problem, target.policy)) {
      Cell recipe;
      try {
        recipe = tune_one(problem, policy, target);
      } catch (const Error& error) {
        warn(error.what());
        table.failure = "some problems could not be tuned";
      }
      table.rows.push_back({recipe, policy.math.tf32 ? "allowed" : "off", to_string(problem)});
    }
  }
  show_progress(problems.size(), problems.size());
  return table;
}

}  // namespace faltung::cli
