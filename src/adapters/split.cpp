// The split adapter, for problems that are too large for a solver's 32-bit indices, whose copies
// are too large for the workspace, or whose sums are too long for a vendor's kernel. It cuts along
// the batch, or if one sample is too large along a spatial axis too, and runs the child on one
// piece after another, in place.
//
// The pieces of a weight pass each write a partial sum to the workspace. Adding those is a problem
// that the library has already: the bias gradient of a tensor whose samples are the partial sums.
#include <algorithm>
#include <optional>
#include <vector>

#include "adapters/adapters.hpp"
#include "adapters/stages.hpp"
#include "problem/accuracy.hpp"
#include "problem/shape.hpp"

namespace faltung {
namespace {

/// The most bytes of x and y together in one piece, which keeps each below 2^31 elements.
constexpr int64_t kLargestPiece = int64_t{1} << 31;
constexpr int64_t kMaxPieces = 256;

/// Narrows a piece to the windows from `begin` to `end` along one axis. In the data pass it writes
/// the part of x in which they start, and so also reads the earlier windows that reach into that.
Piece narrowed(Piece piece, int along, int64_t begin, int64_t end) {
  Problem& problem = piece.problem;
  Axis& axis = problem.axes[along];
  const auto start_of = [&](int64_t window) { return window * axis.stride - axis.pad; };
  const int64_t x_begin = std::clamp<int64_t>(start_of(begin), 0, axis.in);
  int64_t x_end = start_of(end - 1) + span(axis);
  if (problem.pass == Pass::data) {
    x_end = end == axis.out ? axis.in : start_of(end);
    begin = std::max<int64_t>(begin - (span(axis) - 1) / axis.stride, 0);
  }
  axis.pad = x_begin - start_of(begin);
  axis.in = std::clamp(x_end, x_begin, axis.in) - x_begin;
  axis.out = end - begin;
  piece.x_offset += x_begin * problem.x.spatial[along] * size_of(problem.dtype);
  piece.y_offset += begin * problem.y.spatial[along] * size_of(problem.dtype);
  return piece;
}

int64_t bytes_of_sample(const Problem& whole) {
  return (view(whole, Operand::x).elements() + view(whole, Operand::y).elements()) / whole.batch *
         size_of(whole.dtype);
}

/// Pieces of about `limit` bytes at most, and with no more than `most_positions` in y over all
/// their samples. None if one would do, or if it cannot be done.
std::vector<Piece> cut(const Problem& whole, int64_t limit, int64_t most_positions = kMaxSize) {
  const int element = size_of(whole.dtype);
  const int64_t sample_bytes = bytes_of_sample(whole);
  const int64_t positions = whole.axes[0].out * whole.axes[1].out * whole.axes[2].out;
  const int64_t room = std::min(limit / sample_bytes, most_positions / positions);
  const int64_t batches = ceil_div(whole.batch, std::max<int64_t>(room, 1));
  const int64_t parts = std::max(ceil_div(sample_bytes, std::max<int64_t>(limit, 1)),
                                 ceil_div(positions, most_positions));
  const auto* axis = std::find_if(whole.axes.begin(), whole.axes.end(),
                                  [&](const Axis& each) { return each.out >= parts; });
  if (axis == whole.axes.end() || parts > kMaxPieces / batches || batches * parts == 1) return {};

  std::vector<Piece> pieces;
  const int64_t samples = ceil_div(whole.batch, batches);
  const int64_t windows =
      std::min(ceil_div(axis->out, parts), most_positions / (positions / axis->out));
  for (int64_t sample = 0; sample < whole.batch; sample += samples) {
    Piece batch{whole, sample * whole.x.outer * element, sample * whole.y.outer * element};
    batch.problem.batch = std::min(samples, whole.batch - sample);
    for (int64_t window = 0; window < axis->out; window += windows) {
      Piece piece = parts == 1 ? batch
                               : narrowed(batch, static_cast<int>(axis - whole.axes.begin()),
                                          window, std::min(window + windows, axis->out));
      if (is_empty(piece.problem)) return {};  // It lies wholly in the padding.
      piece.problem.x.alignment = alignment_after(whole.x, piece.x_offset);
      piece.problem.y.alignment = alignment_after(whole.y, piece.y_offset);
      if (whole.pass == Pass::weight) {
        piece.problem.w.alignment = Layout::kFullAlignment;
        piece.problem.accumulate = false;
      }
      piece.problem = canonical(piece.problem);
      pieces.push_back(piece);
    }
  }
  return pieces;
}

int64_t partial_bytes(const Problem& whole) {
  if (whole.pass != Pass::weight) return 0;
  return static_cast<int64_t>(room_for(whole, Operand::w));
}

Problem sum_of_partials(const Problem& whole, int64_t partials) {
  return {.pass = Pass::weight,
          .dtype = whole.dtype,
          .batch = partials,
          .in_channels = 0,
          .out_channels = view(whole, Operand::w).elements(),
          .y = {.outer = partial_bytes(whole) / size_of(whole.dtype), .channel = 1},
          .bias = Bias::y,
          .accumulate = whole.accumulate,
          .bias_alignment = whole.w.alignment};
}

/// The distinct problems that a split runs: those of its pieces, and then any reduction.
struct Division {
  std::vector<Piece> pieces;
  std::vector<Problem> problems;
  std::vector<std::size_t> problem_of;  ///< For each piece.
  int64_t partial_bytes = 0;
};

Division divide(const Problem& whole, std::vector<Piece> pieces) {
  Division division{.pieces = std::move(pieces), .partial_bytes = partial_bytes(whole)};
  std::vector<Problem>& problems = division.problems;
  for (const Piece& piece : division.pieces) {
    const auto known = std::find(problems.begin(), problems.end(), piece.problem);
    division.problem_of.push_back(known - problems.begin());
    if (known == problems.end()) problems.push_back(piece.problem);
  }
  if (division.partial_bytes > 0)
    problems.push_back(sum_of_partials(whole, std::ssize(division.pieces)));
  return division;
}

/// `children` has one candidate for each of the division's problems.
std::optional<Executable> build(const Division& division, const std::vector<Candidate>& children) {
  std::vector<Executable> built;
  std::size_t child_workspace = 0;
  for (const Candidate& child : children) {
    std::optional<Executable> executable = child.build();
    if (!executable) return std::nullopt;
    child_workspace = std::max(child_workspace, executable->workspace_size);
    built.push_back(*std::move(executable));
  }
  const std::size_t partials = division.pieces.size() * division.partial_bytes;
  const auto run = [division, built, partials](const Operands& operands, std::byte* workspace,
                                               const Context& context) {
    for (std::size_t i = 0; i < division.pieces.size(); ++i) {
      Operands part = division.pieces[i].within(operands);
      if (partials > 0) part.w = workspace + i * division.partial_bytes;
      built[division.problem_of[i]].run(part, workspace + partials, context);
    }
    if (partials > 0)
      built.back().run({.y = workspace, .bias = operands.w}, workspace + partials, context);
  };
  return Executable{run, partials + child_workspace};
}

/// The first of these cuts that is needed and can be made.
std::vector<Piece> pieces_for(const Request& request) {
  const Problem& whole = request.problem;
  // Half of the workspace is for copies of a piece, and half for the child's own use.
  const auto limit =
      static_cast<int64_t>(std::min<std::size_t>(request.max_workspace / 2, kLargestPiece));
  std::vector<Piece> pieces;
  if (whole.pass == Pass::weight) pieces = cut(whole, limit, most_terms_for_vendors(whole.dtype));
  if (pieces.empty()) pieces = cut(whole, limit);
  return pieces.empty() ? cut(whole, kLargestPiece) : pieces;
}

/// Own kernels round a sum once, which partial sums of 16 bits would undo. So they get the pieces
/// of such a weight pass only if a huge sample would else be summed one product at a time.
bool is_worth_rounding_twice(const Request& request) {
  const Problem& whole = request.problem;
  if (bytes_of_sample(whole) <= kLargestPiece) return false;
  // A tuned kernel keeps f32 sums for each of its splits, and makes up to twice the fewest.
  const double partials = 2.0 * ceil_div(most_terms(whole), kMaxTensorCoreTerms) *
                          view(whole, Operand::w).elements() * sizeof(float);
  return partials > static_cast<double>(request.max_workspace) ||
         std::ranges::all_of(request.candidates_for(whole), [](const Candidate& each) {
           return each.traits.vendor || each.solver.ends_with(".direct");
         });
}

Offer offer_division(const Request& request, const Division& division) {
  std::vector<std::vector<Candidate>> offered;
  for (const Problem& problem : division.problems) {
    offered.push_back(request.candidates_for(problem));
    if (offered.back().empty()) return Offer::decline("no solver takes one of the pieces");
  }
  const bool sums = division.partial_bytes > 0;
  const bool only_vendors =
      sums && size_of(request.problem.dtype) == 2 && !is_worth_rounding_twice(request);
  Offer offer = Offer::decline("no solver takes all of the pieces");
  for (Candidate candidate : offered.front()) {
    if (only_vendors && !candidate.traits.vendor) continue;
    std::vector<Candidate> children;
    for (std::size_t i = 0; i < offered.size() - (sums ? 1 : 0); ++i) {
      if (const Candidate* child = counterpart(candidate, offered[i])) children.push_back(*child);
    }
    if (sums) children.push_back(offered.back().front());
    if (children.size() < offered.size()) continue;
    candidate.cost = sums ? children.back().cost : 0;
    for (const std::size_t i : division.problem_of) candidate.cost += children[i].cost;
    candidate.build = [division, children] { return build(division, children); };
    offer.candidates.push_back(std::move(candidate));
  }
  return offer;
}

}  // namespace

Offer offer_split(const Request& request) {
  const Problem& whole = request.problem;
  std::vector<Piece> pieces = is_empty(whole) ? std::vector<Piece>() : pieces_for(request);
  if (pieces.empty()) return Offer::decline("the problem needs no cutting, or cannot be cut");
  if (whole.pass != Pass::weight) return offer_division(request, divide(whole, std::move(pieces)));

  if (!is_dense(whole, Operand::w, Channels::first) &&
      !is_dense(whole, Operand::w, Channels::last)) {
    return Offer::decline("w is not dense");
  }
  if (whole.bias == Bias::none) return offer_division(request, divide(whole, std::move(pieces)));
  // Pieces overlap, so the bias gradient is taken from the whole.
  Request outer = request;
  outer.candidates_for = [&](const Problem& child) {
    Request inner = request;
    inner.problem = canonical(child);
    return is_empty(child) ? request.candidates_for(child) : offer_split(inner).candidates;
  };
  return offer_separate_bias(outer);
}

}  // namespace faltung
