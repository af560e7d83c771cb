// Storing a job's sums, straight from the registers. The weights are packed so that the columns of
// a lane are neighbours in the target.
#pragma once

#include "gemm_repair.cuh"
#include "gemm_share.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm>
class Epilogue {
 public:
  static constexpr int kMatrices = kGemm.crew.matrices;
  using Sums = float[kMatrices][kGemm.columns.count / 2];

  Epilogue(const Share<T, kGemm>& share, int job)
      : share_(share),
        side_(share.arguments.target),
        job_(job),
        corner_(share.target_corner(job)),
        thread_(fresh_thread_index() % unsigned{kJobThreads}) {
    constexpr Columns columns = kGemm.columns;
    const unsigned own = kSeparable ? columns.of_sum(thread_, 0) : 0;
    const Spot position = columns.position(own);
    corner_.channel += columns.channel(own);
#pragma unroll
    for (int a = 0; a < 3; ++a) corner_.at[a] += position.at[a];
    channels_ = opaque(share.target_channels() - columns.channel(own));
    first_ = share.target() + side_.strides.at(corner_.sample, corner_.channel, corner_.at);
  }

  /// A whole warp calls this.
  void store(Sums& sums) const {
    if constexpr (kHollows > 1 && !kGemm.accumulate) clear_hollows();
    // Hazard: a zero that was filled in turns a non-finite value into NaN outside its window.
    const bool suspect = kGemm.gaps && any_in_warp(has_nan(sums));
    const unsigned rows = suspect ? set_aside_rows_with_nan(sums) : 0;
    if constexpr (kGemm.paired) {
      store_pairs(sums);
    } else {
      store_runs(sums);
    }
    if constexpr (kGemm.gaps) {
      if (suspect) Repair<T, kGemm>(share_, job_, thread_ / 32 * kMatrices * 16).run(rows);
    }
  }

 private:
  /// That a lane has of one row.
  static constexpr int kSums = kGemm.columns.count / 4;

  static constexpr int kSize = sizeof(T);
  static constexpr int kJobThreads = kGemm.crew.consumers_per_job() * kTeamThreads;
  /// If so, the corner is the lane's own, and its columns are constant steps from there.
  static constexpr bool kSeparable = kGemm.columns.separable();
  /// The cells that would fill one period.
  static constexpr int kHollows =
      kGemm.period[0] * kGemm.period[1] * kGemm.period[2] / kGemm.columns.positions();

  /// A row or a column of the product, as a step from the lane's first element.
  struct Step {
    bool exists;
    int outer;  ///< Samples for a row, channels for a column.
    int at[3];
  };

  static float sum_of(const Sums& sums, int matrix, int half, int i) {
    return sums[matrix][i / 2 * 4 + half * 2 + i % 2];
  }

  /// Within a box, offsets in bytes fit 32 bits.
  int offset_of(const Step& step, Long outer_stride) const {
    int offset = step.outer * static_cast<int>(outer_stride);
#pragma unroll
    for (int a = 0; a < 3; ++a) offset += step.at[a] * static_cast<int>(side_.strides.spatial[a]);
    return offset;
  }

