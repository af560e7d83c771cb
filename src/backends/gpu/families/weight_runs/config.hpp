// Weights as a matrix whose rows hold all taps, and each tap all its channels. Several families
// leave their partial sums in that order, and cuda.wgmma packs its weights so.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// A kernel has a thread for each run of channels of one tap of one row.
struct WeightRunsArguments {
  /// The channels in a run of the gradient.
  static constexpr int kRun = 4;

  DeviceProblem problem;
  /// Neighbouring threads have the inner runs, then the taps, and then the outer runs. That way
  /// they share lines of memory both in the matrix and in the tensor.
  FastDivmod inner_runs, taps, outer_runs;
  FastDivmod height, width;
  bool reversed;  ///< Whether a row is a channel of x, and a run lies along the filters.
  bool backward;  ///< Whether the gradients go to dw and db, and not to w and the bias.
  int threads;    ///< Those for the bias aside.
  int splits, lanes;
  Long split_size;
  /// For packing the matrices of bundles.
  FastDivmod group_rows, bundled_groups;
};

}  // namespace faltung::gpu::kernels
