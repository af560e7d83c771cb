// Storing a job's sums, straight from the registers. The weights are packed so that the columns of
// a lane are neighbours in the target.
#pragma once

#include "backends/gpu/families/gemm_mma/block_work.cuh"
#include "backends/gpu/families/gemm_mma/repair.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig>
class JobStore {
 public:
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  using Sums = float[kMatrices][kConfig.columns.count / 2];

  JobStore(const BlockWork<T, kConfig>& work, int job)
      : work_(work),
        ref_(work.arguments.target),
        job_(job),
        origin_(work.target_origin(job)),
        thread_(fresh_thread_index() % unsigned{kJobThreads}) {
    constexpr Columns columns = kConfig.columns;
    const unsigned own = kSeparable ? columns.of_sum(thread_, 0) : 0;
    const Coord position = columns.position(own);
    origin_.channel += columns.channel(own);
#pragma unroll
    for (int a = 0; a < 3; ++a) origin_.at[a] += position.at[a];
    channels_ = opaque(work.target_channels() - columns.channel(own));
    first_ = work.target() + ref_.strides.at(origin_.sample, origin_.channel, origin_.at);
  }

  /// Has what `store` will read come into the L2 cache while the products are formed.
  void prefetch_inputs() const {
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; half += kConfig.paired ? 2 : 1) {
      const Step cell = row(8 * half + thread_ % 32 / 4 * (kConfig.paired ? 2 : 1));
#pragma unroll
      for (int i = 0; i < kSums; i += kConfig.columns.run) {
        if (inside(cell, column(i))) prefetch(input(cell, column(i)));
      }
    }
  }

  /// A whole warp calls this.
  void store(Sums& sums) const {
    if constexpr (kCellsPerPeriod > 1 && !kConfig.accumulate) clear_stride_gaps();
    // Hazard: a zero that was filled in turns a non-finite value into NaN outside its window.
    const bool suspect = kConfig.gaps && any_in_warp(has_nan(sums));
    const unsigned rows = suspect ? set_aside_rows_with_nan(sums) : 0;
    if constexpr (kConfig.paired) {
      store_pairs(sums);
    } else {
      store_runs(sums);
    }
    if constexpr (kConfig.gaps) {
      if (suspect) Repair<T, kConfig>(work_, job_, thread_ / 32 * kMatrices * 16).run(rows);
    }
  }

 private:
  /// The sums that one lane holds of one row.
  static constexpr int kSums = kConfig.columns.count / 4;

  static constexpr int kSize = sizeof(T);
  static constexpr bool kReads = kConfig.accumulate || kFusion.residual;
  /// The registers for what is read, which the products' operands have left free.
  static constexpr int kInputWords = 16;
  static constexpr int kJobThreads = kConfig.pipeline.consumers_per_job() * kWarpgroupThreads;
  /// If so, the origin is the lane's own, and its columns are constant steps from there.
  static constexpr bool kSeparable = kConfig.columns.separable();
  /// The cells that would fill one period.
  static constexpr int kCellsPerPeriod =
      kConfig.period[0] * kConfig.period[1] * kConfig.period[2] / kConfig.columns.positions();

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
    for (int a = 0; a < 3; ++a) offset += step.at[a] * static_cast<int>(ref_.strides.spatial[a]);
    return offset;
  }

  /// The step to the row with this index among the warp's rows.
  Step row(unsigned index) const {
    constexpr GemmConfig g = kConfig;
    index += thread_ / 32 * kMatrices * 16;
    const Coord cell = g.cell(index);
    Step row{.outer = g.samples > 1 ? static_cast<int>(cell.sample) : 0};
    row.exists = index < g.cells() && origin_.sample + row.outer < work_.batch();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      row.at[a] = cell.at[a] * g.period[a];
      if (g.period[a] == 1) row.exists &= origin_.at[a] + row.at[a] < ref_.extent[a];
    }
    return row;
  }

  /// The step to the column of the lane's i-th sum in a row.
  Step column(unsigned i) const {
    constexpr Columns columns = kConfig.columns;
    const unsigned index = columns.of_sum(kSeparable ? 0 : thread_, i);
    const Coord position = columns.position(index);
    Step column{.outer = static_cast<int>(columns.channel(index))};
    column.exists = index < columns.used() && column.outer < channels_;
#pragma unroll
    for (int a = 0; a < 3; ++a) column.at[a] = position.at[a];
    return column;
  }

  bool inside(const Step& row, const Step& column) const {
    constexpr GemmConfig g = kConfig;
    bool inside = row.exists && column.exists;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      if (g.period[a] == 1) continue;
      inside &= within(origin_.at[a] + row.at[a] + column.at[a], ref_.extent[a]);
    }
    return inside;
  }

  T* address(const Step& row, const Step& column) const {
    const Strides& strides = ref_.strides;
    if constexpr (!kSeparable) {
      return advance(first_, offset_of(row, strides.outer) + offset_of(column, strides.channel),
                     kSize);
    }
    const int position = offset_of({.at = {column.at[0], column.at[1], column.at[2]}}, 0);
    T* const place = advance(first_, offset_of(row, strides.outer) + position, kSize);
    return kConfig.columns.channels_last
               ? place + column.outer
               : advance(place, column.outer, static_cast<int>(strides.channel) * kSize);
  }

  const T* input(const Step& row, const Step& column) const {
    return work_.epilogue().input_for(address(row, column));
  }

  template <int kCount>
  void put(const Step& row, const Step& column, const float (&values)[kCount]) const {
    T* const to = address(row, column);
    const bool wanted = inside(row, column);
    const auto pack = work_.epilogue().template result<kCount>(values);
    if (wanted) pack.store(to);
  }

  /// Stores kPacks packs of one row. Pack i starts with the lane's sum `i * kSpacing`, and
  /// `value(i, to)` writes its values.
  template <int kPacks, int kCount, int kSpacing, class Value>
  void put_row(const Step& row, const Value& value) const {
    // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
    constexpr int kBatch = kReads ? kInputWords / ((kCount * kSize + 3) / 4) : 1;
#pragma unroll
    for (int first = 0; first < kPacks; first += kBatch) {
      Pack<T, kCount> inputs[kBatch] = {};
#pragma unroll
      for (int i = first; kReads && i < min(first + kBatch, kPacks); ++i) {
        const Step at = column(i * kSpacing);
        if (inside(row, at)) inputs[i - first] = Pack<T, kCount>::load(input(row, at));
      }
#pragma unroll
      for (int i = first; i < min(first + kBatch, kPacks); ++i) {
        float values[kCount];
        value(i, values);
#pragma unroll
        for (int j = 0; kReads && j < kCount; ++j) values[j] += inputs[i - first][j];
        put(row, column(i * kSpacing), values);
      }
    }
  }

  void store_runs(const Sums& sums) const {
    constexpr int kRun = kConfig.columns.run;
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; ++half) {
      put_row<kSums / kRun, kRun, kRun>(
          row(8 * half + thread_ % 32 / 4), [&](int run, float* values) {
#pragma unroll
            for (int i = 0; i < kRun; ++i)
              values[i] = sum_of(sums, half / 2, half % 2, run * kRun + i);
          });
    }
  }

  /// Of two lanes with adjacent rows, the first takes both upper rows and the second both lower.
  void store_pairs(const Sums& sums) const {
    const bool second = thread_ / 4 % 2 != 0;
#pragma unroll
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      const Step cell = row(16 * matrix + thread_ % 32 / 8 * 2 + (second ? 8 : 0));
      put_row<kSums, 2, 1>(cell, [&](int i, float* values) {
        const float upper = sum_of(sums, matrix, 0, i);
        const float lower = sum_of(sums, matrix, 1, i);
        const float other = shuffle_xor(second ? upper : lower, 4);
        values[0] = second ? other : upper;
        values[1] = second ? lower : other;
      });
    }
  }

  void clear_stride_gaps() const {
    constexpr GemmConfig g = kConfig;
#pragma unroll 1
    for (unsigned i = 2 * kMatrices; i < 2 * kMatrices * kCellsPerPeriod; ++i) {
      Step cell = row(i % (2 * kMatrices) * 8 + thread_ % 32 / 4);
      const Coord gap = Coord::of(i / (2 * kMatrices), g.period[0] / g.columns.cell[0],
                                  g.period[1] / g.columns.cell[1], g.period[2] / g.columns.cell[2]);
#pragma unroll
      for (int a = 0; a < 3; ++a) cell.at[a] += gap.at[a];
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
    for (int i = 0; kConfig.accumulate && i < kMatrices * kPerMatrix; ++i) {
      if ((rows >> (i / kPerMatrix * 2 + i / 2 % 2) & 1) != 0)
        sums[i / kPerMatrix][i % kPerMatrix] = 0;
    }
    return rows;
  }

  const BlockWork<T, kConfig>& work_;
  const TensorRef& ref_;
  int job_;
  Origin origin_;
  unsigned thread_;
  int channels_;  ///< How many channels exist from the origin on.
  T* first_;
};

}  // namespace faltung::gpu::kernels