  /// Among the warp's.
  Step row(unsigned index) const {
    constexpr Gemm g = kGemm;
    index += thread_ / 32 * kMatrices * 16;
    const Spot cell = g.cell(index);
    Step row{.outer = g.samples > 1 ? static_cast<int>(cell.sample) : 0};
    row.exists = index < g.cells() && corner_.sample + row.outer < share_.batch();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      row.at[a] = cell.at[a] * g.period[a];
      if (g.period[a] == 1) row.exists &= corner_.at[a] + row.at[a] < side_.extent[a];
    }
    return row;
  }

  /// Of the lane's i-th sum in a row.
  Step column(unsigned i) const {
    constexpr Columns columns = kGemm.columns;
    const unsigned index = columns.of_sum(kSeparable ? 0 : thread_, i);
    const Spot position = columns.position(index);
    Step column{.outer = static_cast<int>(columns.channel(index))};
    column.exists = index < columns.used() && column.outer < channels_;
#pragma unroll
    for (int a = 0; a < 3; ++a) column.at[a] = position.at[a];
    return column;
  }

  bool inside(const Step& row, const Step& column) const {
    constexpr Gemm g = kGemm;
    bool inside = row.exists && column.exists;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      if (g.period[a] == 1) continue;
      inside &= within(corner_.at[a] + row.at[a] + column.at[a], side_.extent[a]);
    }
    return inside;
  }

  T* address(const Step& row, const Step& column) const {
    const Strides& strides = side_.strides;
    if constexpr (!kSeparable) {
      return advance(first_, offset_of(row, strides.outer) + offset_of(column, strides.channel),
                     kSize);
    }
    const int position = offset_of({.at = {column.at[0], column.at[1], column.at[2]}}, 0);
    T* const place = advance(first_, offset_of(row, strides.outer) + position, kSize);
    return kGemm.columns.channels_last
               ? place + column.outer
               : advance(place, column.outer, static_cast<int>(strides.channel) * kSize);
  }

  template <int kCount>
  void put(const Step& row, const Step& column, float (&values)[kCount]) const {
    T* const to = address(row, column);
    const bool wanted = inside(row, column);
    if (kGemm.accumulate && wanted) {
      const auto old = Pack<T, kCount>::load(to);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += old[i];
    }
    const auto pack = Pack<T, kCount>::of(values);
    if (wanted) pack.store(to);
  }

  void store_runs(const Sums& sums) const {
    constexpr int kRun = kGemm.columns.run;
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; ++half) {
      const Step cell = row(8 * half + thread_ % 32 / 4);
#pragma unroll
      for (int first = 0; first < kSums; first += kRun) {
        float values[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) values[i] = sum_of(sums, half / 2, half % 2, first + i);
        put(cell, column(first), values);
      }
    }
  }

  /// Of two lanes with adjacent rows, the first takes both upper rows and the second both lower.
  void store_pairs(const Sums& sums) const {
    const bool second = thread_ / 4 % 2 != 0;
#pragma unroll
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      const Step cell = row(16 * matrix + thread_ % 32 / 8 * 2 + (second ? 8 : 0));
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float upper = sum_of(sums, matrix, 0, i);
        const float lower = sum_of(sums, matrix, 1, i);
        const float other = trade(second ? upper : lower, 4);
        float values[2] = {second ? other : upper, second ? lower : other};
        put(cell, column(i), values);
      }
    }
  }

  void clear_hollows() const {
    constexpr Gemm g = kGemm;
#pragma unroll 1
    for (unsigned i = 2 * kMatrices; i < 2 * kMatrices * kHollows; ++i) {
      Step cell = row(i % (2 * kMatrices) * 8 + thread_ % 32 / 4);
      const Spot hollow =
          Spot::of(i / (2 * kMatrices), g.period[0] / g.columns.cell[0],
                   g.period[1] / g.columns.cell[1], g.period[2] / g.columns.cell[2]);
#pragma unroll
      for (int a = 0; a < 3; ++a) cell.at[a] += hollow.at[a];
#pragma unroll
      for (int first = 0; first < kSums; first += g.columns.run) {
        float zeros[g.columns.run] = {};
        put(cell, column(first), zeros);
      }
    }
  }

  static bool has_nan(const Sums& sums) {
    float checks[4] = {};
#pragma unroll
    for (int i = 0; i < kMatrices * kSums * 2; ++i) {
      checks[i % 4] += fabsf(sums[i % kMatrices][i / kMatrices]);
    }
    const float check = checks[0] + checks[1] + checks[2] + checks[3];
    return check != check;
  }

  /// A bit for each of the lane's rows that has a NaN in any lane. If the pass accumulates, their
  /// sums are cleared, so that the store leaves the target as it was.
  static unsigned set_aside_rows_with_nan(Sums& sums) {
    constexpr int kPerMatrix = 2 * kSums;
    unsigned rows = 0;
#pragma unroll
    for (int i = 0; i < kMatrices * kPerMatrix; ++i) {
      const float sum = sums[i / kPerMatrix][i % kPerMatrix];
      rows |= sum != sum ? 1U << (i / kPerMatrix * 2 + i / 2 % 2) : 0;
    }
    rows |= __shfl_xor_sync(~0U, rows, 1);
    rows |= __shfl_xor_sync(~0U, rows, 2);
#pragma unroll
    for (int i = 0; kGemm.accumulate && i < kMatrices * kPerMatrix; ++i) {
      if ((rows >> (i / kPerMatrix * 2 + i / 2 % 2) & 1) != 0)
        sums[i / kPerMatrix][i % kPerMatrix] = 0;
    }
    return rows;
  }

  const Share<T, kGemm>& share_;
  const Side& side_;
  int job_;
  Corner corner_;
  unsigned thread_;
  int channels_;  ///< That exist, from the corner on.
  T* first_;
};

}  // namespace faltung::gpu::kernels
