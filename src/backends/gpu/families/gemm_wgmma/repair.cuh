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
  bool finishes_directly(const Origin& origin, const WgmmaSums<kConfig>& sums) {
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
    write_directly(origin);
    // Hazard: the next tile's inputs must not arrive before every warp has seen this one's.
    await_warpgroup(consumer_);
    return true;
  }

 private:
  enum class Weights { unknown, finite, spoilt };

  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kElements = kChunkBytes / sizeof(T);

  int rows_from(int channel) const {
    return max(min(block_.arguments.target_channels - channel, kMatrices * kWarpgroupRows), 0);
  }

  /// For this thread's share of the consumer's rows.
  bool has_finite_weights(int channel) const {
    const WeightMatrix& matrix = block_.arguments.weights;
    const auto taps = static_cast<int>(block_.arguments.problem.taps());
    const auto* const weights =
        static_cast<const T*>(matrix.is_packed ? block_.pointers.workspace : block_.pointers.w);
    // Packed rows are one run of memory. Otherwise each tap of each filter has a run of them.
    const int run = rows_from(channel) * (matrix.is_packed ? taps * matrix.pitch : 1) / kElements;
    const int chunks = run * (matrix.is_packed ? 1 : block_.arguments.source_channels * taps);
    const T* const first = weights + channel * (matrix.is_packed ? taps * matrix.pitch : 1);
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

  void write_directly(const Origin& origin) const {
    constexpr Extents cells = kConfig.windows.cells;
    const DeviceProblem& p = block_.arguments.problem;
    const int count = rows_from(origin.channel) * cells.count();
#pragma unroll 1
    for (int i = threadIdx.x % kWarpgroupThreads; i < count; i += kWarpgroupThreads) {
      const Coord cell = cells.coord(i % cells.count());
      const int sample = origin.sample + cell.sample;
      const int channel = origin.channel + i / cells.count();
      bool inside = sample < p.batch;
      Long at[3];
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        at[a] = origin.at[a] + cell.at[a] * p.axes[a].stride;
        inside &= at[a] < p.axes[a].in;
      }
      if (!inside) continue;
      block_.epilogue().store(block_.target() + p.x.at(sample, channel, at),
                              window_sum<T, false>(block_.pointers, p, sample, channel, at));
    }
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  Weights weights_ = Weights::unknown;
};

}  // namespace faltung::gpu::kernels
