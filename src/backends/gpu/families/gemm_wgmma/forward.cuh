// The forward and data passes. Sources and weights go round rings of their own, since one box of
// the source serves all the taps of its part, and the weights of those would not fit one stage.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_wgmma/amender.cuh"
#include "backends/gpu/families/gemm_wgmma/leak_repair.cuh"
#include "backends/gpu/families/gemm_wgmma/moments.cuh"
#include "backends/gpu/families/gemm_wgmma/repair.cuh"

namespace faltung::gpu::kernels {

template <class T, WgmmaConfig kConfig>
class WgmmaForward {
 public:
  WgmmaForward(const Pointers& pointers, const WgmmaArguments& arguments)
      : block_(pointers, arguments) {}

  void prepare() const {
    if (threadIdx.x != 0) return;
    prefetch_map(block_.arguments.weight_map);
    prefetch_map(block_.arguments.source_map);
    // One lane of each warp releases a stage.
    constexpr int kReleases = 4 * kConfig.pipeline.consumers_per_job();
    SourceState::prepare(kSource.amended ? 32 * kAmendingWarps : 1, kReleases);
    if constexpr (kSource.amended) Landed::prepare(1, 1);
    WeightState::prepare(1, kReleases);
    Store::prepare();
  }

  void produce(int /*producer*/) const {
    const int warp = same_in_warp(threadIdx.x % kWarpgroupThreads / 32);
    const bool is_first_lane = threadIdx.x % 32 == 0;
    if (warp >= 4 - kAmendingWarps) {
      if constexpr (kSource.amended) amend_sources();
    } else if (is_first_lane) {
      if (warp == 0) load_weights();
      if (warp == 3 - kAmendingWarps) copy_sources();
    }
  }

  void consume(int consumer) const {
    const int first_matrix = kInTurn > 1 ? 0 : consumer * kMatrices;
    const int first_row = block_.first_channel + first_matrix * kWarpgroupRows;
    float bias[kMatrices][2];
#pragma unroll
    for (int i = 0; i < 2 * kMatrices; ++i) {
      const int channel = first_row + lane_row(i);
      bias[i / 2][i % 2] = block_.epilogue().bias(channel, channel < block_.target_end());
    }
    LanePrologue<T, kConfig> prologue(block_.pointers, block_.arguments.problem, block_.slice(),
                                      first_row + lane_row(0),
                                      [](int i) { return lane_row(i) - lane_row(0); });
    Store store(block_, consumer);
    WeightGuard<T, kConfig> guard(block_, consumer);
    BoxMoments<T, kConfig> moments(block_, consumer);
    if constexpr (kResident) WeightState(0).consumer_wait();

    unsigned tiles = 0;
    unsigned k_tiles = 0;
    block_.for_each_tile([&](const TargetTile& tile) {
      const unsigned turn = tiles++;
      const unsigned first_k_tile = k_tiles;
      k_tiles += block_.k_tiles(tile);
      if (kInTurn > 1 && turn % kInTurn != consumer) return;

      Origin origin = tile.origin;
      origin.channel = first_row;
      store.start(origin);
      WgmmaSums<kConfig> sums;
#pragma unroll
      for (int i = 0; i < kMatrices * kSums; ++i)
        sums[i / kSums][i % kSums] = bias[i / kSums][i / 2 % 2];
      multiply(tile, turn, first_k_tile, first_matrix, sums);
      store.acquire();
      if (!kConfig.gaps || !guard.finishes_directly(origin, sums, prologue)) {
        const LeakRepair<T, kConfig> repair(block_, consumer, sums);
        store.store(origin, sums, prologue);
        if constexpr (kConfig.leaks) repair.run(origin, [&] { store.await_writes(); });
      }
      if constexpr (kFusion.moments) moments.add(origin);
    });
    if constexpr (kFusion.moments) moments.finish(first_row);
    if constexpr (kFusion.primal && kFusion.affine) leave_partials(prologue, consumer, first_row);
    store.finish();
  }

