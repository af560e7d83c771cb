// Channels-first pointwise layers in TF32 on sm_90a: the forward and data passes, and a weight pass
// over patches.
//
// Tensor cores read TF32 from shared memory only along the terms, and here the source runs across
// them. So this is the transposed product, with the source on the left. A consumer takes it from
// shared memory as it lies, one element at a time, and rounds it in its registers. On the right are
// the weights, which a small kernel ahead rounds and packs, so that each tile is one bulk copy. The
// weight pass has y there, which the producer rounds.
//
// Narrow layers are bound by memory, and wide ones by the tiles' way from the L2 cache.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/families/pointwise/jobs.cuh"
#include "backends/gpu/families/pointwise/windows.cuh"

namespace faltung::gpu::kernels {

/// Each thread writes one chunk. The workspace has all the k-tiles of one tile of columns, and then
/// those of the next.
template <class T>
void pack_pointwise(const Pointers& pointers, const PointwisePacking& packing) {
  constexpr int kChunks = SwizzledTile::kLineBytes / kChunkBytes;
  constexpr int kCount = kChunkBytes / sizeof(T);
  launch_dependents();
  int tile = blockIdx.x;
  const int line = packing.blocks_per_tile.divmod(tile) * kPackedLines + threadIdx.x / kChunks;
  const SwizzledTile layout{packing.blocks_per_tile.value * kPackedLines, kStrip};
  char* const to = static_cast<char*>(pointers.workspace) + Long{tile} * layout.bytes();
  const int first_term = packing.k_tiles.divmod(tile) * kTf32Terms;
  const int channel = tile * layout.lines + line;

  const int chunk = threadIdx.x % kChunks;
  const T* const w = static_cast<const T*>(pointers.w) + channel * packing.channel_stride;
  Pack<T, kCount> pack{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int term =
        first_term + (packing.even_first ? chunk / 2 * 8 + 2 * i + chunk % 2 : chunk * kCount + i);
    if (channel < packing.channels && term < packing.terms)
      pack.words[i] = __uint_as_float(round_to_tf32(w[term * packing.term_stride]));
  }
  pack.store(reinterpret_cast<T*>(to + layout.offset(line, chunk * kChunkBytes / 2)));
}

template <PointwiseConfig kConfig>
class TransposedPointwiseWorker {
 public:
  using State = PipelineState<kConfig.pipeline.stages>;
  using Job = PointwiseJob;

  TransposedPointwiseWorker(const Pointers& pointers, const PointwiseArguments& arguments)
      : pointers_(pointers), arguments_(arguments) {}

  void prepare() const {}

  void produce(int /*producer*/) const {
    produce_k_tiles<f32, kConfig>(arguments_, [&](const State& state, const Job& job, int k_tile) {
      fill(state, job, k_tile);
    });
  }

  void consume(int /*consumer*/) const {
    unsigned iterations = 0;
    for (int index = blockIdx.x; index < arguments_.jobs; index += gridDim.x) {
      MmaMainloop<f32, kConfig.pipeline, kColumns, kCores> product{};
      if (!kWeightPass && arguments_.epilogue.bias) start_from_bias(job_at(index), product.sums[0]);
#pragma unroll 1
      for (int k_tile = 0; k_tile < arguments_.k_tiles; ++k_tile) {
        const State state(iterations++);
        // Wait for the copies, multiply, and hand the stage back to the producer.
        state.consumer_wait();
        const char* const stage = stage_start<kConfig>(state);
        product.template add<kTf32Terms / 8, kConfig.loads_ahead()>(
            [&](int step, unsigned (&words)[1][4]) { load_left(stage, step, words[0]); },
            stage + kLeft.bytes());
        state.consumer_release();
      }
      write_result(job_at(index), product.sums[0]);
    }
  }

