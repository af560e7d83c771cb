#include "adapters/staging.hpp"

#include <algorithm>

#include "backends/backend.hpp"
#include "problem/shape.hpp"

namespace faltung {
namespace {

/// What starting a copy costs, in seconds.
constexpr double kCopyLatency = 3e-6;

/// One tensor that is copied.
struct Staged {
  void* Operands::* tensor;
  Copy in;  ///< From the caller's layout to the child's.
  bool read;
  bool written;

  [[nodiscard]] int64_t bytes() const { return View{in.sizes}.elements() * size_of(in.dtype); }
  [[nodiscard]] std::size_t room() const { return round_up(bytes(), 256); }
};

Layout bias_layout(const Problem& problem) {
  return {.channel = problem.bias_stride,
          .alignment = std::min(problem.bias_alignment, size_of(problem.dtype))};
}

std::vector<Staged> staged_tensors(const Problem& outer, const Problem& inner) {
  std::vector<Staged> staged;
  const auto add = [&](void* Operands::* tensor, const View& shape, const Layout& given,
                       const Layout& wanted, bool written) {
    if (given == wanted) return;
    staged.push_back(
        {tensor, {outer.dtype, shape.sizes, given, wanted}, !written || outer.accumulate, written});
  };
  add(&Operands::x, view(outer, Operand::x), outer.x, inner.x, outer.pass == Pass::data);
  add(&Operands::w, view(outer, Operand::w), outer.w, inner.w, outer.pass == Pass::weight);
  add(&Operands::y, view(outer, Operand::y), outer.y, inner.y, outer.pass == Pass::forward);
  add(&Operands::bias, bias_view(outer), bias_layout(outer), bias_layout(inner),
      outer.pass == Pass::weight);
  return staged;
}

Executable wrap(Executable child, const std::vector<Staged>& staged, Backend& backend) {
  struct Port {
    void* Operands::* tensor;
    std::size_t offset;     ///< In the workspace.
    CopyFunction copy_in;   ///< Empty for an output that is overwritten.
    CopyFunction copy_out;  ///< Empty for an input.
  };
  std::vector<Port> ports;
  std::size_t used = 0;
  for (const Staged& each : staged) {
    const auto& [dtype, sizes, given, wanted] = each.in;
    Port& port = ports.emplace_back(Port{.tensor = each.tensor, .offset = used});
    if (each.read) port.copy_in = backend.build_copy(each.in);
    if (each.written) port.copy_out = backend.build_copy({dtype, sizes, wanted, given});
    used += each.room();
  }

  const auto run = [ports, used, run_child = std::move(child.run)](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    Operands inner = operands;
    for (const auto& [tensor, offset, copy_in, copy_out] : ports) {
      inner.*tensor = workspace + offset;
      if (copy_in) copy_in(operands.*tensor, workspace + offset, context);
    }
    run_child(inner, workspace + used, context);
    for (const auto& [tensor, offset, copy_in, copy_out] : ports) {
      if (copy_out) copy_out(workspace + offset, operands.*tensor, context);
    }
  };
  return {run, used + child.workspace_size};
}

}  // namespace

Offer offer_staged(const Request& request, const Problem& inner) {
  Backend& backend = backend_of(request.device);
  const std::vector<Staged> staged = staged_tensors(request.problem, inner);
  std::size_t room = 0;
  double seconds = 0;
  for (const Staged& each : staged) {
    room += each.room();
    const int copies = each.read && each.written ? 2 : 1;
    seconds +=
        copies * (kCopyLatency + 2 * static_cast<double>(each.bytes()) / backend.bandwidth());
  }
  if (room > request.max_workspace)
    return Offer::decline("its copies would not fit in the workspace");

  Offer offer{request.candidates_for(inner), "no solver takes the problem in another layout"};
  for (Candidate& candidate : offer.candidates) {
    candidate.cost += seconds;
    candidate.build = [staged, &backend, build_child = std::move(candidate.build)] {
      std::optional<Executable> child = build_child();
      return child ? std::optional(wrap(std::move(*child), staged, backend)) : child;
    };
  }
  return offer;
}

}  // namespace faltung
