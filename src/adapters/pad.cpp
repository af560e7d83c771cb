// The adapter for the padding modes. As a rule its child gets a copy of x that includes the
// padding.
//
// It can also work in place, as it must where that copy would not fit. The child runs with zeros
// for padding, and each margin then adds what it would have added: it is a thin problem of its own,
// whose x is a view of the real one that may run backwards, or stand still.
#include <algorithm>
#include <memory>

#include "adapters/adapters.hpp"
#include "adapters/margins.hpp"
#include "adapters/staging.hpp"
#include "problem/definition.hpp"

namespace faltung {
namespace {

constexpr std::size_t kMaxPieces = 1024;
constexpr std::size_t kMaxPiecesToRace = 64;
/// On a GPU each margin is one more launch. For a smaller problem those take longer than the copy.
constexpr double kFewestGpuBytes = 100e6;
/// Each piece rounds what it adds to. In 16 bits, more would come close to the bound on the error.
constexpr int64_t kMaxRoundings = 16;

/// Nothing if it would pass the limit on a tensor's size.
std::optional<Problem> with_padded_copy(const Problem& problem) {
  Problem inner = problem;
  Checked bytes = Checked(inner.batch) * (inner.groups * inner.in_channels) * size_of(inner.dtype);
  for (Axis& axis : inner.axes) {
    if (axis.padding_mode != PaddingMode::zeros) {
      axis.in += axis.pad + std::max<int64_t>(trailing_pad(axis), 0);
      axis.pad = 0;
      axis.padding_mode = PaddingMode::zeros;
    }
    bytes = bytes * axis.in;
  }
  if (!bytes.value()) return std::nullopt;
  if (inner.pass == Pass::data) inner.accumulate = false;
  inner.x = dense_layout(inner, Operand::x, nearest_order(problem, Operand::x));
  return inner;
}

/// Wider ones take several times their estimate in place, and the copy is quicker.
bool has_thin_margins(const Problem& problem, const Problem& padded) {
  const int64_t elements = view(problem, Operand::x).elements();
  return view(padded, Operand::x).elements() - elements <= elements / 2;
}

/// The padding as runs of x. A run that is `written` repeats no element.
std::vector<Run> views_of_padding(const Axis& axis, bool written) {
  std::vector<Run> runs;
  for (const auto& [begin, end] :
       {std::pair(-axis.pad, int64_t{0}), {axis.in, axis.in + trailing_pad(axis)}}) {
    for (int64_t to = begin; to < end; to += runs.back().length) {
      Run& run = runs.emplace_back(
          Run{to, unpadded(axis, to), unpadded(axis, to + 1) - unpadded(axis, to), 1});
      while ((run.step != 0 || !written) && to + run.length < end &&
             unpadded(axis, to + run.length) == run.from + run.step * run.length) {
        ++run.length;
      }
    }
  }
  return runs;
}

/// The windows that meet a run along one axis, with the run as their x. Nothing if there are none.
std::optional<Piece> narrowed(Piece piece, int along, const Run& run) {
  Problem& problem = piece.problem;
  Axis& axis = problem.axes[along];
  const int64_t start = run.to + axis.pad;
  const int64_t first = std::max<int64_t>(ceil_div(start - span(axis) + 1, axis.stride), 0);
  axis.out = std::min(ceil_div(start + run.length, axis.stride), axis.out) - first;
  if (axis.out <= 0) return std::nullopt;
  const int64_t skipped = std::max<int64_t>(first * axis.stride - start, 0);
  axis.in = run.length - skipped;
  axis.pad = start + skipped - first * axis.stride;
  piece.x_offset +=
      (run.from + skipped * run.step) * problem.x.spatial[along] * size_of(problem.dtype);
  piece.y_offset += first * problem.y.spatial[along] * size_of(problem.dtype);
  problem.x.spatial[along] *= run.step;
  problem.x.alignment = alignment_after(problem.x, piece.x_offset);
  problem.y.alignment = alignment_after(problem.y, piece.y_offset);
  problem.bias = Bias::none;
  problem.accumulate = true;
  return piece;
}

/// The problem with zeros, and then its margins, edges and corners. None if they are too many.
std::vector<Piece> pieces_of(const Problem& whole, std::size_t most) {
  std::vector<Piece> pieces{{whole}};
  for (Axis& axis : pieces.front().problem.axes) axis.padding_mode = PaddingMode::zeros;
  int64_t roundings = 1;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = whole.axes[a];
    if (axis.padding_mode == PaddingMode::zeros) continue;
    if (has_vast_margin(axis)) return {};
    const std::size_t earlier = pieces.size();
    const std::vector<Run> runs = views_of_padding(axis, whole.pass == Pass::data);
    // As a rule, a result meets the runs of one end only.
    const int64_t before = std::ranges::count_if(runs, [](const Run& run) { return run.to < 0; });
    roundings *= 1 + std::max(before, std::ssize(runs) - before);
    if (size_of(whole.dtype) == 2 && roundings > kMaxRoundings) return {};
    for (const Run& run : runs) {
      for (std::size_t i = 0; i < earlier; ++i) {
        if (const auto piece = narrowed(pieces[i], a, run)) pieces.push_back(*piece);
      }
      if (pieces.size() > most) return {};
    }
  }
  return pieces;
}

/// The candidates for each margin. All of the first piece's candidates share one list.
using Choices = std::vector<std::vector<Candidate>>;

/// Each margin takes the first of its choices that can be built within the workspace.
std::optional<Executable> build(const std::vector<Piece>& pieces, const Candidate& first,
                                const Choices& margins, std::size_t max_workspace) {
  std::optional<Executable> executable = first.build();
  if (!executable || executable->workspace_size > max_workspace) return std::nullopt;
  std::vector built{*executable};
  std::size_t workspace_size = executable->workspace_size;
  for (const std::vector<Candidate>& each : margins) {
    if (std::ranges::none_of(each, [&](const Candidate& choice) {
          return (executable = choice.build()) && executable->workspace_size <= max_workspace;
        })) {
      return std::nullopt;
    }
    workspace_size = std::max(workspace_size, built.emplace_back(*executable).workspace_size);
  }
  const auto run = [pieces, built](const Operands& operands, std::byte* workspace,
                                   const Context& context) {
    for (std::size_t i = 0; i < pieces.size(); ++i)
      built[i].run(pieces[i].within(operands), workspace, context);
  };
  return Executable{run, workspace_size};
}

Offer offer_in_place(const Request& request, std::size_t most_pieces) {
  const std::vector<Piece> pieces = pieces_of(request.problem, most_pieces);
  if (pieces.empty()) return Offer::decline("its copy would not fit, and its padding is too wide");
  const auto margins = std::make_shared<Choices>();
  double margin_seconds = 0;
  for (const Piece& margin : std::span(pieces).subspan(1)) {
    std::vector<Candidate>& plain = margins->emplace_back(request.candidates_for(margin.problem));
    std::erase_if(plain, [](const Candidate& each) { return each.traits != Traits{}; });
    if (plain.empty())
      return Offer::decline("its copy would not fit, and no own solver takes a margin");
    margin_seconds += plain.front().cost;
  }
  Offer offer{request.candidates_for(pieces.front().problem), "no solver takes it with zeros"};
  for (Candidate& candidate : offer.candidates) {
    candidate.build = [pieces, first = candidate, margins, most = request.max_workspace] {
      return build(pieces, first, *margins, most);
    };
    candidate.recipe.insert(0, "in_place, ");
    candidate.cost += margin_seconds;
  }
  return offer;
}

}  // namespace

Offer offer_pad(const Request& request) {
  const Problem& problem = request.problem;
  if (!has_padding_modes(problem)) return Offer::decline("the padding is zeros");
  // The child's own workspace is not known yet, so the copy leaves it half.
  Request half = request;
  half.max_workspace /= 2;
  const std::optional<Problem> padded =
      is_aligned(problem) ? with_padded_copy(problem) : std::nullopt;
  Offer offer = padded ? offer_staged(half, *padded) : Offer();
  if (offer.candidates.empty()) return offer_in_place(request, kMaxPieces);
  // In the other passes, kernels read their own borders.
  const bool has_time =
      request.device.kind == Device::Kind::cpu || bytes_moved(problem) > kFewestGpuBytes;
  if (problem.pass == Pass::data && has_time && has_thin_margins(problem, *padded)) {
    std::ranges::move(offer_in_place(request, kMaxPiecesToRace).candidates,
                      std::back_inserter(offer.candidates));
  }
  return offer;
}

}  // namespace faltung
