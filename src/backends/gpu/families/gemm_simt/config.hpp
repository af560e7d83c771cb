// What the host and the register-tiled kernel (kernel.cuh) agree on.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// A block is a square of this many threads on each side, and takes as many steps of a sum at once.
inline constexpr int kSimtSide = 16;

struct SimtConfig {
  bool weight_pass = false;
  bool reversed = false;  ///< Whether the source is y.
  int rows = 8;           ///< Of one thread.
  int columns = 8;
  /// Neighbouring threads follow memory: in the source, in the right operand, and in the result.
  bool source_channels_last = false;
  bool right_along_sum = false;
  bool lanes_along_columns = false;
};

/// A site or a term, as its share of a position in the source and of an offset in each operand.
struct alignas(16) Coordinate {
  static constexpr int kNowhere = 1 << 29;

  int at[3] = {kNowhere, 0, 0};
  int source = 0;
  int other = 0;  ///< Into the target for a site, and into the weights for a term.

  [[nodiscard]] constexpr bool exists() const { return at[0] != kNowhere; }
};

struct SimtAxis {
  FastDivmod phases;
  FastDivmod sites;  ///< In one phase.
  int site_step;     ///< In the source, from one site to the next.
  int term_step;     ///< The same from one tap of a phase to the next.
  int tap_gap;       ///< Between those taps.
};

struct SimtArguments {
  DeviceProblem problem;
  TensorRef source;
  TensorRef target;
  /// Here `channel` runs along the source's channels. In the weight pass these are the strides of
  /// the partial sums.
  Strides w;
  Long right_group_stride;
  Long right_column_stride;
  SimtAxis axes[3];
  FastDivmod source_channels;  ///< Of one group.
  int target_channels;
  FastDivmod column_blocks;
  FastDivmod groups;
  FastDivmod parts;
  int sites;
  int sites_per_split;
};

}  // namespace faltung::gpu::kernels
