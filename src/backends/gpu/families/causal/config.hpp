// What the host hands to the causal depthwise kernels.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// A thread takes a run of so many positions at a time.
inline constexpr int kCausalRun = 8;
inline constexpr int kCausalThreads = 256;

/// No extent is part of it, so a new length compiles nothing.
struct CausalConfig {
  int taps;
  bool channels_last;  ///< Neighbouring threads have neighbouring channels, or else runs.
  int pack;            ///< Channels for each thread. More than one only if they are adjacent.
  int channel_lanes;   ///< The block's threads are these, times those along the positions.
  bool data;           ///< The backward kernel writes dx.
  bool weight;         ///< It sums dw and db.
  ActivationKind activation;  ///< It takes dy through this. With none, it is a data or weight pass.

  [[nodiscard]] constexpr int run_lanes() const { return kCausalThreads / channel_lanes; }
  [[nodiscard]] constexpr int channels() const { return channel_lanes * pack; }
  /// The positions that a block takes in one step.
  [[nodiscard]] constexpr int step() const { return run_lanes() * kCausalRun; }
  /// The runs beside its own that a run's windows reach.
  [[nodiscard]] constexpr int halo() const { return (taps - 2) / kCausalRun + 1; }
  /// The runs of gradients that the backward kernel holds for each channel.
  [[nodiscard]] constexpr int slots() const { return run_lanes() + halo(); }
};

/// A tensor of sequences.
struct Rows {
  Long outer, channel, position;

  [[nodiscard]] constexpr Long at(Long row, Long channel_index, Long position_index) const {
    return row * outer + channel_index * channel + position_index * position;
  }
};

/// Whatever the pass calls them, x, w and the history are what is read, and y is dy unless the pass
/// is the forward one.
struct CausalArguments {
  Rows x, w, y, history, dx, dw, dhistory;
  Long db_stride;
  EpilogueArguments epilogue;
  int batch, channels, length, taps, segments;
  int stretch;  ///< The positions of one block: a whole number of steps.
  int splits;   ///< The stretches of one sample.
  bool has_history, has_dw, has_db;
  bool whole_runs;  ///< A run of each tensor is adjacent and aligned.
};

}  // namespace faltung::gpu::kernels
