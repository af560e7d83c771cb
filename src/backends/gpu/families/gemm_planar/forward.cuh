// The forward and data passes. A stage holds the rows of the source for one k-tile, and unless all
// weights stay in shared memory, that k-tile's weights.
//
// A thread loads each row of its window once, and makes the left operands of all taps from those
// words. So shared memory is mostly busy with the weights, and above 64 columns the tensor cores
// are the bound. Stores hardly overlap with products, which costs write-heavy layers most.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_planar/row_window.cuh"
#include "backends/gpu/families/gemm_planar/store.cuh"

namespace faltung::gpu::kernels {

template <class T, PlanarConfig kConfig>
class PlanarForward {
 public:
  PlanarForward(const Pointers& pointers, const PlanarArguments& arguments)
      : block_(pointers, arguments) {}

  void prepare() const {
    if (threadIdx.x < kConfig.columns) {
      const int channel = block_.first_channel() + threadIdx.x;
      biases()[threadIdx.x] = block_.epilogue().bias(channel, channel < block_.target_end());
    }
    if (threadIdx.x != 0) return;
    if constexpr (kSource.route == RowRoute::rows) prefetch_map(block_.arguments.source_map);
    // One lane of each warp commits or releases a stage.
    State::prepare(4, 4 * kConsumers);
    Stagger::prepare();
  }

  void produce(int /*producer*/) const {
    const bool brings_weights = order_index() == kWarpgroupThreads - 1;
    unsigned index = 0;
    block_.for_each_job([&](const PlanarJob& job) {
      block_.for_each_part(job, [&](const PlanarPart& part) {
        const auto order = block_.order_for(job, part);
#pragma unroll 1
        for (int i = 0; i < block_.arguments.channel_blocks; ++i) {
          const State state(index++);
          const int k_tile = part.first_k_tile + i;
          state.producer_acquire();
          int bytes = order.issue(source_of(state), i * kSource.channels, state.full());
          if (brings_weights && (!kResident || job.is_first)) {
            // Hazard: the launch before this one may still be packing the weights.
            if (index == 1) grid_dependency_wait();
            load_bytes(tiles() + slot_of(state, k_tile) * kWeightBytes,
                       block_.packed_weights(k_tile), kWeightBytes, state.full());
            bytes += kWeightBytes;
          }
          commit_orders(state.full(), bytes);
        }
      });
    });
  }

  void consume(int consumer) const {
    const bool is_spoilt = kConfig.reversed && has_spoilt_weights();
    unsigned index = 0;
    block_.for_each_job([&](const PlanarJob& job) {
      PlanarSums<kConfig> sums;
      start_from_bias(sums);
      // Each consumer starts a k-tile after the one before, and so stores while that multiplies.
      if (job.is_first && block_.has_several_jobs()) Stagger(consumer).wait();
      block_.for_each_part(job, [&](const PlanarPart& part) {
        const unsigned thread = fresh_thread_index();
        PlanarWindow window =
            block_.window_of(job, part, block_.place_of(job.first_tile + thread / 4));
        window.start += thread % 4 * block_.source().pitches.channel;
#pragma unroll 1
        for (int i = 0; i < block_.arguments.channel_blocks; ++i) {
          const State state(index++);
          state.consumer_wait();
          const KTile k{source_of(state) + window.start,
                        tiles_in_chunks() +
                            slot_of(state, part.first_k_tile + i) * (kWeightBytes / kChunkBytes),
                        window.row, window.column,
                        block_.arguments.source_channels - i * kSource.channels};
          multiply(k, sums);
          if (index == 1) Stagger(consumer).signal();
          await_products(sums);
          if (threadIdx.x % 32 == 0) state.consumer_release();
        }
      });
      const TileStore<T, kConfig> store(block_, job.first_tile + fresh_thread_index() / 4U);
      if (is_spoilt) return store.store_directly();
      store.store(sums);
    });
  }

 private:
  static constexpr RowTile kSource = kConfig.source;
  static constexpr int kConsumers = kConfig.pipeline.consumers;
  static constexpr bool kResident = kConfig.pipeline.resident_k_tiles > 0;
  static constexpr int kWeightBytes = kConfig.weight_bytes();
  /// Of a step's channels, a lane has every fourth.
  static constexpr int kLaneChannels = kStepBytes / sizeof(T) / 4;
  static constexpr int kPairs = kConfig.pairs();
  static constexpr bool kSharesWords = kConfig.height.cells > 1 && kConfig.width.taps > 1;
  using State = PipelineState<kConfig.pipeline.stages>;
  using Stagger = OrderBarrier<kConsumers>;
  using Window = RowWindow<T, kSource, kConfig.width.reach()>;

  /// As a lane sees it.
  struct KTile {
    const char* source;  ///< Its window in its first channel.
    int weights;         ///< In chunks.
    int row, column;     ///< Where that window starts in the source.
    int channels;        ///< That the source has from the k-tile's first on.
  };

  char* source_of(const State& state) const {
    constexpr int kStart = kConfig.sources_start();
    return tiles() + kStart + state.stage() * block_.source().bytes();
  }
  static int slot_of(const State& state, int k_tile) { return kResident ? k_tile : state.stage(); }

