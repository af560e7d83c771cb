// For adapters that run several problems, one after another.
#pragma once

#include <functional>
#include <vector>

#include "backends/backend.hpp"

namespace faltung {

struct Stage {
  std::vector<Candidate> candidates;  ///< Cheapest first.
  /// Its operands, from the adapter's own and the start of the workspace.
  std::function<Operands(const Operands&, std::byte* workspace)> operands;
};

/// A candidate for each of the leading stage's, with a companion for it in every other stage. The
/// workspace starts with `own_bytes` for what the stages hand on.
Offer offer_stages(const Request& request, const std::vector<Stage>& stages, std::size_t leading,
                   std::size_t own_bytes = 0);

/// The same recipe if it is there, or else the cheapest of the same solver and traits. May be null.
const Candidate* counterpart(const Candidate& model, const std::vector<Candidate>& candidates);

/// The one candidate of a stage that gathers.
Candidate gathering(const Gather& gather, Device device);

/// The room that a dense operand takes in a workspace.
inline std::size_t room_for(const Problem& problem, Operand operand) {
  return round_up(view(problem, operand).elements() * size_of(problem.dtype), 256);
}

}  // namespace faltung
