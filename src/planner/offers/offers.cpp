#include "planner/offers/offers.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>

#include "problem/accuracy.hpp"
#include "problem/features.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

std::vector<std::string> list_of(std::string patterns) {
  std::erase(patterns, ' ');
  std::vector<std::string> list;
  for (const std::string_view pattern : split(patterns, ',')) {
    if (!pattern.empty()) list.emplace_back(pattern);
  }
  return list;
}

bool matches(const std::string& pattern, const Solver& solver) {
  return fnmatch(pattern.c_str(), solver.name.c_str(), 0) == 0;
}

bool passes_filter(const Solver& solver, const std::string& patterns) {
  const std::vector<std::string> list = list_of(patterns);
  return list.empty() ||
         std::ranges::any_of(list, [&](const std::string& each) { return matches(each, solver); });
}

/// Why the policy forbids these traits, or nothing.
std::string_view policy_refusal(const Traits& traits, const Policy& policy) {
  if (policy.deterministic && !traits.deterministic) return "the policy asks for determinism";
  if (traits.tf32 && !policy.math.tf32) return "the policy does not allow TF32";
  if (traits.transform && !policy.math.transforms) return "the policy does not allow transforms";
  return {};
}

class OfferCollector {
 public:
  OfferCollector(std::span<const Solver> solvers, Device device, const Policy& policy,
                 const Wish& wish)
      : solvers_(solvers), device_(device), policy_(policy), wish_(wish) {}

  /// Adapters before `first_adapter` are not asked. An adapter's children so come only from the
  /// adapters after it, which ends the recursion and yields each chain in one order.
  [[nodiscard]] std::vector<Explanation> ask_all(const Problem& problem,
                                                 std::size_t first_adapter) const {
    std::vector<std::size_t> rows(solvers_.size());
    std::iota(rows.begin(), rows.end(), 0);
    const auto is_adapter = [&](std::size_t row) {
      return solvers_[row].kind == Solver::Kind::adapter;
    };
    // In haste the first offer is taken. A later adapter's has fewer others inside it.
    if (wish_.in_haste) std::reverse(std::ranges::find_if(rows, is_adapter), rows.end());

    std::vector<Explanation> answers;
    for (const std::size_t row : rows) {
      if (is_adapter(row) && row < first_adapter) continue;
      const Solver& solver = solvers_[row];
      const std::string refusal = refusal_before_asking(solver, problem, device_, policy_);
      answers.push_back(
          {solver.name, refusal.empty() ? ask(row, problem) : Offer::decline(refusal)});
      if (wish_.in_haste && !answers.back().offer.candidates.empty()) break;
    }
    return answers;
  }

 private:
  [[nodiscard]] Offer ask(std::size_t row, const Problem& problem) const {
    const Solver& solver = solvers_[row];
    // These are not in refusal_before_asking, since the solver may still serve behind an adapter.
    for (const auto& [feature, name, is_in] : kFeatures) {
      if (is_in(problem) && std::ranges::count(solver.supports, feature) == 0) {
        return Offer::decline(concat("it does not support ", name));
      }
    }
    if (const int64_t most = most_terms_for_vendors(problem.dtype);
        solver.kind == Solver::Kind::vendor && most_terms(problem) > most) {
      return Offer::decline(concat("a vendor's sum of over ", most, " products may be inaccurate"));
    }
    if (solver.kind != Solver::Kind::adapter && !is_aligned(problem)) {
      return Offer::decline("an address is not aligned to its elements");
    }
    const auto candidates_for = [&](const Problem& child) {
      return ranked(ask_all(canonical(child), row + 1));
    };
    const auto allows = [&](const Traits& traits) {
      return policy_refusal(traits, policy_).empty();
    };
    Offer offer;
    try {
      offer = solver.offer({problem, device_, candidates_for, policy_.max_workspace, wish_.recipe,
                            allows, wish_.in_haste, policy_.search == Search::exhaustive});
    } catch (const Error& error) {
      report_failure(solver.name, problem, error);
      return Offer::decline(error.what());
    }
    for (Candidate& candidate : offer.candidates) label(candidate, solver);
    std::erase_if(offer.candidates, [&](const Candidate& candidate) {
      const std::string_view reason = policy_refusal(candidate.traits, policy_);
      if (!reason.empty()) offer.refusal = reason;
      return !reason.empty();
    });
    if (!offer.candidates.empty()) offer.refusal.clear();
    return offer;
  }

