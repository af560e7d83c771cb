// The data pass reads zeros beyond the ends of y. A weight that is not finite would turn those into
// NaN, in parts of x that it does not touch.
//
// Such a weight leaves no finite sum in its row, so one sum of each row tells whether there may be
// one. In an overflowed step there mostly is none, which a consumer finds out once.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/gemm_wgmma/store.cuh"

namespace faltung::gpu::kernels {

template <class T, WgmmaConfig kConfig>
class WeightGuard {
 public:
  WeightGuard(const BlockTiles<T, kConfig>& block, int consumer)
      : block_(block), consumer_(consumer) {}

  /// The whole warpgroup calls this. If one of its weights is not finite, it writes the tile by the
  /// formula, and returns true.
  bool finishes_directly(const Origin& origin, const WgmmaSums<kConfig>& sums,
                         LanePrologue<T, kConfig>& prologue) {
    if (weights_ == Weights::finite) return false;
    if (weights_ == Weights::unknown) {
      bool is_suspect = false;
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) is_suspect |= !is_finite(sums[m][0] + sums[m][2]);
      if (!any_in_warpgroup(consumer_, is_suspect)) return false;
      const bool is_spoilt = any_in_warpgroup(consumer_, !has_finite_weights(origin.channel));
      weights_ = is_spoilt ? Weights::spoilt : Weights::finite;
      if (!is_spoilt) return false;
    }
    write_directly(origin, prologue);
    // Hazard: the next tile's inputs must not arrive before every warp has seen this one's.
    await_warpgroup(consumer_);
    return true;
  }

 private:
  enum class Weights { unknown, finite, spoilt };

  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kElements = kChunkBytes / sizeof(T);

  int rows_from(int channel) const {
    return max(min(block_.target_end() - channel, kMatrices * kWarpgroupRows), 0);
  }

  /// For this thread's share of the consumer's rows.
  bool has_finite_weights(int channel) const {
    const WeightMatrix& matrix = block_.arguments.weights;
    const auto taps = static_cast<int>(block_.arguments.problem.taps());
    const auto* const weights =
        static_cast<const T*>(matrix.is_packed ? block_.pointers.workspace : block_.pointers.w);
    // Packed rows are one run of memory. Otherwise each tap of each filter has a run of them.
    const int run = rows_from(channel) * (matrix.is_packed ? taps * matrix.pitch : 1) / kElements;
    const int filters = block_.source_end() - block_.source_start();
    const int chunks = run * (matrix.is_packed ? 1 : filters * taps);
    const T* const first =
        weights + (matrix.is_packed ? channel * taps * matrix.pitch
                                    : block_.source_start() * taps * matrix.pitch + channel -
                                          block_.target_start());
    grid_dependency_wait();
    float zero = 0;
#pragma unroll 4
    for (int i = threadIdx.x % kWarpgroupThreads; i < chunks; i += kWarpgroupThreads) {
      const auto chunk =
          Pack<T, kElements>::load(first + i / run * matrix.pitch + i % run * kElements);
#pragma unroll
      for (int e = 0; e < kElements; ++e) zero += 0 * chunk[e];
    }
    return zero == 0;
  }

  /// Each lane keeps to its own rows, whose sums it has.
  void write_directly(const Origin& origin, LanePrologue<T, kConfig>& prologue) const {
    constexpr int kRows = 2 * kMatrices;
    constexpr int kCells = kConfig.windows.cells.count();
    const DeviceProblem& p = block_.arguments.problem;
#pragma unroll 1
    for (int i = 0; i < kRows * ((kCells + 3) / 4); ++i) {
      Origin cell = origin;
      cell.channel += lane_row(i % kRows);
      if (!block_.move_to_cell(cell, i / kRows * 4 + threadIdx.x % 4) ||
          cell.channel >= block_.target_end()) {
        continue;
      }
      const Long at[3] = {cell.at[0], cell.at[1], cell.at[2]};
      T* const place = block_.target() + p.x.at(cell.sample, cell.channel, at);
      float sum = window_sum<T, false>(block_.pointers, p, cell.sample, cell.channel, at);
      if constexpr (kFusion.primal)
        sum = prologue.take_back_any(i % kRows, read(block_.epilogue().input_for(place)), sum);
      block_.epilogue().store(place, sum);
    }
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  Weights weights_ = Weights::unknown;
};

}  // namespace faltung::gpu::kernels
