#include "planner/store/validity.hpp"

#include <algorithm>

#include "backends/backend.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// Such as "cuda.cudnn/1 (cuDNN 9.19.0)". Empty for a solver that can take no part in the race.
std::string version_of(const Solver& solver, const PlanKey& key) try {
  if (solver.kind == Solver::Kind::adapter ||
      !refusal_before_asking(solver, key.problem, key.device, key.policy).empty()) {
    return {};
  }
  return concat(solver.name, '/', solver.revision,
                solver.library ? concat(" (", solver.library(), ')') : "");
} catch (const Error&) {  // Its library is missing.
  return {};
}

/// What all patch releases have in common: up to the second dot of the library's version.
std::string_view without_patch(std::string_view version) {
  const std::size_t first = version.find('.', version.find('('));
  const std::size_t second = first == std::string_view::npos ? first : version.find('.', first + 1);
  return second == std::string_view::npos ? version : version.substr(0, second + 1);
}

}  // namespace

TuningKey tuning_key_of(std::span<const Solver> solvers, const PlanKey& key,
                        const Context& context) {
  std::vector<std::string> versions;
  for (const Solver& solver : solvers) versions.push_back(version_of(solver, key));
  std::erase(versions, "");
  Math math = key.policy.math;
  math.tf32 = math.tf32 && key.problem.dtype == DType::f32;
  return {backend_of(key.device).description(context), join(versions, ", "), math,
          key.policy.max_workspace};
}

std::vector<TuningKey> related_keys(const TuningKey& tuning_key, std::vector<std::string> lists) {
  std::erase(lists, tuning_key.solvers);
  lists.insert(lists.begin(), tuning_key.solvers);
  std::vector<TuningKey> keys;
  for (const std::string& solvers : lists) {
    for (const Math math : {Math{false, false}, {false, true}, {true, false}, {true, true}}) {
      if (math.tf32 < tuning_key.math.tf32 || math.transforms < tuning_key.math.transforms)
        continue;
      keys.push_back({tuning_key.device, solvers, math, tuning_key.max_workspace});
    }
  }
  return keys;
}

bool has_new_rival(const TuningRecord& record, std::span<const Solver> solvers,
                   const PlanKey& key) {
  const std::string raced = ' ' + record.tuning_key.solvers;
  std::vector<std::string_view> versions = split(raced, ',');
  for (std::string_view& version : versions) version = without_patch(version);

  // The newcomers, and whatever can help them to take the problem.
  std::vector<Solver> asked;
  bool any_is_new = false;
  for (const Solver& solver : solvers) {
    const std::string version = version_of(solver, key);
    const bool is_new =
        !version.empty() && std::ranges::count(versions, without_patch(' ' + version)) == 0;
    any_is_new |= is_new;
    if (is_new || solver.kind == Solver::Kind::adapter || solver.kind == Solver::Kind::empty) {
      asked.push_back(solver);
    }
  }
  return any_is_new && !ranked(gather_offers(asked, key.problem, key.device, key.policy)).empty();
}

}  // namespace faltung