 private:
  static constexpr LineTile kSource = kConfig.windows.source;
  static constexpr int kLineBytes = kSource.line_bytes;
  static constexpr int kTaps = kConfig.windows.part.count();
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kSums = kConfig.columns / 2;
  static constexpr int kInTurn = kConfig.teams();
  static constexpr int kTapBytes = kConfig.tap_bytes();
  static constexpr int kMatrixBytes = kConfig.matrix_bytes();
  /// If so, the ring of the weights is one barrier that says that they have all arrived.
  static constexpr bool kResident = kConfig.weight_stages == 0;
  static constexpr int kAmendingWarps = kConfig.amending_warps();
  using SourceState = PipelineState<kConfig.pipeline.stages>;
  using Landed = Landing<kConfig.pipeline.stages>;
  using WeightState = PipelineState<kResident ? 1 : kConfig.weight_stages, 1>;
  using Store = BoxStore<T, kConfig>;

  static char* source_of(const SourceState& state) {
    constexpr int kBytes = kSource.bytes();
    return tiles() + state.stage() * kBytes;
  }
  static char* weights_at(int slot) {
    constexpr int kStart = kConfig.weights_start();
    return tiles() + kStart + slot * kTapBytes;
  }
  int resident_slot(int tap, int channel_block) const {
    return tap * block_.arguments.channel_blocks.value + channel_block;
  }

  /// Of the affine's gradient. Four lanes share a row.
  void leave_partials(const LanePrologue<T, kConfig>& prologue, int consumer, int first_row) const {
    const int channels = block_.arguments.target_channels;
#pragma unroll
    for (int i = 0; i < 2 * kMatrices; ++i) {
      Products<float> sums = prologue.of(i);
#pragma unroll
      for (int mask = 1; mask < 4; mask *= 2)
        sums.merge({shuffle_xor(sums.gradient, mask), shuffle_xor(sums.product, mask)});
      const int channel = first_row + lane_row(i);
      if (threadIdx.x % 4 != 0 || channel >= channels) continue;
      layer_partial<Products<float>>(block_.pointers, channels, block_.team_of(consumer), channel) =
          sums;
    }
  }

  /// Calls `visit(origin, index)` for the box of each of the block's k-tiles.
  template <class Visit>
  void for_each_source(const Visit& visit) const {
    unsigned index = 0;
    block_.for_each_tile([&](const TargetTile& tile) {
      block_.for_each_k_tile(tile, [&](const Origin& origin, int /*tap*/, int /*channel_block*/) {
        visit(origin, index++);
      });
    });
  }

  /// One thread gives the TMA its orders.
  void copy_sources() const {
    constexpr int kBytes = kSource.box_bytes();
    for_each_source([&](const Origin& origin, unsigned index) {
      const SourceState state(index);
      Barrier* const landed = kSource.amended ? Landed(index).full() : state.full();
      state.producer_acquire();
      arrive_expecting(landed, kBytes);
      load_box(source_of(state), block_.arguments.source_map, origin, landed);
    });
  }

  void amend_sources() const {
    const WgmmaArguments& arguments = block_.arguments;
    for_each_source([&](const Origin& origin, unsigned index) {
      const SourceState state(index);
      const unsigned thread =
          fresh_thread_index() % unsigned{kWarpgroupThreads} - 32 * (4 - kAmendingWarps);
      Amender<T, kSource, kAmendingWarps, kConfig.reversed>(block_.pointers, arguments.problem,
                                                            arguments.source, origin, thread)
          .amend(source_of(state), [&] { Landed(index).consumer_wait(); });
      state.template producer_commit<false>();
    });
  }

  void load_weights() const {
    // Hazard: the launch before this one may still be packing them.
    grid_dependency_wait();
    if constexpr (kResident) {
      arrive_expecting(WeightState(0).full(), kConfig.resident_taps * kTapBytes);
#pragma unroll 1
      for (int slot = 0; slot < kConfig.resident_taps; ++slot) {
        int tap = slot;
        const int channel_block = block_.arguments.channel_blocks.divmod(tap);
        load_tap(weights_at(slot), tap, channel_block, WeightState(0).full());
      }
      return;
    }
    unsigned index = 0;
    block_.for_each_tile([&](const TargetTile& tile) {
      block_.for_each_k_tile(tile, [&](const Origin& /*origin*/, int tap, int channel_block) {
#pragma unroll 1
        for (int i = 0; i < kTaps; ++i) {
          const WeightState state(index++);
          state.producer_acquire();
          arrive_expecting(state.full(), kTapBytes);
          load_tap(weights_at(state.stage()), tap + block_.tap_offset(i), channel_block,
                   state.full());
        }
      });
    });
  }