  /// A weight that is not finite would turn the zeros beyond the ends of y into NaN.
  bool has_spoilt_weights() const {
    static_assert(kPackingBlocks == 32 * sizeof(Long));
    grid_dependency_wait();
    return any_in_warp(static_cast<const Long*>(block_.pointers.workspace)[threadIdx.x % 32] != 0);
  }

  static float* biases() { return reinterpret_cast<float*>(tiles() + kConfig.biases_start()); }

  static void start_from_bias(PlanarSums<kConfig>& sums) {
    const float* const own = biases() + fresh_thread_index() % 4U * 2;
#pragma unroll
    for (int i = 0; i < kConfig.columns / 2; i += 4) {
      const auto pair = Pack<float, 2>::load(own + 2 * i);
#pragma unroll
      for (int j = 0; j < 4 * kConfig.pipeline.matrices; ++j) sums[j / 4][i + j % 4] = pair[j % 2];
    }
  }

  void multiply(const KTile& k, PlanarSums<kConfig>& sums) const {
    constexpr PlanarConfig c = kConfig;
    constexpr int kRows = c.height.reach();
    const Pitches pitches = block_.source().pitches;
#pragma unroll
    for (int i = 0; i < c.steps * kRows; ++i) {
      const int step = i / kRows;
      const int row = i % kRows;
      if (!is_met(row)) continue;
      Window windows[kLaneChannels];
#pragma unroll
      for (int j = 0; j < kLaneChannels; ++j) {
        const int channel = 4 * (step * kLaneChannels + j);
        windows[j] = Window(k.source + channel * pitches.channel + row * pitches.row);
      }
#pragma unroll
      for (int tap = 0; tap < c.width.taps; tap += c.taps_at_once)
        multiply_taps(k, windows, {step, row, tap}, sums);
    }
  }

  static constexpr bool is_met(int row) {
    constexpr ThreadAxis height = kConfig.height;
    bool met = false;
#pragma unroll
    for (int i = 0; i < height.cells * height.taps; ++i)
      met |= height.met(i / height.taps, i % height.taps) == row;
    return met;
  }

  /// The products of some taps with one row of the window.
  struct Group {
    int step, row, first_tap;
  };

  /// A word of a left operand: for one place of the window, and one half of the lane's channels.
  unsigned operand(const KTile& k, Window (&windows)[kLaneChannels], const Group& group, int place,
                   int half) const {
    constexpr RowTile tile = kSource;
    constexpr int kPerWord = kLaneChannels / 2;
    Window* const own = windows + half * kPerWord;
    unsigned word = kPerWord == 1 ? own->element(place) : own->pair(place, own[1], place);
    if constexpr (kConfig.ragged) {
      const int left = k.channels - threadIdx.x % 4 - 4 * (2 * group.step + half) * kPerWord;
      word &= left > 4 * (kPerWord - 1) ? ~0U : left > 0 ? 0xffff : 0;
    }
    const int* const extent = block_.arguments.source.extent;
    const bool has_row = !tile.row_edges.reach(group.row, group.row) ||
                         within(k.row + group.row * kConfig.row_gap, extent[1]);
    const bool has_column =
        !tile.column_edges.reach(place, place) || within(k.column + place, extent[2]);
    return has_row && has_column ? word : 0;
  }

  /// A group runs while the operands of the next are made.
  void multiply_taps(const KTile& k, Window (&windows)[kLaneChannels], const Group& group,
                     PlanarSums<kConfig>& sums) const {
    constexpr PlanarConfig c = kConfig;
    constexpr int kOperands = c.taps_at_once * kPairs;
    const auto place_of = [&](int index) {
      const int tap = group.first_tap + index / kPairs;
      return tap < c.width.taps ? c.width.met(c.first_of(index % kPairs), tap) : -1;
    };
    unsigned operands[kOperands][4];
#pragma unroll
    for (int i = 0; i < 4 * kOperands; ++i) {
      if (place_of(i / 4) < 0) continue;
      const unsigned word =
          operand(k, windows, group, place_of(i / 4) + i % 2 * c.width.cell_step, i % 4 / 2);
      // A word may be in two operands. Left to itself, the compiler copies it for each product.
      operands[i / 4][i % 4] = i % 2 == 1 && kSharesWords ? copy_of(word) : word;
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < c.height.cells * c.height.taps; ++i) {
      const int cell_row = i / c.height.taps;
      const int tap_row = i % c.height.taps;
      if (c.height.met(cell_row, tap_row) != group.row) continue;
#pragma unroll
      for (int j = 0; j < kOperands; ++j) {
        if (place_of(j) < 0) continue;
        const int tap =
            (group.step * c.height.taps + tap_row) * c.width.taps + group.first_tap + j / kPairs;
        add_product(sums[cell_row * kPairs + j % kPairs], operands[j],
                    describe_lines<kStepBytes>(k.weights + tap * (c.tap_bytes() / kChunkBytes),
                                               kGroupLines * kStepBytes));
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  PlanarJobs<T, kConfig> block_;
};

template <class T, PlanarConfig kConfig>
void planar_forward(const Pointers& pointers, const PlanarArguments& arguments) {
  run_warpgroups<kConfig.pipeline>(PlanarForward<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
