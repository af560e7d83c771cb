// Storing a thread's tile. For each of its channels it has adjacent cells, and the next four lanes
// have the next cells, so results leave straight from registers.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/gemm_planar/jobs.cuh"

namespace faltung::gpu::kernels {

/// A lane has two adjacent columns of every eight.
template <PlanarConfig kConfig>
using PlanarSums = float[kConfig.pipeline.matrices][kConfig.columns / 2];

template <class T, PlanarConfig kConfig>
class TileStore {
 public:
  TileStore(const PlanarJobs<T, kConfig>& block, int tile)
      : block_(block),
        origin_(block.target_origin(block.place_of(tile))),
        exists_(tile < block.arguments.tiles),
        lane_(fresh_thread_index() % 4U) {}

  void store(PlanarSums<kConfig>& sums) const {
    if constexpr (kLanes > 1) trade(sums);
    const Epilogue<T> epilogue = block_.epilogue();
    // Hazard: no load can move ahead of a store, so all inputs are added first.
    if constexpr (kConfig.accumulate || kFusion.residual) {
      for_each_vector(sums, [&](T* to, float* own, bool inside) {
        if (inside) epilogue.template add_inputs<kVector>(own, to);
      });
    }
    for_each_vector(sums, [&](T* to, float* own, bool inside) {
      store_if(to, epilogue.template result<kVector>(own).words, inside);
    });
  }

  /// By the formula, which has none of the zeros beyond the ends of y.
  void store_directly() const {
    const DeviceProblem& p = block_.arguments.problem;
    const int end = min(origin_.channel + kConfig.columns, block_.target_end());
#pragma unroll 1
    for (int cell = 0; cell < kRows * kCells; ++cell) {
      const Long at[3] = {origin_.at[0], origin_.at[1] + cell / kCells,
                          origin_.at[2] + cell % kCells};
      if (!exists_ || at[1] >= p.axes[1].in || at[2] >= p.axes[2].in) continue;
#pragma unroll 1
      for (int channel = origin_.channel + lane_; channel < end; channel += 4) {
        block_.epilogue().store(
            target() + p.x.at(origin_.sample, channel, at),
            window_sum<T, false>(block_.pointers, p, origin_.sample, channel, at));
      }
    }
  }

 private:
  static constexpr int kRows = kConfig.height.cells;
  static constexpr int kCells = kConfig.width.cells;
  static constexpr int kVector = kConfig.result_vector;
  static constexpr int kLanes = kConfig.trading_lanes();

  T* target() const {
    return static_cast<T*>(kConfig.reversed ? block_.pointers.x : block_.pointers.y);
  }

  /// For the lane's i-th column.
  static float& sum_at(PlanarSums<kConfig>& sums, int row, int cell, int i) {
    constexpr int kPeriod = kConfig.width.period;
    const int pair = cell / (2 * kPeriod) * kPeriod + cell % kPeriod;
    return sums[row * (kCells / 2) + pair][i / 2 * 4 + cell / kPeriod % 2 * 2 + i % 2];
  }

  /// Transposes each kLanes vectors with as many lanes. A lane then has the cells of one of those
  /// vectors, and in the place of the j-th, the column that lane j had.
  void trade(PlanarSums<kConfig>& sums) const {
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) {
      const bool is_high = (lane_ & mask) != 0;
#pragma unroll
      for (int i = 0; i < kRows * kCells * kConfig.columns / 4; ++i) {
        const int cell = i % kCells;
        if ((cell / kVector & mask) != 0) continue;
        float& low = sum_at(sums, i / kCells % kRows, cell, i / kCells / kRows);
        float& high = sum_at(sums, i / kCells % kRows, cell + mask * kVector, i / kCells / kRows);
        const float got = shuffle_xor(is_high ? low : high, mask);
        low = is_high ? got : low;
        high = is_high ? high : got;
      }
    }
  }

  /// Calls `visit(place, sums, whether it lies in the target)`.
  template <class Visit>
  void for_each_vector(PlanarSums<kConfig>& sums, const Visit& visit) const {
    const TensorRef& ref = block_.arguments.target;
    Origin first = origin_;
    first.at[2] += lane_ % unsigned{kLanes} * kVector;
    first.channel += 2 * (lane_ & -kLanes);
    const int channels = exists_ ? block_.target_end() - first.channel : 0;
    const auto channel_bytes = static_cast<int>(ref.strides.channel * sizeof(T));
    T* start = target() + ref.strides.at(first.sample, first.channel, first.at);
#pragma unroll
    for (int row = 0; row < kRows; ++row, start += ref.strides.spatial[1]) {
      const int cells = first.at[1] + row < ref.extent[1] ? ref.extent[2] - first.at[2] : 0;
      T* line = start;
      int before = 0;
#pragma unroll
      for (int j = 0; j < kLanes * kConfig.columns / 4; ++j) {
        const int channel = j / (2 * kLanes) * 8 + j % (2 * kLanes);
        line = advance(line, channel - before, channel_bytes);
        before = channel;
#pragma unroll
        for (int along = 0; along < kCells; along += kLanes * kVector) {
          const int i = channel / 8 * 2 + channel % 2;
          const int cell = along + channel % 8 / 2 * kVector;
          float own[kVector];
#pragma unroll
          for (int v = 0; v < kVector; ++v) own[v] = sum_at(sums, row, cell + v, i);
          visit(line + along, own, channel < (along < cells ? channels : 0));
#pragma unroll
          for (int v = 0; v < kVector; ++v) sum_at(sums, row, cell + v, i) = own[v];
        }
      }
    }
  }

  const PlanarJobs<T, kConfig>& block_;
  Origin origin_;
  bool exists_;
  int lane_;  ///< Among the four that share the tile.
};

}  // namespace faltung::gpu::kernels
