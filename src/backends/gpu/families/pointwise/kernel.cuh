// Channels-first pointwise layers in bf16 and f16, as plain matrix products on sm_90a.
//
// Tensor cores read 16-bit operands either way round, so both are copied into shared memory as they
// lie, and nothing is transposed or packed. Unlike a BLAS, this takes planes of any size and
// alignment, lets tiles span samples, and sums the weight gradient over the batch. TF32 is read
// only along the terms, which is how the weight pass has both operands, so it takes that pass too.
// transposed_kernel.cuh has the rest of TF32.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/families/pointwise/jobs.cuh"
#include "backends/gpu/families/pointwise/windows.cuh"

namespace faltung::gpu::kernels {

/// Lines that are not aligned in pairs go through registers. A warp takes half
/// a strip of a line at a time.
template <SwizzledTile kTile, int kVector, class T>
  requires(kVector == 1)
void load_tile(char* to, const T* from, const MatrixView& matrix, int first_line, int start) {
  constexpr int kWarps = kWarpgroupThreads / 32;
  constexpr int kRounds = kStrip / kWarps;  // For half of a square of lines and elements.
  constexpr int kAlong = kTile.length / 32;
  constexpr int kHalves = kTile.lines / kStrip * kAlong;
  constexpr int kAtOnce = kHeldElements / kRounds;
  const unsigned thread = fresh_thread_index();
  const unsigned line = thread % kWarpgroupThreads / 32;
  const unsigned place = kTile.offset(line, thread % 32);
  from = advance(from, first_line + line, matrix.line_bytes);
#pragma unroll
  for (int first = 0; first < kHalves; first += kAtOnce) {
    unsigned held[kAtOnce][kRounds] = {};
#pragma unroll
    for (int half = first; half < first + kAtOnce && half < kHalves; ++half) {
      const int at = start + half % kAlong * 32 + thread % 32;
      const int lines = at < matrix.length ? matrix.lines - first_line - line : 0;
      const T* const column = from + matrix.offset(at);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int i = half / kAlong * kStrip + round * kWarps;
        const T* const element = advance(column, i, matrix.line_bytes);
        if (i < lines) held[half - first][round] = element->bits;
      }
    }
#pragma unroll
    for (int half = first; half < first + kAtOnce && half < kHalves; ++half) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int i = half / kAlong * kStrip + round * kWarps;
        reinterpret_cast<T*>(to + kTile.moved(place, i, half % kAlong * 32))->bits =
            held[half - first][round];
      }
    }
  }
}

template <class T, PointwiseConfig kConfig>
class PointwiseWorker {
 public:
  using State = PipelineState<kConfig.pipeline.stages>;
  using Job = PointwiseJob;

  PointwiseWorker(const Pointers& pointers, const PointwiseArguments& arguments)
      : pointers_(pointers), arguments_(arguments) {}

  void prepare() const {}

  void produce(int /*producer*/) const {
    using Unit = Select<kIsWide, bf16, T>;
    const auto* const left = static_cast<const Unit*>(kWeightPass ? pointers_.y : pointers_.w);
    const auto* const right = static_cast<const Unit*>(kReversed ? pointers_.y : pointers_.x);
    produce_k_tiles<T, kConfig>(arguments_, [&](const State& state, const Job& job, int k_tile) {
      const int term = k_tile * kStrip;
      const int channel = kWeightPass ? job.column : term;
      const int position = kWeightPass ? term : job.column;
      if constexpr (kConfig.patches) {
        load_patches<kRight, kConfig.right_vector>(right_of(state), right, arguments_, position,
                                                   channel);
      } else {
        load_tile<kRight, kConfig.right_vector>(right_of(state), right, arguments_.right, channel,
                                                position);
      }
      load_tile<kLeft, kConfig.left_vector>(left_of(state), left, arguments_.left,
                                            kReversed ? term : job.row, kReversed ? job.row : term);
    });
  }