 private:
  static constexpr bool kWeightPass = kConfig.weight_pass;
  static constexpr bool kReversed = kConfig.reversed;
  static constexpr int kRows = kConfig.pipeline.rows();
  static constexpr int kColumns = kConfig.columns;
  static constexpr SwizzledTile kLeft = kConfig.left();
  static constexpr SwizzledTile kRight = kConfig.right();
  static constexpr CoreMatrices kCores{
      .along = kChunkBytes, .across = SwizzledTile::kAlignment, .swizzled = true};
  using Sums = float[kColumns / 2];
  static_assert(kConfig.pipeline.matrices == 1);

  Job job_at(int index) const { return pointwise_job<kConfig>(arguments_, index); }

  void fill(const State& state, const Job& job, int k_tile) const {
    constexpr int kVector = kConfig.left_vector;
    const auto* const source = static_cast<const bf16*>(kReversed ? pointers_.y : pointers_.x);
    char* const left = stage_start<kConfig>(state);
    char* const right = left + kLeft.bytes();
    if constexpr (kWeightPass) {
      load_tile<kRight, kConfig.right_vector>(right, static_cast<const bf16*>(pointers_.y),
                                              arguments_.right, job.column, k_tile * kStrip);
    } else if (threadIdx.x % kWarpgroupThreads == 0) {
      const int tile = job.column / kColumns * arguments_.k_tiles + k_tile;
      expect_bytes(state.full(), kRight.bytes());
      load_bytes(right, advance(pointers_.workspace, tile, kRight.bytes()), kRight.bytes(),
                 state.full());
    }
    constexpr bool kAlongTerms = kConfig.left_runs_along_terms();
    const int line = kAlongTerms ? job.row : k_tile * kTf32Terms;
    const int start = kAlongTerms ? k_tile * kStrip : 2 * job.row;
    if constexpr (kConfig.patches) {
      load_patches<kLeft, kVector>(left, source, arguments_, line, start);
    } else {
      load_tile<kLeft, kVector>(left, source, arguments_.left, line, start);
    }
  }

  static unsigned first_row(unsigned thread) { return thread / 32 * 16; }

