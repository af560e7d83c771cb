// The weight pass on tensor cores.
//
// For a pair of the filter's rows, the transposed source rows times the target rows give the
// products of every source column with every target column, summed over the lines. A tap's gradient
// is the sum of one diagonal, so all chunks along a row add into the same blocks, and the diagonals
// are summed once, at the end. The results are split-K partial sums.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/fragment.cuh"
#include "backends/gpu/families/depthwise_toeplitz/lines.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzWeightGrad {
 public:
  ToeplitzWeightGrad(const Pointers& /*pointers*/, const ToeplitzArguments& arguments,
                     const ToeplitzWarp<kConfig>& warp)
      : warp_(warp), sums_bias_(arguments.problem.epilogue.bias && warp.tap_block == 0) {
    constexpr ToeplitzConfig b = kConfig;
    first_slice_ = b.slices < b.axes[0].kernel ? warp.tap_block / b.pair_blocks() * kSlices : 0;
    first_pair_ = warp.tap_block % b.pair_blocks() * kPairs;
    // The last block of threads may have warps to spare.
    is_spare_ = warp.tap_block / b.pair_blocks() * kSlices >= b.axes[0].kernel;
  }

  void work(int stage) {
    constexpr ToeplitzConfig b = kConfig;
    if (is_spare_) return;
#pragma unroll 1
    for (int matrix = warp_.tile; matrix < b.matrices(); matrix += b.tile_warps) {
      const Matrix lines(warp_, stage, matrix * b.matrix_lines());
      Row target[kRows];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (b.axes[0].kernel % kSlices != 0 && first_slice_ + slice >= b.axes[0].kernel) break;
#pragma unroll
        for (int step = 0; step < kRows + kPairs - 1; ++step) {
          if (slice == 0 && step < kRows) load_target(lines, step, target[step]);
          multiply(lines, slice, step, target);
        }
      }
    }
  }

  /// Must follow a barrier, since it reuses the boxes' memory.
  void finish(const Pointers& pointers, const ToeplitzArguments& arguments) const {
    constexpr ToeplitzConfig b = kConfig;
    constexpr int kHeight = b.axes[1].kernel;
    constexpr int kWidth = b.axes[2].kernel;
    constexpr int kTaps = b.axes[0].kernel * kHeight * kWidth;
    const int channel = warp_.first_channel + warp_.channel;
    launch_dependents();
    if (channel >= arguments.channels || is_spare_) return;
    const Long weights = Long{arguments.channels} * kTaps;
    float* const partials =
        static_cast<float*>(pointers.workspace) +
        (Long{warp_.split} * b.tile_warps + warp_.tile) *
            (weights + (arguments.problem.epilogue.bias ? arguments.channels : 0));
    // Hazard: a barrier's memory is not ours to reuse. The hardware may write to it at any time.
    float* const exchange =
        reinterpret_cast<float*>(shared_memory() + b.source_start() * sizeof(T)) +
        warp_.index * b.exchange_size();

#pragma unroll
    for (int part = 0; part < kSlices * kPairs; ++part) {
      const int tap_d = first_slice_ + part / kPairs;
      const int tap_h = 2 * (first_pair_ + part % kPairs);
      if (tap_d >= b.axes[0].kernel || tap_h >= kHeight) continue;
      // For each of the two rows, a matrix of all the band's source columns by eight.
#pragma unroll
      for (int i = 0; i < 2 * kOffsets; ++i) {
        Pack<float, 2>::of(&sums_[part / kPairs][part % kPairs][i % kOffsets][i / kOffsets * 2])
            .store(exchange + i * 64 + warp_.lane * 2);
      }
      await_warp();
      float* const taps = partials + Long{channel} * kTaps + (tap_d * kHeight + tap_h) * kWidth;
#pragma unroll 1
      for (int i = warp_.lane; i < min(kHeight - tap_h, 2) * kWidth; i += 32) {
        taps[i] = sum_diagonal(exchange + i / kWidth * kOffsets * 64, b.diagonal(i % kWidth));
      }
      await_warp();
    }

    if (!sums_bias_) return;
    exchange[warp_.lane] = bias_[0] + bias_[1];
    await_warp();
    if (warp_.lane != 0) return;
    float sum = 0;
    for (int lane = 0; lane < kBiasLanes; ++lane) sum += exchange[lane];
    partials[weights + channel] = sum;
  }

 private:
  using Line = kernels::Line<T, kConfig>;
  static constexpr int kRows = kConfig.rows;
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kChunkPitch = kChunkColumns * kConfig.spread();
  static constexpr int kSlices = kConfig.slices;
  static constexpr int kPairs = kConfig.pairs;
  static constexpr int kOffsets = kConfig.offsets();
  static constexpr int kWindow = kConfig.window();
  using Row = Fragment<T, 2>[kChunks];

  /// The two lines for which a lane gives addresses. 16-bit elements are transposed by ldmatrix,
  /// with one line for the source and one for the target. In f32 a lane reads its own words, from
  /// both.
  struct Matrix {
    Matrix(const ToeplitzWarp<kConfig>& warp, int stage, int first)
        : a(warp.channel, stage,
            first + (sizeof(T) == 2 ? warp.lane % 8 + warp.lane / 16 * 8 : warp.lane % 4 * 2)),
          b(warp.channel, stage,
            first + (sizeof(T) == 2 ? warp.lane % 16 : warp.lane % 4 * 2 + 1)) {}

    Line a;
    Line b;
  };

  unsigned word(const T* chunk) const {
    return reinterpret_cast<const unsigned*>(chunk)[warp_.lane / 4];
  }

  void load_target(const Matrix& lines, int row, Row& target) {
    unsigned words[2 * kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const T* const place = lines.b.target(row) + chunk * kChunkPitch;
      if constexpr (sizeof(T) == 4) {
        words[2 * chunk] = word(lines.a.target(row) + chunk * kChunkPitch);
        words[2 * chunk + 1] = word(place);
      } else if (chunk % 2 == 0 && chunk + 1 < kChunks) {
        load_matrices<4, true>(&words[2 * chunk], place + warp_.lane / 16 * kChunkPitch);
      } else if (chunk % 2 == 0) {
        load_matrices<2, true>(&words[2 * chunk], place);
      }
      target[chunk] = Fragment<T, 2>(&words[2 * chunk]);
    }
    if (sums_bias_) add_to_bias(words);
  }

  /// Takes one pair of source rows to each of the line's rows that meets it.
  void multiply(const Matrix& lines, int slice, int step, const Row (&target)[kRows]) {
    constexpr ToeplitzConfig b = kConfig;
    const int tap_d = first_slice_ + slice;
    const int upper = 2 * (first_pair_ + step);
    if (!b.may_meet(upper) && !b.may_meet(upper + 1)) return;
    const T* const rows[] = {
        lines.a.source(tap_d, upper + (sizeof(T) == 2 ? warp_.lane / 8 % 2 : 0)),
        lines.a.source(tap_d, upper + 1), lines.b.source(tap_d, upper),
        lines.b.source(tap_d, upper + 1)};

    Fragment<T, 4> window[kWindow];
    const int first = max(step - kPairs + 1, 0);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < first || row > step) continue;
      add_chain<T>(sums_[slice][step - row], [&](float (&chain)[kOffsets][4]) {
        constexpr ToeplitzConfig config = kConfig;
#pragma unroll
        for (int met = 0; met < kWindow; ++met) {
          if (row == first) window[met] = load_source(rows, met * kChunkPitch);
#pragma unroll
          for (int i = 0; i < kOffsets; ++i) {
            const int chunk = met - config.met(0, i);
            if (chunk >= 0 && chunk < kChunks)
              add_product(chain[i], window[met], target[row][chunk]);
          }
        }
      });
    }
  }

  Fragment<T, 4> load_source(const T* const (&rows)[4], int column) const {
    unsigned words[4];
    if constexpr (sizeof(T) == 2) {
      load_matrices<4, true>(words, rows[0] + column);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = word(rows[i] + column);
    }
    return Fragment<T, 4>(words);
  }

  /// In 16 bits a matrix of ones sums the target's columns, and four lanes have them all.
  static constexpr int kBiasLanes = sizeof(T) == 2 ? 4 : 32;
  void add_to_bias(const unsigned (&words)[2 * kChunks]) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i += 2) {
      if constexpr (sizeof(T) == 2) {
        const unsigned ones[] = {T::kOnes, T::kOnes, T::kOnes, T::kOnes};
        multiply_add<2, T::kFormat>(bias_, ones, &words[i]);
      } else {
        bias_[0] += __uint_as_float(words[i]) + __uint_as_float(words[i + 1]);
      }
    }
  }

  static float sum_diagonal(const float* matrix, int diagonal) {
    constexpr int kColumns = kConfig.half_columns() * (kConfig.is_halved() ? 2 : 1);
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kChunkColumns; ++column) {
      const int row = diagonal + column;
      if (within(row, kColumns)) sum += matrix[row * kChunkColumns + column];
    }
    return sum;
  }

  const ToeplitzWarp<kConfig>& warp_;
  bool sums_bias_;
  bool is_spare_;
  int first_slice_;
  int first_pair_;
  float sums_[kSlices][kPairs][kOffsets][4] = {};
  float bias_[4] = {};
};

}  // namespace faltung::gpu::kernels
