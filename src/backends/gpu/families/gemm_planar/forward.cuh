// The forward and data passes. A stage holds the rows of the source for one k-tile, and unless all
// weights stay in shared memory, that k-tile's weights.
//
// A thread loads each row of its window once, and makes the left operands of all taps from those
// words. So shared memory is mostly busy with the weights, and from 64 columns on the tensor cores
// are the bound.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_planar/row_loader.cuh"
#include "backends/gpu/families/gemm_planar/row_window.cuh"
#include "backends/gpu/families/gemm_planar/store.cuh"

namespace faltung::gpu::kernels {

template <class T, PlanarConfig kConfig>
class PlanarForward {
 public:
  PlanarForward(const Pointers& pointers, const PlanarArguments& arguments)
      : block_(pointers, arguments) {}

  void prepare() const {
    constexpr int kArrivals = kSource.arrivals();
    if (threadIdx.x != 0) return;
    if constexpr (kSource.route == RowRoute::tma) prefetch_map(block_.arguments.source_map);
    // One more thread brings the weights, and one lane of each warp releases a stage.
    State::prepare(kArrivals + 1, 4 * kConsumers);
    Stagger::prepare();
  }

  void produce(int /*producer*/) const {
    const PlanarArguments& arguments = block_.arguments;
    const RowLoader<T, kSource, kConfig.pipeline.held_words> loader(
        kConfig.reversed ? block_.pointers.y : block_.pointers.x, arguments.source,
        arguments.source_map, block_.source_end());
    unsigned index = 0;
    block_.for_each_job([&](const PlanarJob& job) {
      block_.for_each_k_tile(job, [&](const PlanarKTile& k) {
        const State state(index++);
        state.producer_acquire();
        loader.fill(
            source_of(state), job.rows,
            [&](int row) { return block_.source_origin(job.first_row + row, k); }, state.full());
        if (threadIdx.x % kWarpgroupThreads == kWarpgroupThreads - 32) {
          // Hazard: the launch before this one may still be packing the weights.
          if (index == 1) grid_dependency_wait();
          if (!kResident || job.is_first) {
            copy_bulk(tiles() + slot_of(state, k) * kWeightBytes, block_.packed_weights(k.index),
                      kWeightBytes, state.full());
          }
          arrive(state.full());
        }
        await_warp();
      });
    });
  }

  void consume(int consumer) const {
    const bool is_spoilt = kConfig.reversed && has_spoilt_weights();
    unsigned index = 0;
    block_.for_each_job([&](const PlanarJob& job) {
      const unsigned thread = fresh_thread_index();
      const int window =
          block_.window_start(job, job.first_tile + thread / 4) + thread % 4 * kSource.channel_pitch;
      PlanarSums<kConfig> sums;
      start_from_bias(sums, thread % 4 * 2);
#if !defined(EXP) || EXP != 1
      // Each consumer starts a k-tile after the one before, and so stores while that multiplies.
      if (job.is_first) Stagger(consumer).wait();
#endif
      block_.for_each_k_tile(job, [&](const PlanarKTile& k) {
        const State state(index++);
        state.consumer_wait();
        multiply(source_of(state) + window,
                 tiles_in_chunks() + slot_of(state, k) * (kWeightBytes / kChunkBytes), sums);
        if (index == 1) Stagger(consumer).signal();
        await_products(sums);
        if (threadIdx.x % 32 == 0) state.consumer_release();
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
  using State = PipelineState<kConfig.pipeline.stages>;
  using Stagger = OrderBarrier<kConsumers>;
  using Window = RowWindow<T, kSource, kConfig.width.reach()>;

  static char* source_of(const State& state) {
    constexpr int kStart = kConfig.sources_start();
    constexpr int kBytes = kSource.bytes();
    return tiles() + kStart + state.stage() * kBytes;
  }
  static int slot_of(const State& state, const PlanarKTile& k) {
    return kResident ? k.index : state.stage();
  }

  /// A weight that is not finite would turn the zeros beyond the ends of y into NaN.
  bool has_spoilt_weights() const {
    static_assert(kPackingBlocks == 32 * sizeof(Long));
    grid_dependency_wait();
    return any_in_warp(static_cast<const Long*>(block_.pointers.workspace)[threadIdx.x % 32] != 0);
  }

  void start_from_bias(PlanarSums<kConfig>& sums, int first_column) const {
#pragma unroll
    for (int i = 0; i < kConfig.columns / 4; ++i) {
      const int channel = block_.first_channel() + first_column + i / 2 * 8 + i % 2;
      const float bias = block_.epilogue().bias(channel, channel < block_.target_end());
#pragma unroll
      for (int half = 0; half < 2 * kConfig.pipeline.matrices; ++half)
        sums[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2] = bias;
    }
  }

  /// `source` is the lane's window in its first channel, and `weights` is in chunks.
  static void multiply(const char* source, int weights, PlanarSums<kConfig>& sums) {
    constexpr PlanarConfig c = kConfig;
    constexpr int kRows = c.height.reach();
    constexpr int kStepChunks = kWeightBytes / c.steps / kChunkBytes;
#pragma unroll
    for (int i = 0; i < c.steps * kRows; ++i) {
      const int step = i / kRows;
      const int row = i % kRows;
      if (!is_met(row)) continue;
      Window windows[kLaneChannels];
#pragma unroll
      for (int j = 0; j < kLaneChannels; ++j) {
        const int channel = 4 * (step * kLaneChannels + j);
        windows[j] = Window(source + channel * kSource.channel_pitch + row * kSource.row_pitch);
      }
#pragma unroll
      for (int tap = 0; tap < c.width.taps; tap += c.taps_at_once)
        multiply_taps(windows, row, tap, weights + step * kStepChunks, sums);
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

  /// One group of products, which runs while the operands of the next are made.
  static void multiply_taps(Window (&windows)[kLaneChannels], int row, int first_tap, int weights,
                            PlanarSums<kConfig>& sums) {
    constexpr PlanarConfig c = kConfig;
    constexpr int kOperands = c.taps_at_once * kPairs;
    const auto place_of = [&](int operand) {
      const int tap = first_tap + operand / kPairs;
      return tap < c.width.taps ? c.width.met(c.first_of(operand % kPairs), tap) : -1;
    };
    unsigned operands[kOperands][4];
#pragma unroll
    for (int i = 0; i < 4 * kOperands; ++i) {
      if (place_of(i / 4) < 0) continue;
      const int place = place_of(i / 4) + i % 2 * c.width.cell_step;
      Window* const own = windows + i % 4 / 2 * (kLaneChannels / 2);
      operands[i / 4][i % 4] = sizeof(T) == 4 ? own->word(place) : own->pair(place, own[1], place);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < c.height.cells * c.height.taps; ++i) {
      const int cell_row = i / c.height.taps;
      const int tap_row = i % c.height.taps;
      if (c.height.met(cell_row, tap_row) != row) continue;
#pragma unroll
      for (int j = 0; j < kOperands; ++j) {
        if (place_of(j) < 0) continue;
        const int tap = tap_row * c.width.taps + first_tap + j / kPairs;
        add_product(sums[cell_row * kPairs + j % kPairs], operands[j],
                    describe_lines<kStepBytes>(weights + tap * (c.tap_bytes() / kChunkBytes),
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
