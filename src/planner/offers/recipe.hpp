// A recipe names one candidate: its adapters, its solver, and that solver's options, as in
// "relayout(cuda.cudnn[engine=7])".
#pragma once

#include <string>

namespace faltung {

/// A recipe's chain of adapters and its solver, without the solver's options.
inline std::string solver_chain(const std::string& recipe) {
  return recipe.substr(0, recipe.find('['));
}

/// What the solver wrote.
inline std::string options_of(const std::string& recipe) {
  const std::size_t open = recipe.find('[');
  return open == std::string::npos ? "" : recipe.substr(open + 1, recipe.rfind(']') - open - 1);
}

}  // namespace faltung
