// The weight pass. A block keeps one stage as its rows and one block of columns, and sums over the
// cells of its jobs. It leaves a slab in the workspace, column by column, for gemm_weights.cuh.
#pragma once

#include "gemm_share.cuh"
#include "product.cuh"
#include "ring.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm>
class GemmGradient {
 public:
  GemmGradient(const Pointers& pointers, const GemmArguments& arguments)
      : share_(pointers, arguments, arguments.stages.divide(blockIdx.x)) {}

  /// Lists where the cells lie, and clears those that round a box up to whole steps.
  void prepare() const {
    constexpr Gemm g = kGemm;
    for (int i = threadIdx.x; i < kSteps * kStepCells; i += g.crew.threads()) {
      cell_offsets()[i] = g.cell_offset(i);
    }
    if (g.cells() % kStepCells == 0) return;
    auto* const words = reinterpret_cast<unsigned*>(target(Slot(0)));
    for (int i = threadIdx.x; i < g.crew.slots * kTargetBytes / kChunkBytes;
         i += g.crew.threads()) {
      Pack<unsigned, 4>{}.store(words + 4 * i);
    }
  }

  void produce(int producer) const {
    const int jobs = share_.jobs();
    const int stage = blockIdx.x % share_.arguments.stages.value;
#pragma unroll 1
    for (int job = producer; job < jobs; job += kGemm.crew.producers) {
      const Slot turn(job);
      share_.fill_source(job, stage, source(turn), [&] { turn.await_room(); });
      PanelFiller<T, kGemm.target, kGemm.crew.held_words>(share_.target(), share_.arguments.target,
                                                          share_.batch(), share_.target_corner(job),
                                                          share_.target_channels())
          .fill(target(turn), [] {});
      turn.template publish<kGemm.source.verbatim>();
    }
    admit_next_launch();
  }

  void consume(int /*consumer*/) const {
    constexpr Gemm g = kGemm;
    const unsigned lane = threadIdx.x % 32;
    unsigned rows[kMatrices];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const unsigned row = first_row(m) + (kWide ? lane / 4 * 2 : lane / 8 % 2 * 8);
      rows[m] = g.chunk_offset(row / kElements) + row % kElements * sizeof(T);
    }

    Product<T, kGemm.crew, kColumns, kCores> product{};
    const int jobs = share_.jobs();
#pragma unroll 1
    for (int job = 0; job < jobs; ++job) {
      const Slot turn(job);
      // Each step reads the next one's offsets, so that its loads need not wait for them.
      const unsigned* const table = cell_offsets() + (kWide ? lane % 4 : lane / 16 * 8 + lane % 8);
      unsigned cells[2] = {table[0], table[kWide ? 4 : 0]};
      const auto load = [&](int step, unsigned (&words)[kMatrices][4]) {
        load_transposed(source(turn), rows, cells, words);
        if (step + 1 == kSteps) return;
        cells[0] = table[(step + 1) * kStepCells];
        if (kWide) cells[1] = table[(step + 1) * kStepCells + 4];
      };
      turn.await_stage();
      if constexpr (g.crew.warpgroups) show_to_async_units();
      product.template add<kSteps>(load, target(turn));
      turn.release();
    }
    write_slab(product.sums);
  }

 private:
  using Slot = Turn<kGemm.crew.slots>;
  /// Tensor cores transpose only 16-bit elements.
  static constexpr bool kWide = sizeof(T) == 4;
  static constexpr int kElements = kChunkBytes / sizeof(T);
  static constexpr int kStepCells = 2 * kElements;
  static constexpr int kSteps = (kGemm.cells() - 1) / kStepCells + 1;
  static constexpr int kColumns = kGemm.columns.count;
  static constexpr int kMatrices = kGemm.crew.matrices;
  static constexpr int kTargetBytes = kGemm.target.bytes();
  static constexpr int kPitchBytes = kGemm.target.pitch * kChunkBytes;
  static constexpr Cores kCores =
      kWide ? Cores{kPitchBytes, 8 * kChunkBytes} : Cores{8 * kChunkBytes, kPitchBytes, true};

  static unsigned* cell_offsets() {
    return reinterpret_cast<unsigned*>(shared_memory() + Gemm::kTableStart);
  }
  static char* target(const Slot& turn) {
    constexpr int kStart = kGemm.operands_start();
    return shared_memory() + kStart + turn.slot() * kTargetBytes;
  }
  static char* source(const Slot& turn) {
    constexpr int kStart = kGemm.sources_start(true);
    constexpr int kBytes = kGemm.source.bytes();
    return shared_memory() + kStart + turn.slot() * kBytes;
  }
  static unsigned first_row(int matrix) { return (threadIdx.x / 32 * kMatrices + matrix) * 16; }

  /// With wide elements, a lane's two rows are neighbours, so that one access gets both.
  static void load_transposed(const char* panel, const unsigned (&rows)[kMatrices],
                              const unsigned (&cells)[2], unsigned (&words)[kMatrices][4]) {
    if constexpr (kWide) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const char* const cell = panel + cells[half];
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          const auto pair =
              Pack<unsigned, 2>::load(reinterpret_cast<const unsigned*>(cell + rows[m]));
          words[m][2 * half] = pair.words[0];
          words[m][2 * half + 1] = pair.words[1];
        }
      }
    } else {
      const char* const cell = panel + cells[0];
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) load_matrices<4, true>(words[m], cell + rows[m]);
    }
  }

  static void write_column(float* column, int matrix, float upper, float lower) {
    constexpr int kRows = kGemm.chunks() * kElements;
    const unsigned row = first_row(matrix) + threadIdx.x % 32 / 4 * (kWide ? 2 : 1);
    const unsigned other = row + (kWide ? 1 : 8);
    if (row < kRows) column[row] = upper;
    if (other < kRows) column[other] = lower;
  }

  void write_slab(const float (&sums)[kMatrices][kColumns / 2]) const {
    constexpr int kRows = kGemm.chunks() * kElements;
    float* const slab = static_cast<float*>(share_.pointers.workspace) +
                        (Long{blockIdx.x} * kColumns + threadIdx.x % 4 * 2) * kRows;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        const float* const pair = &sums[m][i / 2 * 4 + i % 2];
        write_column(slab + (i / 2 * 8 + i % 2) * kRows, m, pair[0], pair[2]);
      }
    }
  }

  Share<T, kGemm> share_;
};

}  // namespace faltung::gpu::kernels