  void consume(int /*consumer*/) const {
    unsigned iterations = 0;
    for (int index = blockIdx.x; index < arguments_.jobs; index += gridDim.x) {
      MmaMainloop<T, kConfig.pipeline, kColumns, kCores> product{};
#pragma unroll 1
      for (int k_tile = 0; k_tile < arguments_.k_tiles; ++k_tile) {
        const State state(iterations++);
        // Wait for the copies, multiply, and hand the stage back to the producer.
        state.consumer_wait();
        fence_proxy_async();
        product.template add<kStrip / 16>(
            [&](int step, unsigned (&words)[kMatrices][4]) {
              load_left(left_of(state), step, words);
            },
            right_of(state));
        state.consumer_release();
      }
      if constexpr (kWeightPass) {
        write_partials(job_at(index), product.sums);
      } else {
        write_result(job_at(index), product.sums);
      }
    }
  }

 private:
  static constexpr bool kWeightPass = kConfig.weight_pass;
  static constexpr bool kReversed = kConfig.reversed;
  static constexpr bool kIsWide = sizeof(T) == 4;
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kColumns = kConfig.columns;
  static constexpr SwizzledTile kLeft = kConfig.left();
  static constexpr SwizzledTile kRight = kConfig.right();
  static constexpr CoreMatrices kCores{
      .along = kConfig.right_runs_along_terms() ? kChunkBytes : SwizzledTile::kAlignment,
      .across = SwizzledTile::kAlignment,
      .transposed = !kConfig.right_runs_along_terms(),
      .swizzled = true};
  using Sums = float[kMatrices][kColumns / 2];

  Job job_at(int index) const { return pointwise_job<kConfig>(arguments_, index); }

  static char* left_of(const State& state) { return stage_start<kConfig>(state); }
  static char* right_of(const State& state) { return left_of(state) + kLeft.bytes(); }

  static unsigned first_row(unsigned thread) { return thread / 32 * kMatrices * 16; }

