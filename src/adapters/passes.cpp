// The adapter for the backward pass. A forward pass writes the activation's input to the workspace,
// a norm without statistics turns that into its gradient, and the data and weight passes read it.
// Without an activation they read y.
#include "adapters/adapters.hpp"
#include "adapters/stages.hpp"
#include "problem/backward.hpp"

namespace faltung {
namespace {

/// The workspace holds z, and after it dz. Both are dense in y's order.
class Passes {
 public:
  explicit Passes(const Request& request)
      : request_(request), outer_(request.problem), inner_(outer_) {
    if (outer_.activation) inner_.y = dense_layout(outer_, Operand::y, order_);
  }

  [[nodiscard]] Offer offer() const {
    std::vector<Stage> stages;
    if (outer_.activation) stages = {forward(), slope()};
    if (outer_.dx) stages.push_back(on_dz(data_pass_of(inner_), data_operands_of));
    if (outer_.dw || outer_.db) stages.push_back(on_dz(weight_pass_of(inner_), weight_operands_of));
    return offer_stages(request_, stages, stages.size() - 1, 2 * room_);
  }

 private:
  [[nodiscard]] Stage forward() const {
    Problem problem = inner_;
    problem.pass = Pass::forward;
    problem.activation = {};
    problem.dx = problem.dw = problem.db = problem.dhistory = std::nullopt;
    return {request_.candidates_for(problem), [](Operands operands, std::byte* workspace) {
              operands.y = workspace;
              return operands;
            }};
  }

  /// Its x is z, its w is dy and its y is dz. A dy that is not dense is first copied to dz's place.
  [[nodiscard]] Stage slope() const {
    using enum NormOperand;
    const View::Extents sizes = view(outer_, Operand::y).sizes;
    const Norm norm{.backward = true,
                    .dtype = outer_.dtype,
                    .order = order_,
                    .batch = sizes[0],
                    .channels = sizes[1],
                    .positions = sizes[2] * sizes[3] * sizes[4],
                    .activation = outer_.activation,
                    .operands = bit(x) | bit(dy) | bit(dx)};
    Backend& backend = backend_of(request_.device);
    const NormCandidate pass = backend.offer_norm(norm);
    const Copy copy{outer_.dtype, sizes, outer_.y, inner_.y};
    const auto build = [&backend, pass, copy] {
      const CopyFunction copy_in = copy.from == copy.to ? nullptr : backend.build_copy(copy);
      const auto run = [copy_in, finish = pass.build()](
                           const Operands& operands, std::byte* workspace, const Context& context) {
        if (copy_in) copy_in(operands.w, operands.y, context);
        NormOperands each;
        each[x] = operands.x;
        each[dy] = copy_in ? operands.y : operands.w;
        each[dx] = operands.y;
        finish(each, workspace, context);
      };
      return Executable{run, pass.workspace_size};
    };
    return {{{.cost = kPassLatency + 3 * static_cast<double>(room_) / backend.bandwidth(),
              .build = build}},
            [room = room_](const Operands& outer, std::byte* workspace) {
              return Operands{.x = workspace, .w = outer.y, .y = workspace + room};
            }};
  }

  [[nodiscard]] Stage on_dz(const Problem& problem,
                            Operands (*operands_of)(const Operands&)) const {
    return {request_.candidates_for(problem),
            [operands_of, room = room_](Operands outer, std::byte* workspace) {
              if (room > 0) outer.y = workspace + room;
              return operands_of(outer);
            }};
  }

  const Request& request_;
  const Problem& outer_;
  Problem inner_;  // With dz in the place of y.
  Channels order_ = nearest_order(outer_, Operand::y);
  std::size_t room_ = outer_.activation ? room_for(outer_, Operand::y) : 0;
};

}  // namespace

Offer offer_passes(const Request& request) {
  if (request.problem.pass != Pass::backward) return Offer::decline("the problem is a single pass");
  if (!has_elements(request.problem, Operand::y)) return Offer::decline("y is empty");
  return Passes(request).offer();
}

}  // namespace faltung