  void load_tap(char* to, int tap, int channel_block, Barrier* barrier) const {
    const int term = channel_block * static_cast<int>(kLineBytes / sizeof(T));
#pragma unroll
    for (int m = 0; m < kTapBytes / kMatrixBytes; ++m) {
      const int row = block_.first_channel + m * kWarpgroupRows;
      const int at[5] = {kConfig.weights_transposed ? row - block_.target_start() : term, tap,
                         kConfig.weights_transposed ? block_.source_start() + term : row};
      load_box(to + m * kMatrixBytes, block_.arguments.weight_map, at, barrier);
    }
  }

  /// The products of one tap are a group. Once one is issued, the one before it is awaited, and its
  /// stages go back to the producer.
  void multiply(const TargetTile& tile, unsigned turn, unsigned first_k_tile, int first_matrix,
                WgmmaSums<kConfig>& sums) const {
    const auto release = [](unsigned k_tile, int tap) {
      if (threadIdx.x % 32 != 0) return;
      if constexpr (!kResident) WeightState(k_tile * kTaps + tap).consumer_release();
      if (tap == kTaps - 1) SourceState(k_tile).consumer_release();
    };
    constexpr int kSourceChunks = kSource.bytes() / kChunkBytes;
    constexpr int kWeightsStart = kConfig.weights_start();
    const int first_weights =
        tiles_in_chunks() + (kWeightsStart + first_matrix * kMatrixBytes) / kChunkBytes;

    OrderBarrier<kInTurn>(turn).wait();
    unsigned k_tile = first_k_tile;
    block_.for_each_k_tile(tile, [&](const Origin& /*origin*/, int first_tap, int channel_block) {
      const SourceState source(k_tile);
      source.consumer_wait();
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const WeightState weights(k_tile * kTaps + i);
        if constexpr (!kResident) weights.consumer_wait();
        const int slot = kResident ? resident_slot(first_tap + block_.tap_offset(i), channel_block)
                                   : weights.stage();
        multiply_tap(first_weights + slot * (kTapBytes / kChunkBytes),
                     tiles_in_chunks() + source.stage() * kSourceChunks, i, sums);
        if (kResident && i > 0) continue;
        wgmma_wait<1>();
        if (i > 0) {
          release(k_tile, i - 1);
        } else if (k_tile != first_k_tile) {
          release(k_tile - 1, kTaps - 1);
        }
      }
      ++k_tile;
    });
    OrderBarrier<kInTurn>(turn).signal();
    await_products(sums);
    if (k_tile != first_k_tile) release(k_tile - 1, kTaps - 1);
  }

  /// Both addresses are in chunks.
  static void multiply_tap(int weights, int source, int tap, WgmmaSums<kConfig>& sums) {
    constexpr Windows w = kConfig.windows;
    constexpr bool kTransposed = kConfig.weights_transposed;
    constexpr int kWeightLine = kTransposed ? kLongestLine : kLineBytes;
    // Transposed weights have a line for each term.
    constexpr int kWeightStep = kTransposed ? 2 * kGroupLines * kLongestLine : kStepBytes;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kConfig.steps * kMatrices; ++i) {
      const int step = i / kMatrices;
      const int a = weights + (i % kMatrices * kMatrixBytes + step * kWeightStep) / kChunkBytes;
      const int b = source + (w.tap_line(tap) * kLineBytes + step * kStepBytes) / kChunkBytes;
      add_product(sums[i % kMatrices], describe_lines<kWeightLine>(a, kGroupLines * kWeightLine),
                  describe_lines<kLineBytes>(b, kConfig.group_pitch * kLineBytes));
    }
    wgmma_commit();
  }

  BlockTiles<T, kConfig> block_;
};

template <class T, WgmmaConfig kConfig>
void wgmma_forward(const Pointers& pointers, const WgmmaArguments& arguments) {
  run_warpgroups<kConfig.pipeline>(WgmmaForward<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