  static void load_left(const char* left, int step, unsigned (&words)[kMatrices][4]) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned row = first_row(threadIdx.x);
    const unsigned place = kReversed
                               ? kLeft.offset(lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8)
                               : kLeft.offset(row + lane % 16, lane / 16 * 8);
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      load_matrices<4, kReversed>(words[m],
                                  left + (kReversed ? kLeft.moved(place, 16 * step, 16 * m)
                                                    : kLeft.moved(place, 16 * m, 16 * step)));
#pragma unroll
      for (int i = 0; kIsWide && i < 4; ++i)
        words[m][i] = round_to_tf32(__uint_as_float(words[m][i]));
    }
  }

  void write_partials(const Job& job, const Sums& sums) const {
    const int rows = arguments_.left.lines;
    const int columns = arguments_.right.lines;
    const unsigned thread = fresh_thread_index();
    const int column = job.column + thread % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; ++half) {
      const int row = job.row + first_row(thread) + thread % 32 / 4 + 8 * half;
      if (row >= rows) continue;
      float* const to = static_cast<float*>(pointers_.workspace) +
                        (Long{job.split} * rows + row) * columns + column;
#pragma unroll
      for (int i = 0; i < kColumns; i += 8) {
        const float* const pair = &sums[half / 2][i / 2 + half % 2 * 2];
        if (column + i < columns) Pack<float, 2>::of(pair).store(to + i);
      }
    }
  }

  /// A strided pass writes the zeros between its results with them.
  template <int kCount>
  void store(const Pack<T, kCount>& pack, T* place) const {
    if constexpr (kConfig.row_stride == 0) {
      pack.store(place);
    } else {
      Pack<T, 2 * kCount> spread;
#pragma unroll
      for (int i = 0; i < kCount; ++i) spread.words[i] = pack.words[i / 2] >> i % 2 * 16 & 0xffff;
      spread.store(place);
      clear_skipped_rows<kConfig.row_stride, 2 * kCount>(arguments_, place);
    }
  }

  void write_result(const Job& job, const Sums& sums) const {
    constexpr SwizzledTile kStoreStaging = kConfig.store_staging();
    constexpr int kVector = kConfig.result_vector;
    constexpr unsigned kLanes = kVector > 1 ? kStrip / kVector : 32;
    constexpr int kRowsAtOnce = 32 / kLanes;
    constexpr bool kHasInputs = kConfig.accumulate || kFusion.residual;
    const Epilogue<T> epilogue(pointers_, arguments_.epilogue, kConfig.accumulate);
    const MatrixView& matrix = arguments_.result;
    const auto bias_of = [&](int row) { return epilogue.bias(row, row < matrix.lines); };
    const unsigned thread = fresh_thread_index();
    const unsigned lane = thread % 32;
    char* const staging =
        shared_memory() + PointwiseConfig::kBarrierBytes + thread / 32 * kStoreStaging.bytes();
    const unsigned put = kStoreStaging.offset(lane / 4, lane % 4 * 2);
    const unsigned take = kStoreStaging.offset(lane / kLanes, lane % kLanes * kVector);

#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const int row = job.row + first_row(thread) + 16 * m;
      const float bias[2] = {bias_of(row + lane / 4), bias_of(row + lane / 4 + 8)};
      T* const first = advance(static_cast<T*>(kReversed ? pointers_.x : pointers_.y),
                               row + lane / kLanes, matrix.line_bytes);
#pragma unroll
      for (int strip = 0; strip < kColumns; strip += kStrip) {
        // Calls `visit(index, place in the staging, place in the result, whether that exists)`.
        const auto for_each_access = [&](const auto& visit) {
#pragma unroll
          for (int start = 0; start < kStrip; start += kLanes * kVector) {
            const int at = job.column + strip + start + lane % kLanes * kVector;
            const int lines = at < matrix.length ? matrix.lines - row - lane / kLanes : 0;
            T* const to = result_at<kConfig.row_stride>(arguments_, first, at);
#pragma unroll
            for (int i = 0; i < 16; i += kRowsAtOnce) {
              visit((start / 2 + i) / kRowsAtOnce,
                    reinterpret_cast<T*>(staging + kStoreStaging.moved(take, i, start)),
                    advance(to, i, matrix.line_bytes), i < lines);
            }
          }
        };
        // The inputs come in the way that the results leave, so that a sum is rounded once.
        if constexpr (kHasInputs) {
          Pack<T, kVector> inputs[16 * kStrip / 32 / kVector] = {};
          for_each_access([&](int i, T* /*staged*/, const T* place, bool exists) {
            if (exists) inputs[i] = Pack<T, kVector>::load(epilogue.input_for(place));
          });
          for_each_access([&](int i, T* staged, const T*, bool) { inputs[i].store(staged); });
        }
        await_warp();
#pragma unroll
        for (int i = 0; i < kStrip / 2; i += 2) {
          T* const staged =
              reinterpret_cast<T*>(staging + kStoreStaging.moved(put, i / 2 % 2 * 8, i / 4 * 8));
          const float* const pair = &sums[m][strip / 2 + i];
          float biased[2] = {pair[0] + bias[i / 2 % 2], pair[1] + bias[i / 2 % 2]};
          if constexpr (kHasInputs) {
            const auto inputs = Pack<T, 2>::load(staged);
            biased[0] += inputs[0];
            biased[1] += inputs[1];
          }
          epilogue.template result<2>(biased).store(staged);
        }
        await_warp();
        for_each_access([&](int /*i*/, const T* staged, T* place, bool exists) {
          const auto pack = Pack<T, kVector>::load(staged);
          if (exists) store(pack, place);
        });
      }
    }
  }

  const Pointers& pointers_;
  const PointwiseArguments& arguments_;
};

template <class T, PointwiseConfig kConfig>
void pointwise(const Pointers& pointers, const PointwiseArguments& arguments) {
  run_pipeline<kConfig.pipeline>(PointwiseWorker<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