  static void label(Candidate& candidate, const Solver& solver) {
    if (solver.kind == Solver::Kind::adapter) {
      candidate.recipe = concat(solver.name, '(', candidate.recipe, ')');
      candidate.variants = nullptr;  // They would be the child's.
      return;
    }
    if (candidate.variants) {
      candidate.variants = [unlabelled = std::move(candidate.variants), solver] {
        std::vector<Candidate> variants = unlabelled();
        for (Candidate& variant : variants) label(variant, solver);
        return variants;
      };
    }
    candidate.recipe =
        candidate.recipe.empty() ? solver.name : concat(solver.name, '[', candidate.recipe, ']');
    candidate.solver = solver.name;
    candidate.traits.vendor = solver.kind == Solver::Kind::vendor;
  }

  std::span<const Solver> solvers_;
  Device device_;
  const Policy& policy_;
  const Wish& wish_;
};

}  // namespace

void check_solver_patterns(std::span<const Solver> solvers, const std::string& patterns) {
  for (const std::string& pattern : list_of(patterns)) {
    if (std::ranges::none_of(solvers, [&](const Solver& each) { return matches(pattern, each); })) {
      reject("solvers", "patterns that each match a name in `faltung info`",
             concat('"', pattern, '"'));
    }
  }
}

void report_failure(const std::string& solver, const Problem& problem, const Error& error) {
  if (dynamic_cast<const UnsupportedError*>(&error) == nullptr &&
      dynamic_cast<const OutOfMemoryError*>(&error) == nullptr) {
    warn_once(solver, concat("skipping ", solver, " where it fails, first on \"",
                             to_string(problem), "\": ", error.what()));
  }
  log(concat("#   skipped  ", solver, ": ", split(error.what(), '\n').front()));
}

std::string refusal_before_asking(const Solver& solver, const Problem& problem, Device device,
                                  const Policy& policy) {
  using Kind = Solver::Kind;
  if (solver.device && *solver.device != device.kind) return "it runs on another kind of device";
  // Even an empty problem may need aligned copies of what it does have, an epilogue, a history,
  // moments or a prologue.
  if (solver.kind == Kind::adapter &&
      (!is_aligned(problem) || has_epilogue(problem) || has_sequences(problem) ||
       has_moments(problem) || has_prologue(problem))) {
    return {};
  }
  if (is_empty(problem) != (solver.kind == Kind::empty)) {
    return is_empty(problem) ? "the problem is empty" : "the problem is not empty";
  }
  if (solver.kind == Kind::vendor && !policy.vendor) return "the policy allows no vendor code";
  if ((solver.kind == Kind::own || solver.kind == Kind::vendor) &&
      !passes_filter(solver, policy.solvers)) {
    return concat("the policy allows only \"", policy.solvers, '"');
  }
  return {};
}

std::vector<Explanation> gather_offers(std::span<const Solver> solvers, const Problem& problem,
                                       Device device, const Policy& policy, const Wish& wish) {
  return OfferCollector(solvers, device, policy, wish).ask_all(problem, 0);
}

std::vector<Candidate> ranked(const std::vector<Explanation>& offers) {
  std::vector<Candidate> all;
  for (const Explanation& answer : offers) {
    all.insert(all.end(), answer.offer.candidates.begin(), answer.offer.candidates.end());
  }
  std::stable_sort(all.begin(), all.end(),
                   [](const Candidate& a, const Candidate& b) { return a.cost < b.cost; });
  return all;
}

}  // namespace faltung
