// The forward and data passes. A block keeps one block of columns. For each job it goes through all
// the k-tiles, with weights that pack.cuh has packed into the workspace.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_mma/store.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig>
class GemmForward {
 public:
  GemmForward(const Pointers& pointers, const GemmArguments& arguments)
      : work_(pointers, arguments, blockIdx.x) {}

  /// Lays out the bias as the sums lie.
  void prepare() const {
    constexpr Columns columns = kConfig.columns;
    if (threadIdx.x >= kColumns) return;
    const int channel = columns.channel(columns.of_operand(threadIdx.x));
    bias()[threadIdx.x] = work_.epilogue().bias(work_.first_target_channel() + channel,
                                                channel < work_.target_channels());
  }

  void produce(int producer) const {
    const FastDivmod& k_tiles = work_.arguments.k_tiles;
    const int iterations = work_.jobs() * k_tiles.value;
#pragma unroll 1
    for (int index = producer; index < iterations; index += kConfig.pipeline.producers) {
      const State state(index);
      int job = index;
      const int k_tile = k_tiles.divmod(job);
      // Load the source into registers, wait for an empty stage, and store it there.
      work_.fill_source(job, k_tile, shared_memory() + source_offset(state), [&] {
        state.producer_acquire();
        // Hazard: the launch before this one may still be packing the weights.
        if (index == producer) grid_dependency_wait();
        if (!kResident || job == 0) fetch_weights(k_tile, state);
      });
      state.template producer_commit<kConfig.source.cp_async || !kConfig.pipeline.wgmma>();
    }
  }

  void consume(int consumer) const {
    constexpr GemmConfig g = kConfig;
    constexpr int kInTurn = g.pipeline.ping_pong ? g.pipeline.consumers : 1;
    const unsigned warp = threadIdx.x / 32 % (g.pipeline.rows() / (16 * kMatrices));
    const unsigned lane = threadIdx.x % 32;
    // Find the row of the source tile that this lane gives to ldmatrix, for each matrix.
    int rows[kMatrices];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      rows[m] = g.cell_offset((warp * kMatrices + m) * 16 + lane % 16);
    }

    const int jobs = work_.jobs();
    const int k_tiles = work_.arguments.k_tiles.value;
#pragma unroll 1
    for (int job = kInTurn > 1 ? consumer : 0; job < jobs; job += kInTurn) {
      if constexpr (kConfig.accumulate || kFusion.residual)
        JobStore<T, kConfig>(work_, job).prefetch_inputs();
      MmaMainloop<T, kConfig.pipeline, kColumns,
                  CoreMatrices{kColumns * kChunkBytes, 8 * kChunkBytes}>
          product;
      start_from_bias(product.sums);
      OrderBarrier<kInTurn>(job).wait();
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
        const State state(job * k_tiles + k_tile);
        const int second = fresh_thread_index() / 16U % 2;
        const auto load = [&](int step, unsigned (&words)[kMatrices][4]) {
          constexpr GemmConfig gemm = kConfig;
          const unsigned first = gemm.chunk_offset(2 * step);
          const int gap = gemm.chunk_offset(2 * step + 1) - first;
#pragma unroll
          for (int m = 0; m < kMatrices; ++m) {
            const int row = opaque(source_offset(state) + rows[m] + second * gap);
            load_matrices<4, false>(words[m], shared_memory() + row + first);
          }
        };
        // Wait for the k-tile, multiply it, and hand its stage back to the producers.
        state.consumer_wait();
        if (k_tile + 1 == k_tiles) OrderBarrier<kInTurn>(job).signal();
        product.template add<g.steps()>(load, weights(k_tile, state));
        state.consumer_release();
      }
      JobStore<T, kConfig>(work_, job).store(product.sums);
    }
  }

 private:
  using State = PipelineState<kConfig.pipeline.stages>;
  static constexpr int kColumns = kConfig.columns.count;
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kWeightBytes = kConfig.weight_bytes();
  static constexpr bool kResident = kConfig.pipeline.resident_k_tiles > 0;

  static float* bias() {
    return reinterpret_cast<float*>(shared_memory() + GemmConfig::kTableStart);
  }
  static char* weights(int k_tile, const State& state) {
    constexpr int kStart = kConfig.operands_start();
    return shared_memory() + kStart + (kResident ? k_tile : state.stage()) * kWeightBytes;
  }
  static int source_offset(const State& state) {
    constexpr int kStart = kConfig.sources_start(false);
    constexpr int kBytes = kConfig.source.bytes();
    return kStart + state.stage() * kBytes;
  }

  void fetch_weights(int k_tile, const State& state) const {
    const char* const from =
        static_cast<const char*>(work_.pointers.workspace) +
        (Long{work_.column_block()} * work_.arguments.k_tiles.value + k_tile) * kWeightBytes;
    const int thread = threadIdx.x % kWarpgroupThreads;
    if constexpr (kConfig.pipeline.wgmma) {
      if (thread != 0) return;
      expect_bytes(state.full(), kWeightBytes);
      load_bytes(weights(k_tile, state), from, kWeightBytes, state.full());
    } else {
      for (int i = thread * kChunkBytes; i < kWeightBytes; i += kWarpgroupThreads * kChunkBytes) {
        copy_async(weights(k_tile, state) + i, from + i, kChunkBytes);
      }
    }
  }

  static void start_from_bias(float (&sums)[kMatrices][kColumns / 2]) {
#pragma unroll
    for (int core = 0; core < kColumns / 8; ++core) {
      const auto pair = Pack<float, 2>::load(bias() + 8 * core + threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4 * kMatrices; ++i) sums[i / 4][4 * core + i % 4] = pair[i % 2];
    }
  }

  BlockWork<T, kConfig> work_;
};

}  // namespace faltung::gpu::kernels
