// The planner: which way of choosing serves a problem now, and what is kept of the choice.
#include "faltung/planner.hpp"

#include <algorithm>
#include <future>

#include "core/backend.hpp"
#include "core/fork.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "plan/choose.hpp"
#include "plan/contest.hpp"
#include "plan/lru_cache.hpp"
#include "plan/offers.hpp"
#include "plan/patience.hpp"
#include "plan/proof.hpp"
#include "plan/stand_in.hpp"
#include "plan/store.hpp"

namespace faltung {
namespace {

/// A problem on its way to a plan. It has either the plan, or a contest that finds it.
struct Draft {
  Key key;
  std::optional<Setting> setting;  ///< Nothing if its plan is chosen by estimate.
  PlanPointer plan;
  Scrutiny scrutiny = Scrutiny::full;
  std::vector<Explanation> offers;
  std::optional<Contest> contest;
  Stopwatch stopwatch;
};

Setting setting_of(std::span<const Solver> solvers, const Key& key, const Context& context) {
  const auto& [problem, device, policy, threads] = key;
  std::vector<std::string> field;
  for (const Solver& solver : solvers) {
    if (solver.kind == Solver::Kind::adapter) continue;
    if (!reason_not_to_ask(solver, problem, device, policy).empty()) continue;
    try {
      const std::string library = solver.library ? concat(" (", solver.library(), ')') : "";
      field.push_back(concat(solver.name, '/', solver.revision, library));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without its library it takes no part.
    }
  }
  Math math = policy.math;
  math.tf32 = math.tf32 && problem.dtype == DType::f32;
  return {backend_of(device).description(context), join(field, ", "), math, policy.max_workspace};
}

/// The setting, and those that allow more shortcuts. A kernel that won a race there, and takes none
/// of them, would win here too.
std::vector<Setting> as_lenient_as(const Setting& setting) {
  std::vector<Setting> settings;
  for (const Math math : {Math{false, false}, {false, true}, {true, false}, {true, true}}) {
    if ((setting.math.tf32 && !math.tf32) || (setting.math.transforms && !math.transforms))
      continue;
    settings.emplace_back(setting).math = math;
  }
  return settings;
}

[[noreturn]] void fail(const Key& key, const std::vector<Explanation>& offers) {
  std::string message =
      concat("no solver can run \"", to_string(key.problem), "\" on ", to_string(key.device), ':');
  for (const auto& [solver, offer] : offers) {
    message += concat("\n  ", solver, ": ",
                      offer.candidates.empty()
                          ? offer.refusal
                          : concat("no candidate could be built within a workspace of ",
                                   key.policy.max_workspace, " bytes"));
  }
  throw UnsupportedError(message);
}

}  // namespace

struct Planner::State {
  [[nodiscard]] Draft begin(const Key& key, const Context& context) const {
    Draft draft{.key = key};
    if (key.measures()) draft.setting = setting_of(solvers, key, context);
    return draft;
  }

  /// Does all that leaves the device and the caller's context alone, and so may run on any thread.
  void build(Draft& draft, Interrupt& interrupt) {
    const Key& key = draft.key;
    if (draft.setting) recall(draft, *draft.setting);
    if (draft.plan) return;
    draft.offers = gather_offers(solvers, key.problem, key.device, key.policy);
    if (!draft.setting) {
      draft.plan = choose_by_estimate(ranked(draft.offers), key);
      return;
    }
    Key timed = key;
    timed.problem = stand_in_for(key.problem);
    draft.contest.emplace(
        ranked(timed == key ? draft.offers
                            : gather_offers(solvers, timed.problem, key.device, key.policy)),
        timed, interrupt);
  }

  /// Ends the contest, if there is one, and keeps the result.
  PlanPointer settle(Draft& draft, const Context& context, Interrupt& interrupt) {
    auto& [key, setting, plan, scrutiny, offers, contest, stopwatch] = draft;
    std::optional<Tuning> tuning;
    if (contest && setting) {
      const auto [winner, standby] = contest->hold_second_heat(context);
      if (winner) {
        tuning = {*setting, key.policy.search, key.problem, winner->recipe(), standby};
        plan = winner->problem() == key.problem
                   ? winner
                   : choose_by_borrowing(*tuning, solvers, key, /*in_haste=*/false);
      }
      if (!plan) plan = choose_by_estimate(ranked(offers), key);
    }
    if (!plan) fail(key, offers);
    if (!backend_of(key.device).proven()) {
      plan = choose_by_proof(plan, solvers, key, scrutiny, context, interrupt);
    }
    if (tuning) {
      tuning->recipe = plan->recipe();
      store.add(*tuning);
    }
    if (logging()) {
      log(concat(to_string(key.problem), "  # ", plan->recipe(), ", planned in ",
                 1e3 * stopwatch.seconds(), " ms"));
    }
    return plans.insert(key, plan);
  }

