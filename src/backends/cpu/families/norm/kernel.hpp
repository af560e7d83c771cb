// The vector loops of a norm, each over one strip of its tensors.
#pragma once

#include "problem/norm.hpp"

namespace faltung::cpu {

/// Rows of adjacent elements. In planes they all belong to one channel. In pixels each column
/// belongs to another.
struct Strip {
  int64_t first;  ///< The offset in each tensor.
  int64_t rows;
  int64_t length;
  int64_t stride;  ///< From row to row.
};

/// What the loops work with. Each array has a sum for each column, or in planes just one.
template <class S>
struct StripWork {
  NormOperands operands;  ///< A loop reads and writes those that are not null.
  Activation activation;
  /// The Coefficients.
  S *mean, *scale, *shift, *slope, *offset;
  /// The loops that sum add to these.
  S *sums, *products;
};

template <class S>
struct NormLoops {
  using Loop = void (*)(const StripWork<S>&, const Strip&);

  Loop sum_distances;  ///< Of x from `mean`, and their squares.
  Loop apply;
  /// Of z's gradient, and its products with those distances. It writes dresidual, and as dx the
  /// gradient times the scale.
  Loop sum_products;
  Loop apply_gradient;
};

/// S is the Accumulator of the norm's dtype.
template <class S>
NormLoops<S> norm_loops(const Norm& norm, bool planes);

}  // namespace faltung::cpu
