// Adapters restate a problem so that more solvers can take it. Each feature has one, and so works
// on every backend.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "faltung/solver.hpp"

namespace faltung {

/// What starting one more pass or copy costs, in seconds.
inline constexpr double kPassLatency = 3e-6;

/// Restates the backward pass as the other three, with the activation's gradient between them.
Offer offer_passes(const Request& request);

/// Gives the prologue a pass of its own: before the child, or in the data pass after it.
Offer offer_separate_prologue(const Request& request);

/// Gives the moments a pass of their own.
Offer offer_separate_moments(const Request& request);

/// Gives the next history a copy of its own.
Offer offer_next_history(const Request& request);

/// Runs the child on x where it lies, and apart from that on the few windows that reach the
/// history.
Offer offer_history(const Request& request);

/// Copies the sequences to the workspace, each behind its history or its padding.
Offer offer_join(const Request& request);

/// Gives the residual and the activation a pass of their own.
Offer offer_separate_epilogue(const Request& request);

/// Restates a padding mode as zeros, or as no padding at all.
Offer offer_pad(const Request& request);

/// Runs the child on one piece of a very large problem after another.
Offer offer_split(const Request& request);

/// Copies the tensors whose addresses are not aligned to their elements, which no kernel takes.
Offer offer_align(const Request& request);

/// Has the child write to the workspace, and adds that to the outputs.
Offer offer_accumulate(const Request& request);

/// Copies patches that lie side by side into the rows of a matrix, for a pointwise child.
Offer offer_patches(const Request& request);

/// Copies operands into a dense, aligned layout around the child.
Offer offer_relayout(const Request& request);

/// Gives the bias, or its gradient, a pass of its own.
Offer offer_separate_bias(const Request& request);

/// The alignment that is left so many bytes into a tensor.
inline int alignment_after(const Layout& layout, std::int64_t offset) {
  return static_cast<int>(std::gcd(offset, layout.alignment));
}

/// A problem on parts of another's x and y.
struct Piece {
  Problem problem;
  std::int64_t x_offset = 0;  ///< In bytes.
  std::int64_t y_offset = 0;

  [[nodiscard]] Operands within(Operands whole) const {
    whole.x = static_cast<std::byte*>(whole.x) + x_offset;
    whole.y = static_cast<std::byte*>(whole.y) + y_offset;
    return whole;
  }
};

/// Candidates that add to a rounded result, and so round twice, are worth having only in a gap.
/// This keeps a vendor's if `better` has none of a vendor's, and any if `better` is empty.
template <class Make>
std::vector<Candidate> filling_gaps(const std::vector<Candidate>& better, const Make& make) {
  const auto is_own = [](const Candidate& candidate) { return !candidate.traits.vendor; };
  if (!std::ranges::all_of(better, is_own)) return {};
  std::vector<Candidate> candidates = make();
  if (!better.empty()) std::erase_if(candidates, is_own);
  return candidates;
}

}  // namespace faltung
