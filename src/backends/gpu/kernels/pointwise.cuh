// Channels-first pointwise layers in bf16 and f16, as plain matrix products on sm_90a.
//
// Tensor cores read 16-bit operands either way round, so both are copied into shared memory as they
// lie, and nothing is turned or packed. Unlike a BLAS, this takes planes that are aligned to only
// four bytes, lets tiles span samples, and sums the weight gradient over the batch.
#pragma once

#include "pointwise.hpp"
#include "product.cuh"
#include "ring.cuh"

namespace faltung::gpu::kernels {

/// A team starts copying from a sheet. What lies beyond its edges becomes zero.
template <Swatch kSwatch, int kVector, class T>
void fill_swatch(char* to, const T* from, const Sheet& sheet, int first_line, int start) {
  constexpr unsigned kLanes = kStrip / kVector;
  const unsigned thread = fresh_thread_index();
  const unsigned line = thread % kTeamThreads / kLanes;
  const unsigned along = thread % kLanes * kVector;
  const unsigned place = kSwatch.offset(line, along);
  from = advance(from, first_line + line, sheet.line_bytes);
#pragma unroll
  for (int strip = 0; strip < kSwatch.length; strip += kStrip) {
    const int at = start + strip + along;
    const int lines = at < sheet.length ? sheet.lines - first_line - line : 0;
    const T* const column = from + sheet.offset(at);
#pragma unroll
    for (int i = 0; i < kSwatch.lines; i += kTeamThreads / kLanes) {
      copy_or_clear<kVector * sizeof(T)>(to + kSwatch.moved(place, i, strip),
                                         advance(column, i, sheet.line_bytes), i < lines);
    }
  }
}

template <class T, Pointwise kShape>
class PointwiseWorker {
 public:
  using Slot = Turn<kShape.crew.slots>;

  PointwiseWorker(const Pointers& pointers, const PointwiseArguments& arguments)
      : pointers_(pointers), arguments_(arguments) {}

  void prepare() const {}

  void produce(int /*producer*/) const {
    const auto* const left = static_cast<const T*>(kWeightPass ? pointers_.y : pointers_.w);
    const auto* const right = static_cast<const T*>(kReversed ? pointers_.y : pointers_.x);
    unsigned turns = 0;
    for (int index = blockIdx.x; index < arguments_.jobs; index += gridDim.x) {
      const Job job = job_at(index);
#pragma unroll 1
      for (int stage = 0; stage < arguments_.stages; ++stage) {
        const Slot turn(turns++);
        const int term = (job.split * arguments_.stages + stage) * kStrip;
        turn.await_room();
        fill_swatch<kRight, kShape.right_vector>(right_of(turn), right, arguments_.right,
                                                 kWeightPass ? job.column : term,
                                                 kWeightPass ? term : job.column);
        fill_swatch<kLeft, kShape.left_vector>(left_of(turn), left, arguments_.left,
                                               kReversed ? term : job.row,
                                               kReversed ? job.row : term);
        turn.template publish<true>();
      }
    }
    if constexpr (kWeightPass) admit_next_launch();
  }

  void consume(int /*consumer*/) const {
    unsigned turns = 0;
    for (int index = blockIdx.x; index < arguments_.jobs; index += gridDim.x) {
      Product<T, kShape.crew, kColumns, kCores> product{};
#pragma unroll 1
      for (int stage = 0; stage < arguments_.stages; ++stage) {
        const Slot turn(turns++);
        turn.await_stage();
        show_to_async_units();
        product.template add<kStrip / 16>(
            [&](int step, unsigned (&words)[kMatrices][4]) {
              load_left(left_of(turn), step, words);
            },
            right_of(turn));
        turn.release();
      }
      if constexpr (kWeightPass) {
        write_slab(job_at(index), product.sums);
      } else {
        write_result(job_at(index), product.sums);
      }
    }
  }