  /// Gives the draft the plan that an earlier race points to, if there is one.
  void recall(Draft& draft, const Setting& setting) {
    const Key& key = draft.key;
    const std::optional<Tuning> tuning = store.find(setting, key.problem, key.policy.search);
    if (tuning && tuning->problem == key.problem) {
      draft.plan = choose_as_before(tuning->recipe, solvers, key);
    } else if (tuning) {
      const Stopwatch stopwatch;
      const bool in_haste = !patience.suffices_for_borrowing(tuning->problem);
      draft.plan = choose_by_borrowing(*tuning, solvers, key, in_haste);
      if (draft.plan) draft.scrutiny = Scrutiny::brief;
      patience.spend(stopwatch.seconds());
    } else {
      draft.plan = as_on_disk(key, setting);
    }
  }

  /// The plan that the folder has for this very problem, or null.
  [[nodiscard]] PlanPointer as_on_disk(const Key& key, const Setting& setting) const {
    for (const Setting& each : as_lenient_as(setting)) {
      const std::optional<Tuning> tuning = store.on_disk(each, key.problem, key.policy.search);
      if (!tuning) continue;
      if (PlanPointer plan = choose_as_before(tuning->recipe, solvers, key)) return plan;
    }
    return nullptr;
  }

  /// While a graph is being captured nothing can be timed, and a vendor's first call can break the
  /// capture. So this takes an own kernel, stored or estimated, unless bits are to be fixed or the
  /// policy leaves none. The plan is not kept under the caller's key, so that a later call tunes.
  PlanPointer plan_in_capture(const Key& asked, const Context& context, Interrupt& interrupt) {
    Key key = asked;
    if (key.policy.vendor && !key.policy.deterministic) {
      key.policy.vendor = false;
      key.policy.vendor =
          ranked(gather_offers(solvers, key.problem, key.device, key.policy)).empty();
    }
    if (asked.measures() && backend_of(key.device).proven()) {
      Draft stored{.key = key};
      recall(stored, setting_of(solvers, asked, context));
      if (stored.plan) return stored.plan;
    }
    key.policy.search = Search::estimate;
    if (auto cached = plans.find(key)) return *cached;
    Draft draft = begin(key, context);
    build(draft, interrupt);
    return settle(draft, context, interrupt);
  }

  const std::vector<Solver> solvers;
  LruCache<Key, PlanPointer, KeyHash> plans;
  TuningStore store;
  Patience patience;
};

Planner::Planner(std::vector<Solver> solvers, std::size_t capacity,
                 const std::filesystem::path& folder)
    : state_(new State{std::move(solvers),
                       decltype(State::plans)(capacity),
                       {folder, capacity},
                       Patience(capacity)}) {}

Planner::~Planner() = default;

Planner& Planner::global() {
  // Never destroyed: at exit, the GPU libraries that its plans refer to may be gone already.
  return made_once([] { return Planner(default_solvers(), kDefaultCapacity, cache_folder()); });
}

PlanPointer Planner::plan(const Problem& problem, Device device, const Policy& policy,
                          const Context& context) {
  return plan(std::span(&problem, 1), device, policy, context).front();
}

std::vector<PlanPointer> Planner::plan(std::span<const Problem> problems, Device device,
                                       const Policy& policy, const Context& context) {
  std::vector<PlanPointer> plans;
  std::optional<Interrupt> interrupt;  // Made only if a plan is missing.
  std::vector<Draft> drafts;
  for (const Problem& problem : problems) {
    const Key key = Key::of(problem, device, policy, context.threads);
    if (auto cached = state_->plans.find(key)) {
      plans.push_back(*std::move(cached));
      continue;
    }
    if (!interrupt) interrupt.emplace(context);
    if (!backend_of(device).can_time(context)) {
      plans.push_back(state_->plan_in_capture(key, context, *interrupt));
    } else {
      plans.emplace_back();
      drafts.push_back(state_->begin(key, context));
    }
  }
  if (!interrupt) return plans;

  std::vector<std::future<void>> builds;
  for (Draft& draft : drafts) {
    const auto where = builds.empty() ? std::launch::deferred : std::launch::async;
    builds.push_back(
        std::async(where, &State::build, state_.get(), std::ref(draft), std::ref(*interrupt)));
  }
  for (std::future<void>& build : builds) interrupt->await(build);
  for (Draft& draft : drafts) {
    if (draft.contest) draft.contest->hold_first_heat(context);
  }

  auto draft = drafts.begin();
  for (PlanPointer& plan : plans) {
    if (!plan) plan = state_->settle(*draft++, context, *interrupt);
  }
  return plans;
}

std::vector<Explanation> Planner::explain(const Problem& problem, Device device,
                                          const Policy& policy) const {
  return gather_offers(state_->solvers, canonical(problem), device, policy);
}

bool Planner::has_stored(const Problem& problem, Device device, const Policy& policy,
                         const Context& context) const {
  const Key key = Key::of(problem, device, policy, context.threads);
  return key.measures() && state_->as_on_disk(key, setting_of(state_->solvers, key, context));
}

std::size_t Planner::cached_plans() const { return state_->plans.size(); }

void Planner::clear() {
  state_->plans.clear();
  state_->store.clear();
  state_->patience.clear();
}

}  // namespace faltung
