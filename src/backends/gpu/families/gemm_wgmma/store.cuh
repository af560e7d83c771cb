// Storing a consumer's sums. A lane has two rows of each matrix, which are channels, and two
// adjacent columns of every eight. They go through shared memory, to leave in whole lines.
#pragma once

#include "backends/gpu/families/gemm_wgmma/block_tiles.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"
#include "backends/gpu/families/norm/layer_sums.cuh"

namespace faltung::gpu::kernels {

template <WgmmaConfig kConfig>
using WgmmaSums = float[kConfig.pipeline.matrices][kConfig.columns / 2];

template <WgmmaConfig kConfig>
inline constexpr bool kHasInputs = kConfig.accumulate || kFusion.residual || kFusion.primal;

/// For a lane's rows.
template <class T, WgmmaConfig kConfig>
using LanePrologue = SummingPrologue<T, 2 * kConfig.pipeline.matrices>;

/// This lane's i-th row, from the consumer's first on.
inline int lane_row(int i) {
  return i / 2 * kWarpgroupRows + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
}

template <WgmmaConfig kConfig>
char* staging_of(int consumer) {
  return tiles() + kConfig.results_start() + consumer * kConfig.consumer_bytes();
}

/// The results are transposed into a box, which the TMA takes from there. The
/// epilogue's inputs, or the primal, arrive in the same box, while the products are formed.
template <class T, WgmmaConfig kConfig>
class BoxStore {
 public:
  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare() {
    for (int i = 0; i < kConfig.pipeline.consumers; ++i) start_barrier(input_barrier(i), 1);
  }

  BoxStore(const BlockTiles<T, kConfig>& block, int consumer)
      : block_(block), consumer_(consumer) {}

  /// The whole warpgroup calls these three in turn, or leaves out the last. `origin` has the
  /// consumer's first channel.
  void start(const Origin& origin) const {
    if (!kHasInputs<kConfig> || !is_leader()) return;
    await_stored_boxes();
    arrive_expecting(input_barrier(consumer_), kMatrices * kBox.box_bytes());
    for_each_box(origin, [&](char* box, const Origin& at) {
      load_box(box, block_.arguments.input_map, at, input_barrier(consumer_));
    });
  }

  void acquire() {
    if constexpr (kHasInputs<kConfig>) {
      await_phase(input_barrier(consumer_), parity_);
      parity_ ^= 1;
    } else {
      if (is_leader()) await_stored_boxes();
      await_warpgroup(consumer_);
    }
  }

  void store(const Origin& origin, const WgmmaSums<kConfig>& sums,
             LanePrologue<T, kConfig>& prologue) const {
    constexpr LineTile box = kBox;
    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    char* const row = staging_of<kConfig>(consumer_) + box.offset(thread % 32 / 16 * 8 + thread % 8,
                                                                  thread / 32 * 2 + thread / 8 % 2);
    unsigned inside = 0;  // A bit for each column, from the lane's first on.
#pragma unroll
    for (int column = 0; column < kConfig.columns; column += 16) {
      if (kFusion.primal && kFusion.affine && column % 32 == 0)
        inside = lanes_with(block_.has_cell(origin, column + thread % 32)) >> thread % 4 * 2;
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        char* const place = row + m * box.bytes() + column * box.line_bytes;
        unsigned words[4] = {};
        if constexpr (kHasInputs<kConfig>) load_matrices<4, true>(words, place);
#pragma unroll
        for (int i = 0; i < 4 && column + i / 2 * 8 < kConfig.columns; ++i) {
          float pair[2] = {sums[m][column / 2 + 2 * i], sums[m][column / 2 + 2 * i + 1]};
          const float inputs[2] = {T::low(words[i]), T::high(words[i])};
#pragma unroll
          for (int e = 0; kHasInputs<kConfig> && e < 2; ++e) {
            const bool counts = (inside >> (column % 32 + i / 2 * 8 + e) & 1) != 0;
            pair[e] = kFusion.primal ? prologue.take_back(2 * m + i % 2, inputs[e], pair[e], counts)
                                     : pair[e] + inputs[e];
          }
          words[i] = block_.epilogue().template result<2>(pair).words[0];
        }
        store_matrices<true>(place, words);
      }
    }
    // Hazard: the TMA reads what ordinary stores wrote.
    fence_proxy_async();
    await_warpgroup(consumer_);
    if (!is_leader()) return;
    for_each_box(origin, [&](char* from, const Origin& at) {
      const WgmmaArguments& arguments = block_.arguments;
      const int rows = block_.target_start() + arguments.bundle.target_channels - at.channel;
      if (!kConfig.grouped || rows >= kWarpgroupRows) {
        store_box(from, arguments.target_map, at);
      } else if (rows > 0) {
        store_box(from, arguments.edge_map, at);
      }
    });
  }

  /// After this and a barrier, the warpgroup may write over what it has stored.
  void await_writes() const {
    if (is_leader()) await_written_boxes();
  }

  /// Shared memory must outlast the copies.
  void finish() const {
    if (is_leader()) await_stored_boxes();
  }

 private:
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr LineTile kBox = kConfig.results();

  static bool is_leader() { return threadIdx.x % kWarpgroupThreads == 0; }
  /// These lie after the second ring's own.
  static Barrier* input_barrier(int consumer) {
    return reinterpret_cast<Barrier*>(shared_memory()) + kBarriersPerRing + 2 * kMaxStages +
           consumer;
  }

  template <class Visit>
  void for_each_box(Origin origin, const Visit& visit) const {
    constexpr int kBytes = kBox.bytes();
#pragma unroll
    for (int m = 0; m < kMatrices; ++m, origin.channel += kWarpgroupRows) {
      visit(staging_of<kConfig>(consumer_) + m * kBytes, origin);
    }
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  unsigned parity_ = 0;
};

}  // namespace faltung::gpu::kernels
