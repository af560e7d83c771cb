// The forward and data passes on tensor cores.
//
// A pair of source rows from each of sixteen lines, times the banded (Toeplitz) matrix of a pair of
// the filter's rows, adds to one row of each line. The sum over the pairs is the convolution.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/band.cuh"
#include "backends/gpu/families/depthwise_toeplitz/repair.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzForward {
 public:
  ToeplitzForward(const Pointers& pointers, const ToeplitzArguments& arguments,
                  const ToeplitzWarp<kConfig>& warp)
      : warp_(warp), epilogue_(pointers, arguments.problem.epilogue, kConfig.accumulate) {
    const int channel = min(warp.first_channel + warp.channel, arguments.channels - 1);
    bias_ = epilogue_.bias(channel);
    const T* const w = static_cast<const T*>(pointers.w) + arguments.w_first;
    finite_ = Band::write_tables(warp, w + channel * arguments.w.outer, arguments.w);
  }

  /// If a weight of a data pass is not finite, this does all the block's work and returns true.
  bool finishes_directly(const Pointers& pointers, const ToeplitzArguments& arguments) const {
    constexpr int kChannels = kConfig.channels();
    if (!arguments.problem.epilogue.writes_x || !__syncthreads_or(!finite_)) return false;
    data_pass_directly<T>(pointers, arguments.problem, warp_.first_channel,
                          min(arguments.channels - warp_.first_channel, kChannels), warp_.split,
                          arguments.splits.value);
    return true;
  }

  void work(int stage) const {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll 1
    for (int matrix = warp_.tile; matrix < b.matrices(); matrix += b.tile_warps) {
      const int first = matrix * kMatrixLines;
      const Line line(warp_.channel, stage, first + warp_.lane % kMatrixLines);
      Sums sums;
#pragma unroll
      for (int i = 0; i < kRows * kChunks * 4; ++i)
        sums[i / 4 / kChunks][i / 4 % kChunks][i % 4] = bias_;
#pragma unroll 1
      for (int tap_d = 0; tap_d < b.axes[0].kernel; ++tap_d) multiply(line, tap_d, sums);

      if (any_in_warp(is_spoilt(sums))) {
        ToeplitzRepair<T, kConfig> repair(warp_, line);
#pragma unroll 1
        for (int row = 0; row < kRows; ++row) {
          float repaired[kChunks][4];
          repair.run(row, bias_, repaired);
          store(first, row, repaired);
        }
        continue;
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) store(first, row, sums[row]);
    }
  }

  void finish(const Pointers& /*pointers*/, const ToeplitzArguments& /*arguments*/) const {}

 private:
  using Line = kernels::Line<T, kConfig>;
  using Band = kernels::Band<T, kConfig>;
  static constexpr int kRows = kConfig.rows;
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kChunkPitch = kChunkColumns * kConfig.spread();
  static constexpr int kPairs = kConfig.filter_pairs();
  using Sums = float[kRows][kChunks][4];

  /// Hazard: the band's zeros turn a non-finite element into NaN outside its window. It spoils a
  /// whole chunk then, so one sum of each two tells.
  static bool is_spoilt(const Sums& sums) {
    float checks[2] = {};
#pragma unroll
    for (int i = 0; i < kRows * kChunks * 2; ++i) {
      checks[i % 2] += 0 * sums[i / 2 / kChunks][i / 2 % kChunks][i % 2 * 2];
    }
    return checks[0] != checks[1];
  }

  void store(int first, int row, float (&sums)[kChunks][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Line line(warp_.channel, 0, first + 8 * half + warp_.lane / 4);
      if (!line.exists()) continue;
      T* const place = line.target(row) + warp_.lane % 4 * 2;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        epilogue_.template store<2>(place + chunk * kChunkPitch, &sums[chunk][2 * half]);
      }
    }
  }

  /// Adds one slice of the filter.
  void multiply(const Line& line, int tap_d, Sums& sums) const {
    constexpr bool kSkips = !kConfig.axes[1].haloed;
    if constexpr (kRows == 1 && kPairs > 4) {
      // Lines of one row do the same for each pair, so a tall filter needs no long code.
#pragma unroll 1
      for (int pair = 0; pair < kPairs; ++pair) {
        if (kSkips && !any_in_warp(line.meets(tap_d, own_row(pair)))) continue;
        multiply_pair<0, 1>(line, tap_d, pair, sums);
      }
    } else {
      multiply_from<0>(line, tap_d, sums);
    }
  }

  template <int kStep>
  void multiply_from(const Line& line, int tap_d, Sums& sums) const {
    constexpr int kFirst = kStep < kPairs ? 0 : kStep - kPairs + 1;
    constexpr int kEnd = kStep < kRows ? kStep + 1 : kRows;
    if constexpr (kConfig.may_meet(2 * kStep) || kConfig.may_meet(2 * kStep + 1))
      multiply_pair<kFirst, kEnd>(line, tap_d, kStep, sums);
    if constexpr (kFirst + 1 < kRows || kStep + 1 < kPairs)
      multiply_from<kStep + 1>(line, tap_d, sums);
  }

  /// Takes one pair of source rows to the line's rows that meet it. The first of those loads it.
  template <int kFirst, int kEnd>
  void multiply_pair(const Line& line, int tap_d, int step, Sums& sums) const {
    const T* const source = line.source(tap_d, own_row(step));
    Fragment<T, 4> window[Band::kWindow];
#pragma unroll
    for (int row = kFirst; row < kEnd; ++row) {
      Band(warp_, tap_d * kPairs + step - row).multiply(sums[row], [&](int block) {
        if (row == kFirst) {
          unsigned words[4];
          Band::load_source(words, source, block);
          window[block] = Fragment<T, 4>(words);
        }
        return window[block];
      });
    }
  }

  int own_row(int step) const { return 2 * step + warp_.lane / kMatrixLines; }

  const ToeplitzWarp<kConfig>& warp_;
  Epilogue<T> epilogue_;
  float bias_;
  bool finite_;
};

}  // namespace faltung::gpu::kernels
