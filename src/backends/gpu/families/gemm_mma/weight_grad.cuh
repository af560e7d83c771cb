// The weight pass. A block keeps one k-tile of the forward pass as its rows, and one block of
// columns, and sums over the cells of its jobs. It leaves its partial sums in the workspace, column
// by column, for unpack.cuh.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_mma/block_work.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig>
class GemmWeightGrad {
 public:
  GemmWeightGrad(const Pointers& pointers, const GemmArguments& arguments)
      : work_(pointers, arguments, arguments.k_tiles.divide(blockIdx.x)) {}

  /// Lists where the cells lie, and clears those that round a box up to whole steps.
  void prepare() const {
    constexpr GemmConfig g = kConfig;
    for (int i = threadIdx.x; i < kSteps * kStepCells; i += g.pipeline.threads()) {
      cell_offsets()[i] = g.cell_offset(i);
    }
    if (g.cells() % kStepCells == 0) return;
    auto* const words = reinterpret_cast<unsigned*>(target(State(0)));
    for (int i = threadIdx.x; i < g.pipeline.stages * kTargetBytes / kChunkBytes;
         i += g.pipeline.threads()) {
      Pack<unsigned, 4>{}.store(words + 4 * i);
    }
  }

  void produce(int producer) const {
    const int jobs = work_.jobs();
    const int k_tile = blockIdx.x % work_.arguments.k_tiles.value;
#pragma unroll 1
    for (int job = producer; job < jobs; job += kConfig.pipeline.producers) {
      const State state(job);
      // Fill one stage with the job's boxes of both tensors.
      work_.fill_source(job, k_tile, source(state), [&] { state.producer_acquire(); });
      TileLoader<T, kConfig.target, kConfig.pipeline.held_words, false>(
          work_.target(), work_.arguments.target, work_.batch(), work_.target_origin(job),
          work_.target_channels())
          .fill(target(state), [] {});
      state.template producer_commit<kConfig.source.cp_async>();
    }
    launch_dependents();
  }

  void consume(int /*consumer*/) const {
    constexpr GemmConfig g = kConfig;
    const unsigned lane = threadIdx.x % 32;
    unsigned rows[kMatrices];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const unsigned row = first_row(m) + (kWide ? lane / 4 * 2 : lane / 8 % 2 * 8);
      rows[m] = g.chunk_offset(row / kElements) + row % kElements * sizeof(T);
    }

    MmaMainloop<T, kConfig.pipeline, kColumns, kCores> product{};
    const int jobs = work_.jobs();
#pragma unroll 1
    for (int job = 0; job < jobs; ++job) {
      const State state(job);
      // Each step reads the next one's offsets, so that its loads need not wait for them.
      const unsigned* const table = cell_offsets() + (kWide ? lane % 4 : lane / 16 * 8 + lane % 8);
      unsigned cells[2] = {table[0], table[kWide ? 4 : 0]};
      const auto load = [&](int step, unsigned (&words)[kMatrices][4]) {
        load_transposed(source(state), rows, cells, words);
        if (step + 1 == kSteps) return;
        cells[0] = table[(step + 1) * kStepCells];
        if (kWide) cells[1] = table[(step + 1) * kStepCells + 4];
      };
      // Wait for the boxes, multiply them, and hand their stage back to the producers.
      state.consumer_wait();
      // Hazard: wgmma reads the target tile, which ordinary stores wrote.
      if constexpr (g.pipeline.wgmma) fence_proxy_async();
      product.template add<kSteps>(load, target(state));
      state.consumer_release();
    }
    write_partials(product.sums);
  }

 private:
  using State = PipelineState<kConfig.pipeline.stages>;
  /// Tensor cores transpose only 16-bit elements.
  static constexpr bool kWide = sizeof(T) == 4;
  static constexpr int kElements = kChunkBytes / sizeof(T);
  static constexpr int kStepCells = 2 * kElements;
  static constexpr int kSteps = (kConfig.cells() - 1) / kStepCells + 1;
  static constexpr int kColumns = kConfig.columns.count;
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kTargetBytes = kConfig.target.bytes();
  static constexpr int kPitchBytes = kConfig.target.pitch * kChunkBytes;
  static constexpr CoreMatrices kCores = kWide ? CoreMatrices{kPitchBytes, 8 * kChunkBytes}
                                               : CoreMatrices{8 * kChunkBytes, kPitchBytes, true};

  static unsigned* cell_offsets() {
    return reinterpret_cast<unsigned*>(shared_memory() + GemmConfig::kTableStart);
  }
  static char* target(const State& state) {
    constexpr int kStart = kConfig.operands_start();
    return shared_memory() + kStart + state.stage() * kTargetBytes;
  }
  static char* source(const State& state) {
    constexpr int kStart = kConfig.sources_start(true);
    constexpr int kBytes = kConfig.source.bytes();
    return shared_memory() + kStart + state.stage() * kBytes;
  }
  static unsigned first_row(int matrix) { return (threadIdx.x / 32 * kMatrices + matrix) * 16; }

  /// With wide elements, a lane's two rows are neighbours, so that one access gets both.
  static void load_transposed(const char* tile, const unsigned (&rows)[kMatrices],
                              const unsigned (&cells)[2], unsigned (&words)[kMatrices][4]) {
    if constexpr (kWide) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const char* const cell = tile + cells[half];
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          const auto pair =
              Pack<unsigned, 2>::load(reinterpret_cast<const unsigned*>(cell + rows[m]));
          words[m][2 * half] = pair.words[0];
          words[m][2 * half + 1] = pair.words[1];
        }
      }
    } else {
      const char* const cell = tile + cells[0];
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) load_matrices<4, true>(words[m], cell + rows[m]);
    }
  }

  static void write_column(float* column, int matrix, float upper, float lower) {
    constexpr int kRows = kConfig.chunks() * kElements;
    const unsigned row = first_row(matrix) + threadIdx.x % 32 / 4 * (kWide ? 2 : 1);
    const unsigned other = row + (kWide ? 1 : 8);
    if (row < kRows) column[row] = upper;
    if (other < kRows) column[other] = lower;
  }

  void write_partials(const float (&sums)[kMatrices][kColumns / 2]) const {
    constexpr int kRows = kConfig.chunks() * kElements;
    float* const partials = static_cast<float*>(work_.pointers.workspace) +
                            (Long{blockIdx.x} * kColumns + threadIdx.x % 4 * 2) * kRows;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        const float* const pair = &sums[m][i / 2 * 4 + i % 2];
        write_column(partials + (i / 2 * 8 + i % 2) * kRows, m, pair[0], pair[2]);
      }
    }
  }

  BlockWork<T, kConfig> work_;
};

}  // namespace faltung::gpu::kernels
