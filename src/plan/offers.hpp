// Asking the solvers, and holding their answers against the policy.
#pragma once

#include <span>
#include <vector>

#include "faltung/error.hpp"
#include "faltung/planner.hpp"

namespace faltung {

/// Throws ArgumentError if one of a policy's comma-separated patterns matches none of the solvers.
void check_solver_patterns(std::span<const Solver> solvers, const std::string& patterns);

/// Logs what a solver threw. Unless that is a refusal or a lack of memory, it is a fault of
/// faltung's own, and costs one warning for each solver.
void report_failure(const std::string& solver, const Problem& problem, const Error& error);

/// What rules a solver out before it is asked, or nothing.
std::string reason_not_to_ask(const Solver& solver, const Problem& problem, Device device,
                              const Policy& policy);

/// Every solver's answer to a canonical problem, with full recipes and traits. For `favourite`, see
/// Request.
std::vector<Explanation> gather_offers(std::span<const Solver> solvers, const Problem& problem,
                                       Device device, const Policy& policy,
                                       const std::string& favourite = {});

/// All the candidates in these answers, cheapest first. Ties keep the solvers' order.
std::vector<Candidate> ranked(const std::vector<Explanation>& offers);

/// A recipe's chain of adapters and its solver, without the solver's options.
inline std::string route_of(const std::string& recipe) {
  return recipe.substr(0, recipe.find('['));
}

/// What the solver wrote.
inline std::string options_of(const std::string& recipe) {
  const std::size_t open = recipe.find('[');
  return open == std::string::npos ? "" : recipe.substr(open + 1, recipe.rfind(']') - open - 1);
}

}  // namespace faltung
