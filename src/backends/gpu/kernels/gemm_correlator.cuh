// The forward and data passes. A block keeps one block of columns. For each job it goes through all
// the stages, with weights that gemm_weights.cuh has packed into the workspace.
#pragma once

#include "gemm_epilogue.cuh"
#include "product.cuh"
#include "ring.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm>
class GemmCorrelator {
 public:
  GemmCorrelator(const Pointers& pointers, const GemmArguments& arguments)
      : share_(pointers, arguments, blockIdx.x) {}

  /// Lays out the bias as the sums lie.
  void prepare() const {
    constexpr Columns columns = kGemm.columns;
    const Geometry& p = share_.arguments.geometry;
    if (threadIdx.x >= kColumns) return;
    const int channel = columns.channel(columns.of_operand(threadIdx.x));
    const T* const from = static_cast<const T*>(share_.pointers.bias) +
                          (share_.first_target_channel() + channel) * p.bias_stride;
    bias()[threadIdx.x] = p.bias && channel < share_.target_channels() ? read(from) : 0;
  }

  void produce(int producer) const {
    const Divisor& stages = share_.arguments.stages;
    const int turns = share_.jobs() * stages.value;
#pragma unroll 1
    for (int index = producer; index < turns; index += kGemm.crew.producers) {
      const Slot turn(index);
      int job = index;
      const int stage = stages.peel(job);
      share_.fill_source(job, stage, shared_memory() + source_offset(turn), [&] {
        turn.await_room();
        if (index == producer) await_last_launch();
        if (!kResident || job == 0) fetch_weights(stage, turn);
      });
      turn.template publish<kGemm.source.verbatim || !kGemm.crew.warpgroups>();
    }
  }

  void consume(int consumer) const {
    constexpr Gemm g = kGemm;
    constexpr int kInTurn = g.crew.alternating ? g.crew.consumers : 1;
    const unsigned warp = threadIdx.x / 32 % (g.crew.rows() / (16 * kMatrices));
    const unsigned lane = threadIdx.x % 32;
    int rows[kMatrices];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      rows[m] = g.cell_offset((warp * kMatrices + m) * 16 + lane % 16);
    }

    const int jobs = share_.jobs();
    const int stages = share_.arguments.stages.value;
#pragma unroll 1
    for (int job = kInTurn > 1 ? consumer : 0; job < jobs; job += kInTurn) {
      Product<T, kGemm.crew, kColumns, Cores{kColumns * kChunkBytes, 8 * kChunkBytes}> product;
      start_from_bias(product.sums);
      Baton<kInTurn>(job).take();
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) {
        const Slot turn(job * stages + stage);
        const int second = fresh_thread_index() / 16U % 2;
        const auto load = [&](int step, unsigned (&words)[kMatrices][4]) {
          constexpr Gemm gemm = kGemm;
          const unsigned first = gemm.chunk_offset(2 * step);
          const int gap = gemm.chunk_offset(2 * step + 1) - first;
#pragma unroll
          for (int m = 0; m < kMatrices; ++m) {
            const int row = opaque(source_offset(turn) + rows[m] + second * gap);
            load_matrices<4, false>(words[m], shared_memory() + row + first);
          }
        };
        turn.await_stage();
        if (stage + 1 == stages) Baton<kInTurn>(job).pass();
        product.template add<g.steps()>(load, weights(stage, turn));
        turn.release();
      }
      Epilogue<T, kGemm>(share_, job).store(product.sums);
    }
  }

 private:
  using Slot = Turn<kGemm.crew.slots>;
  static constexpr int kColumns = kGemm.columns.count;
  static constexpr int kMatrices = kGemm.crew.matrices;
  static constexpr int kWeightBytes = kGemm.weight_bytes();
  static constexpr bool kResident = kGemm.crew.resident_stages > 0;

  static float* bias() { return reinterpret_cast<float*>(shared_memory() + Gemm::kTableStart); }
  static char* weights(int stage, const Slot& turn) {
    constexpr int kStart = kGemm.operands_start();
    return shared_memory() + kStart + (kResident ? stage : turn.slot()) * kWeightBytes;
  }
  static int source_offset(const Slot& turn) {
    constexpr int kStart = kGemm.sources_start(false);
    constexpr int kBytes = kGemm.source.bytes();
    return kStart + turn.slot() * kBytes;
  }

  void fetch_weights(int stage, const Slot& turn) const {
    const char* const from =
        static_cast<const char*>(share_.pointers.workspace) +
        (Long{share_.column_block()} * share_.arguments.stages.value + stage) * kWeightBytes;
    const int thread = threadIdx.x % kTeamThreads;
    if constexpr (kGemm.crew.warpgroups) {
      if (thread == 0) copy_bulk(weights(stage, turn), from, kWeightBytes, turn.full());
    } else {
      for (int i = thread * kChunkBytes; i < kWeightBytes; i += kTeamThreads * kChunkBytes) {
        copy_async(weights(stage, turn) + i, from + i, kChunkBytes);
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

  Share<T, kGemm> share_;
};

}  // namespace faltung::gpu::kernels