 private:
  static constexpr bool kWeightPass = kShape.weight_pass;
  static constexpr bool kReversed = kShape.reversed;
  static constexpr int kMatrices = kShape.crew.matrices;
  static constexpr int kColumns = kShape.columns;
  static constexpr Swatch kLeft = kShape.left();
  static constexpr Swatch kRight = kShape.right();
  static constexpr Cores kCores{.along = kWeightPass ? kChunkBytes : Swatch::kAlignment,
                                .across = Swatch::kAlignment,
                                .transposed = !kWeightPass,
                                .swizzled = true};
  using Sums = float[kMatrices][kColumns / 2];

  struct Job {
    int row;
    int column;
    int split;
  };

  /// Blocks that run at the same time share what they read.
  Job job_at(int index) const {
    const int row = arguments_.row_tiles.peel(index) * kShape.crew.rows();
    const int column = arguments_.column_tiles.peel(index) * kColumns;
    return {row, column, index};
  }

  static char* left_of(const Slot& turn) {
    constexpr int kStart = kShape.slots_start();
    constexpr int kBytes = kShape.slot_bytes();
    char* const start = shared_memory() + kStart;
    return start + -shared_address(start) % Swatch::kAlignment + turn.slot() * kBytes;
  }
  static char* right_of(const Slot& turn) { return left_of(turn) + kLeft.bytes(); }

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
    }
  }

  void write_slab(const Job& job, const Sums& sums) const {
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

  void write_result(const Job& job, const Sums& sums) const {
    constexpr Swatch kLedge = Pointwise::kLedge;
    constexpr int kVector = kShape.result_vector;
    constexpr unsigned kLanes = kStrip / kVector;
    const Sheet& sheet = arguments_.result;
    const unsigned thread = fresh_thread_index();
    const unsigned lane = thread % 32;
    char* const ledge = shared_memory() + Pointwise::kBarrierBytes + thread / 32 * kLedge.bytes();
    const unsigned put = kLedge.offset(lane / 4, lane % 4 * 2);
    const unsigned take = kLedge.offset(lane / kLanes, lane % kLanes * kVector);

#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const int row = job.row + first_row(thread) + 16 * m;
      const float bias[2] = {bias_of(row + lane / 4), bias_of(row + lane / 4 + 8)};
      T* const first = advance(static_cast<T*>(kReversed ? pointers_.x : pointers_.y),
                               row + lane / kLanes, sheet.line_bytes);
#pragma unroll
      for (int strip = 0; strip < kColumns; strip += kStrip) {
        await_warp();
#pragma unroll
        for (int i = 0; i < kStrip / 2; i += 2) {
          const float* const pair = &sums[m][strip / 2 + i];
          *reinterpret_cast<unsigned*>(ledge + kLedge.moved(put, i / 2 % 2 * 8, i / 4 * 8)) =
              T::pair(pair[0] + bias[i / 2 % 2], pair[1] + bias[i / 2 % 2]);
        }
        await_warp();

        const int at = job.column + strip + lane % kLanes * kVector;
        const int lines = at < sheet.length ? sheet.lines - row - lane / kLanes : 0;
        T* const to = first + sheet.offset(at);
#pragma unroll
        for (int i = 0; i < 16; i += 32 / kLanes) {
          const auto pack =
              Pack<T, kVector>::load(reinterpret_cast<const T*>(ledge + kLedge.moved(take, i, 0)));
          if (i < lines) pack.store(advance(to, i, sheet.line_bytes));
        }
      }
    }
  }

  float bias_of(int row) const {
    if (!arguments_.bias || row >= arguments_.result.lines) return 0;
    return read(static_cast<const T*>(pointers_.bias) + row * arguments_.bias_stride);
  }

  const Pointers& pointers_;
  const PointwiseArguments& arguments_;
};

template <class T, Pointwise kShape>
void pointwise(const Pointers& pointers, const PointwiseArguments& arguments) {
  run_crew<kShape.crew>(PointwiseWorker<T, kShape>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
