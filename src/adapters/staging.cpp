#include "adapters/staging.hpp"

#include <algorithm>

#include "adapters/adapters.hpp"
#include "adapters/margins.hpp"
#include "adapters/stages.hpp"

namespace faltung {
namespace {

/// One copy. Each of its sides lies in a tensor of the caller's, or else in the workspace.
struct Move {
  PlacedCopy placed;
  std::optional<Operand> from;
  std::optional<Operand> to;
  CopyFunction run;  ///< Set when the candidate is built.
};

struct Staging {
  std::vector<std::pair<Operand, int64_t>> places;  ///< In the workspace, in bytes.
  std::vector<Move> before;
  std::vector<Move> after;
  std::size_t bytes = 0;
};

Move reversed(const Move& move, bool accumulate) {
  const auto& [copy, from, to] = move.placed;
  return {{{copy.dtype, copy.sizes, copy.to, copy.from, accumulate}, to, from}, move.to, move.from};
}

Staging staging_of(const Problem& outer, const Problem& inner) {
  Staging staging;
  for (const Operand operand : kOperands) {
    const View shape = view(inner, operand);
    const bool output = is_written(outer, operand);
    const bool adds = output && outer.accumulate && !inner.accumulate;
    const bool pads = operand == Operand::x && outer.axes != inner.axes;
    const Copy plain{outer.dtype, shape.sizes, layout_of(outer, operand),
                     layout_of(inner, operand)};
    if (shape.elements() == 0 || (plain.from == plain.to && !adds && !pads)) continue;

    const auto place = static_cast<int64_t>(staging.bytes);
    staging.places.emplace_back(operand, place);
    staging.bytes += room_for(inner, operand);
    std::vector<Move> moves;
    for (const auto& [copy, from, to] :
         pads ? padding_copies(outer, shape) : std::vector{PlacedCopy{plain}}) {
      moves.push_back(moves.empty() ? Move{{copy, from, place + to}, operand}
                                    : Move{{copy, place + from, place + to}});
    }
    if (!output || inner.accumulate) std::ranges::copy(moves, std::back_inserter(staging.before));
    for (std::size_t i = output ? moves.size() : 0; i-- > 0;) {
      staging.after.push_back(reversed(moves[i], adds || i > 0));
    }
  }
  return staging;
}

Executable wrap(Executable child, Staging staging, Backend& backend) {
  for (std::vector<Move>* moves : {&staging.before, &staging.after}) {
    for (Move& move : *moves) move.run = backend.build_copy(move.placed.copy);
  }
  const auto run = [staging, run_child = std::move(child.run)](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    const auto start_of = [&](std::optional<Operand> operand) {
      return operand ? static_cast<std::byte*>(member(operands, *operand)) : workspace;
    };
    const auto copy_all = [&](const std::vector<Move>& moves) {
      for (const auto& [placed, from, to, copy] : moves) {
        copy(start_of(from) + placed.from, start_of(to) + placed.to, context);
      }
    };
    Operands inner = operands;
    for (const auto& [operand, place] : staging.places) member(inner, operand) = workspace + place;
    copy_all(staging.before);
    run_child(inner, workspace + staging.bytes, context);
    copy_all(staging.after);
  };
  return {run, staging.bytes + child.workspace_size};
}

}  // namespace

Offer offer_staged(const Request& request, const Problem& inner) {
  Backend& backend = backend_of(request.device);
  const Staging staging = staging_of(request.problem, inner);
  if (staging.bytes > request.max_workspace) {
    return Offer::decline("its copies would not fit in the workspace");
  }
  double seconds = 0;
  for (const std::vector<Move>* moves : {&staging.before, &staging.after}) {
    for (const Move& move : *moves) {
      const int64_t bytes = View{move.placed.copy.sizes}.elements() * size_of(inner.dtype);
      seconds += kPassLatency + 2 * static_cast<double>(bytes) / backend.bandwidth();
    }
  }

  Offer offer{request.candidates_for(inner), "no solver takes the problem in another layout"};
  for (Candidate& candidate : offer.candidates) {
    candidate.cost += seconds;
    candidate.build = [staging, &backend, build_child = std::move(candidate.build)] {
      std::optional<Executable> child = build_child();
      return child ? std::optional(wrap(std::move(*child), staging, backend)) : child;
    };
  }
  return offer;
}

}  // namespace faltung
