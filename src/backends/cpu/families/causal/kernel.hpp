// The vector loops of a causal depthwise filter, each over one strip of a tile.
#pragma once

#include "faltung/options.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

/// Vectors that are `step` apart, each with a window of vectors that are `tap_step` apart. Their
/// lanes hold either neighbouring channels, or neighbouring positions of one channel.
template <class S>
struct FilterStrip {
  /// The loops take this many vectors at a time, and so may read and write beyond the strip's end.
  static constexpr int kBatch = 8;

  int64_t vectors;
  int64_t step;
  int64_t taps;
  int64_t tap_step;
  int last_lanes;  ///< Those of the last vector that count in a sum.
};

template <class S>
struct FilterTaps {
  const S* first;  ///< A vector for each tap.
  int64_t step;    ///< It is negative for the data pass.
  const S* bias;   ///< A vector, or null.
  Activation activation;
};

template <class S>
struct CausalLoops {
  /// Writes the activation of each window's sum.
  void (*filter)(const FilterStrip<S>&, const FilterTaps<S>&, const S* windows, S* results);
  /// Takes each gradient back through that activation, in place.
  void (*slope)(const FilterStrip<S>&, const FilterTaps<S>&, const S* windows, S* gradients);
  /// Adds to a vector of sums for each tap, and to one more for the bias.
  void (*correlate)(const FilterStrip<S>&, const S* windows, const S* gradients, S* sums);
};

template <class S>
CausalLoops<S> causal_loops();

}  // namespace faltung::cpu
