// Asking the solvers, and holding their answers against the policy.
#pragma once

#include <span>
#include <vector>

#include "faltung/error.hpp"
#include "faltung/planner.hpp"
#include "planner/offers/recipe.hpp"

namespace faltung {

/// Throws ArgumentError if one of a policy's comma-separated patterns matches none of the solvers.
void check_solver_patterns(std::span<const Solver> solvers, const std::string& patterns);

/// Logs what a solver threw. Unless that is a refusal or a lack of memory, it is a fault of
/// faltung's own, and costs one warning for each solver.
void report_failure(const std::string& solver, const Problem& problem, const Error& error);

/// What rules a solver out before it is asked, or nothing.
std::string refusal_before_asking(const Solver& solver, const Problem& problem, Device device,
                                  const Policy& policy);

/// What narrows a search: Request's `wanted_recipe` and `in_haste`.
struct Wish {
  std::string recipe;
  bool in_haste = false;  ///< No solver is asked after the first that offers something.
};

/// Every solver's answer to a canonical problem, with full recipes and traits.
std::vector<Explanation> gather_offers(std::span<const Solver> solvers, const Problem& problem,
                                       Device device, const Policy& policy, const Wish& wish = {});

/// All the candidates in these answers, cheapest first. Ties keep the solvers' order.
std::vector<Candidate> ranked(const std::vector<Explanation>& offers);

}  // namespace faltung