  static void load_left(const char* left, int step, unsigned (&words)[4]) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned row = first_row(threadIdx.x);
    if constexpr (kConfig.left_runs_along_terms()) {
      const unsigned place = kLeft.offset(row + lane % 16, lane / 16 * 8);
      load_matrices<4, false>(words, left + kLeft.moved(place, 0, 16 * step));
    } else {
      // A thread has two terms of the step, four places apart, in two rows eight apart.
      constexpr bool kEvenFirst = kConfig.has_even_terms_first();
      const unsigned place = kLeft.offset(lane % 4 * (kEvenFirst ? 2 : 1), 2 * (row + lane / 4));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int line = 8 * step + i / 2 * (kEvenFirst ? 1 : 4);
        words[i] = *reinterpret_cast<const unsigned*>(left + kLeft.moved(place, line, i % 2 * 16));
      }
    }
#pragma unroll
    for (unsigned& word : words) word = round_to_tf32(__uint_as_float(word));
  }

  f32* target_of(const Job& job) const {
    if constexpr (!kWeightPass) return static_cast<f32*>(kReversed ? pointers_.x : pointers_.y);
    const Long weights = Long{arguments_.left.lines} * arguments_.right.lines;
    return static_cast<f32*>(pointers_.workspace) + job.split * weights;
  }

  void start_from_bias(const Job& job, Sums& sums) const {
    const Epilogue<f32> epilogue(pointers_, arguments_.epilogue);
    const int first = job.column + fresh_thread_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int channel = first + i / 2 * 8 + i % 2;
      const float bias = epilogue.bias(channel, channel < arguments_.result.lines);
      sums[i / 2 * 4 + i % 2] = sums[i / 2 * 4 + i % 2 + 2] = bias;
    }
  }

  /// A few columns at a time pass through shared memory, and leave it with neighbouring threads
  /// along a line. Short pieces of a line would each write parts of two sectors, which is slow.
  void write_result(const Job& job, const Sums& sums) const {
    constexpr SwizzledTile kStaging = kConfig.store_staging();
    constexpr int kThreads = kConfig.pipeline.consumers * kWarpgroupThreads;
    constexpr int kVector = kConfig.result_vector;
    constexpr unsigned kLanes = kRows / kVector;
    constexpr int kLinesAtOnce = kThreads / kLanes;
    // A strided pass writes the zeros between its results with them.
    constexpr int kSpread = kConfig.row_stride == 0 ? 1 : 2;
    using Run = Pack<f32, kSpread * kVector>;
    static_assert(kColumns % (2 * kStaging.lines) == 0, "every job starts with the same buffer");

    const Epilogue<f32> epilogue(pointers_, arguments_.epilogue, kConfig.accumulate);
    const MatrixView& matrix = arguments_.result;
    const unsigned thread = fresh_thread_index();
    const unsigned put = kStaging.offset(thread % 4 * 2, 2 * (first_row(thread) + thread % 32 / 4));
    const unsigned take = kStaging.offset(thread / kLanes, 2 * (thread % kLanes * kVector));
    const int position = job.row + thread % kLanes * kVector;
    const int channel = job.column + thread / kLanes;
    const int lines = 2 * position < matrix.length ? matrix.lines - channel : 0;
    f32* const line = advance(target_of(job), channel, matrix.line_bytes);
    f32* const to = result_at<kConfig.row_stride>(arguments_, line, position);
    // If the compiler saw that an input lies where its result goes, it would hold each address in
    // registers across the barrier.
    const f32* const from = opaque_global(epilogue.input_for(to));

#pragma unroll
    for (int first = 0; first < kColumns; first += kStaging.lines) {
      // Hazard: other threads may still be reading the last round, so two buffers take turns.
      char* const staging = shared_memory() + PointwiseConfig::kBarrierBytes +
                            first / kStaging.lines % 2 * kStaging.bytes();
      // Start loading the inputs, and put the sums down where MmaMainloop says that they belong.
      Run inputs[kStaging.lines / kLinesAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kStaging.lines; i += kLinesAtOnce) {
        const f32* const place = advance(from, first + i, matrix.line_bytes);
        if (epilogue.has_inputs() && first + i < lines) inputs[i / kLinesAtOnce] = Run::load(place);
      }
#pragma unroll
      for (int i = 0; i < kStaging.lines / 2; ++i) {
        const unsigned at = kStaging.moved(put, i / 4 * 8 + i % 2, i / 2 % 2 * 16);
        *reinterpret_cast<f32*>(staging + at) = sums[first / 2 + i];
      }
      await_first_threads<kThreads>();
      // Take them up along the lines, and store the results.
#pragma unroll
      for (int i = 0; i < kStaging.lines; i += kLinesAtOnce) {
        const auto staged = Pack<f32, kVector>::load(
            reinterpret_cast<const f32*>(staging + kStaging.moved(take, i, 0)));
        Run& run = inputs[i / kLinesAtOnce];
#pragma unroll
        for (int j = 0; j < kVector; ++j)
          run.words[kSpread * j] = epilogue.has_inputs() ? run[kSpread * j] + staged[j] : staged[j];
        f32* const place = advance(to, first + i, matrix.line_bytes);
        if (first + i >= lines) continue;
        epilogue.template result<kSpread * kVector>(run.words).store(place);
        if constexpr (!kConfig.accumulate)
          clear_skipped_rows<kConfig.row_stride, kSpread * kVector>(arguments_, place);
      }
    }
  }

  const Pointers& pointers_;
  const PointwiseArguments& arguments_;
};

template <class T, PointwiseConfig kConfig>
void pointwise_transposed(const Pointers& pointers, const PointwiseArguments& arguments) {
  run_pipeline<kConfig.pipeline>(TransposedPointwiseWorker<kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
