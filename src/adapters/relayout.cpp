// The relayout adapter. Operands that are not dense and aligned in the child's order get a place in
// the workspace: inputs are copied in, and the output is copied back.
#include <algorithm>
#include <vector>

#include "adapters/adapters.hpp"
#include "core/backend.hpp"
#include "core/shape.hpp"

namespace faltung {
namespace {

/// What starting a copy costs, in seconds.
constexpr double kCopyLatency = 3e-6;

struct Staging {
  Operand operand;
  std::size_t offset = 0;  ///< In the workspace.
  CopyFunction copy_in;    ///< Empty for an output that is overwritten.
  CopyFunction copy_out;   ///< Empty for an input.
};

Problem in_dense_layout(Problem problem, Channels channels) {
  for (const Operand operand : kOperands) {
    member(problem, operand) = dense_layout(problem, operand, channels);
  }
  return problem;
}

std::size_t staged_bytes(const Problem& outer, const Problem& inner, Operand operand) {
  if (member(outer, operand) == member(inner, operand)) return 0;
  return round_up(view(outer, operand).elements() * size_of(outer.dtype), 256);
}

double copy_cost(const Problem& outer, const Problem& inner, const Backend& backend) {
  double seconds = 0;
  for (const Operand operand : kOperands) {
    if (member(outer, operand) == member(inner, operand)) continue;
    const int copies = operand == written(outer) && outer.accumulate ? 2 : 1;
    const double bytes =
        static_cast<double>(view(outer, operand).elements()) * size_of(outer.dtype);
    seconds += copies * (kCopyLatency + 2 * bytes / backend.bandwidth());
  }
  return seconds;
}

Executable wrap(Executable child, const Problem& outer, const Problem& inner, Backend& backend) {
  std::vector<Staging> stagings;
  std::size_t used = 0;
  for (const Operand operand : kOperands) {
    const Layout& given = member(outer, operand);
    const Layout& dense = member(inner, operand);
    if (given == dense) continue;
    const View shape = view(outer, operand);
    Staging& staging = stagings.emplace_back(Staging{.operand = operand, .offset = used});
    if (operand != written(outer) || outer.accumulate) {
      staging.copy_in = backend.build_copy({outer.dtype, shape.sizes, given, dense});
    }
    if (operand == written(outer)) {
      staging.copy_out = backend.build_copy({outer.dtype, shape.sizes, dense, given});
    }
    used += staged_bytes(outer, inner, operand);
  }

  const auto run = [stagings, used, run_child = std::move(child.run)](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    Operands staged = operands;
    for (const auto& [operand, offset, copy_in, copy_out] : stagings) {
      member(staged, operand) = workspace + offset;
      if (copy_in) copy_in(member(operands, operand), workspace + offset, context);
    }
    run_child(staged, workspace + used, context);
    for (const auto& [operand, offset, copy_in, copy_out] : stagings) {
      if (copy_out) copy_out(workspace + offset, member(operands, operand), context);
    }
  };
  return {run, used + child.workspace_size};
}

}  // namespace

Offer offer_relayout(const Request& request) {
  const Problem& outer = request.problem;
  Backend& backend = backend_of(request.device);
  Offer offer = Offer::decline("no solver takes the problem in another layout");
  std::vector<Problem> seen{outer};
  for (const Channels channels : {Channels::last, Channels::first}) {
    const Problem inner = in_dense_layout(outer, channels);
    if (std::find(seen.begin(), seen.end(), inner) != seen.end()) continue;
    seen.push_back(inner);
    std::size_t bytes = 0;
    for (const Operand operand : kOperands) bytes += staged_bytes(outer, inner, operand);
    if (bytes > request.max_workspace) {
      offer.refusal = "its copies would not fit in the workspace";
      continue;
    }
    const double cost = copy_cost(outer, inner, backend);
    for (Candidate candidate : request.candidates_for(inner)) {
      if (channels == Channels::first) candidate.recipe.insert(0, "first, ");
      candidate.cost += cost;
      candidate.build = [outer, inner, &backend, build_child = std::move(candidate.build)] {
        std::optional<Executable> child = build_child();
        return child ? std::optional(wrap(std::move(*child), outer, inner, backend)) : child;
      };
      offer.candidates.push_back(std::move(candidate));
    }
  }
  return offer;
}

}  // namespace faltung
