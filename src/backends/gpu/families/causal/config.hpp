// What the host hands to the causal depthwise kernels.
#pragma once

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu::kernels {

/// A thread takes a run of so many positions at a time.
inline constexpr int kCausalRun = 8;
inline constexpr int kCausalThreads = 256;

/// For runs_kernel.cuh and walk_kernel.cuh. No extent is part of it, so a new length compiles
/// nothing.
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
  /// The positions that a walking thread loads at once. A multiple of the taps brings the window
  /// back to the same registers.
  [[nodiscard]] constexpr int walk_run() const { return kCausalRun / taps * taps; }
  /// The runs beside its own that a run's windows reach.
  [[nodiscard]] constexpr int halo() const { return (taps - 2) / kCausalRun + 1; }
  /// The runs of gradients that the backward kernel holds for each channel.
  [[nodiscard]] constexpr int slots() const { return run_lanes() + halo(); }
};

/// For bands_kernel.cuh. A chunk is eight adjacent positions of one channel.
struct CausalBandsConfig {
  int halo;  ///< The chunks beside its own that a chunk's windows reach.
  int row;   ///< A tile has 16 rows of so many chunks, which is an odd number.
  int warps;
  int channels_per_warp;
  bool x_last, dy_last, result_last;  ///< Which tensors are channels-last.
  bool forward, data, weight;
  ActivationKind activation;  ///< That dy goes back through.

  [[nodiscard]] constexpr int channels() const { return warps * channels_per_warp; }
  [[nodiscard]] constexpr int positions() const { return 16 * row * kCausalRun; }
  /// The halo's positions, in whole sectors of memory.
  [[nodiscard]] constexpr int lead() const { return (halo + 1) / 2 * 16; }
  /// The positions from one tile to the next.
  [[nodiscard]] constexpr int advance() const { return positions() - (data ? lead() : 0); }
  [[nodiscard]] constexpr bool transposes() const { return x_last || dy_last || result_last; }
  [[nodiscard]] constexpr int band_words() const { return (halo + 2) * kCausalRun; }

  /// What a channel has in shared memory, in this order.
  enum class Area : unsigned char { x, dz, result, band, reversed_band, totals, end };

  /// In bytes.
  [[nodiscard]] constexpr int start_of(Area area) const {
    const int plane = 2 * (positions() + lead());
    const int table = 4 * band_words();
    const int sizes[] = {plane, forward ? 0 : plane, forward || data ? 2 * positions() : 0,
                         table, data ? table : 0,    weight ? table : 0};
    int start = 0;
    for (int i = 0; i < static_cast<int>(area); ++i) start += sizes[i];
    return start;
  }
  [[nodiscard]] constexpr int pitch() const { return start_of(Area::end); }
  /// Each eight channels start in other banks, since a warp that transposes meets four such.
  [[nodiscard]] constexpr int offset_of(int channel) const {
    return channel * pitch() + channel / 8 * 32;
  }
  [[nodiscard]] constexpr int shared_bytes() const { return offset_of(channels()); }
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
  int stretch;  ///< One block's share: the positions of whole steps, or for bands the tiles.
  Long parts;   ///< The stretches of all samples. Each leaves partial sums of dw and db.
  bool has_history, has_dw, has_db;
  bool whole_runs;  ///< A run of each channels-first tensor is adjacent and aligned.
};

}  // namespace faltung::gpu::kernels
