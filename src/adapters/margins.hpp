// Filling the padding of x's copy, by strided copies within it.
#pragma once

#include <vector>

#include "backends/backend.hpp"

namespace faltung {

/// Along one axis, positions `to` and on take the values of `from`, `from + step` and on.
struct Run {
  int64_t to;
  int64_t from;
  int64_t step;
  int64_t length;
};

/// A copy, and where its two sides start, in bytes from the start of their tensors.
struct PlacedCopy {
  Copy copy;
  int64_t from = 0;
  int64_t to = 0;
};

/// The copies that make `padded` from the problem's x, to be run in order. The first reads x. The
/// others read `padded` itself, and fill its margins one axis after another. Run backwards, with
/// each adding to its source, they give x's gradient from that of `padded`, in a fixed order.
std::vector<PlacedCopy> padding_copies(const Problem& problem, const View& padded);

}  // namespace faltung
