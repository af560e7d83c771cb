// The moments of channels-last results. They are read back from the boxes that the TMA is storing.
// There a line is one position, so it is cheap to leave out those that lie outside the tensor. Each
// warp takes every fourth line, and each lane two channels of each matrix.
#pragma once

#include "backends/gpu/families/gemm_wgmma/store.cuh"
#include "backends/gpu/families/norm/layer_sums.cuh"

namespace faltung::gpu::kernels {

template <class T, WgmmaConfig kConfig>
class BoxMoments {
 public:
  BoxMoments(const BlockTiles<T, kConfig>& block, int consumer)
      : block_(block), consumer_(consumer) {}

  /// The whole warpgroup calls this once it has stored a tile.
  void add(const Origin& origin) {
    constexpr LineTile box = kConfig.results();
    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    const unsigned warp = thread / 32;
    const unsigned lane = thread % 32;
    const char* const first = staging_of<kConfig>(consumer_) + lane % 4 * sizeof(Pair);
    moments_.guess(load(first + box.offset(0, lane / 4)));  // A tile's first cell is always inside.
    // The swizzle repeats with every second of a warp's lines.
    const char* const starts[2] = {first + box.offset(warp, lane / 4),
                                   first + box.offset(warp + kWarps, lane / 4)};
    unsigned inside = 0;
#pragma unroll
    for (int done = 0; done < kLines; done += kBatch) {
      if (done % 32 == 0)
        inside = lanes_with(block_.has_cell(origin, (done + lane) * kWarps + warp));
      Line lines[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch && done + i < kLines; ++i) {
        lines[i] = load(starts[i % 2] + (done + i) / 2 * kTileAlignment);
      }
      moments_.add(lines, inside >> done % 32);
    }
    // Hazard: the next tile's inputs arrive in the same boxes.
    if constexpr (kHasInputs<kConfig>) await_warpgroup(consumer_);
  }

  /// Each warp leaves a partial. `first_channel` is the consumer's.
  void finish(int first_channel) const {
    const int team = block_.team_of(consumer_);
    const int channels = block_.arguments.target_channels;
#pragma unroll
    for (int i = 0; i < 2 * kMatrices; ++i) {
      const int channel = first_channel + i / 2 * kWarpgroupRows + threadIdx.x % 32 * 2 + i % 2;
      if (channel >= channels) continue;
      layer_partial<Moments<float>>(block_.pointers, channels,
                                    team * kWarps + threadIdx.x / 32 % kWarps, channel) =
          moments_.of(i);
    }
  }

 private:
  using Pair = Pack<T, 2>;

  static constexpr int kWarps = kWarpgroupThreads / 32;
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kLines = (kConfig.windows.cells.count() - 1) / kWarps + 1;  // Of a warp.
  static constexpr int kBatch = 8;

  /// A lane's channels at one position.
  struct Line {
    Pair pairs[kMatrices];

    float operator[](int i) const { return pairs[i / 2][i % 2]; }
  };

  /// From the lane's place in the first box.
  static Line load(const char* place) {
    constexpr int kBoxBytes = kConfig.results().bytes();
    Line line;
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      line.pairs[m] = Pair::load(reinterpret_cast<const T*>(place + m * kBoxBytes));
    }
    return line;
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  RunningMoments<T, 2 * kMatrices> moments_;
};

}  // namespace faltung::gpu::kernels
