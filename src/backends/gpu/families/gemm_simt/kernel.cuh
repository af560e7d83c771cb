// Implicit GEMM on plain multiply-adds, with a tile of sums in each thread's registers. It takes
// any geometry and dtype at full accuracy, needs no PTX, and is bound by arithmetic.
//
// A site is a sample and a position of the target, and a term is a source channel and a tap. The
// forward and data passes multiply sites by terms with the weights; the weight pass multiplies
// terms by sites with y, and leaves partial sums (see SplitKArguments). A block of the data pass
// takes the sites of one phase of the stride, and only the taps that reach them.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/gemm_simt/config.hpp"

namespace faltung::gpu::kernels {

template <SimtConfig kConfig>
class Coordinates {
 public:
  Coordinates(const SimtArguments& arguments, int phase) : arguments_(arguments) {
    terms_ = arguments.source_channels.value;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const DeviceProblem::Axis& axis = arguments.problem.axes[a];
      const SimtAxis& steps = arguments.axes[a];
      phase_[a] = kConfig.reversed ? steps.phases.divmod(phase) : 0;
      int reach = phase_[a] + static_cast<int>(axis.pad);
      int tap = 0;
      for (; kConfig.reversed && tap < axis.kernel && reach % steps.phases.value != 0; ++tap) {
        reach -= static_cast<int>(axis.dilation);
      }
      first_tap_[a] = tap;
      origin_[a] = kConfig.reversed ? reach / steps.phases.value : -reach;
      const int taps = (static_cast<int>(axis.kernel) - tap + steps.tap_gap - 1) / steps.tap_gap;
      taps_[a] = max(taps, 1);
      terms_ *= taps;
    }
  }

  int terms() const { return terms_; }

  Coordinate site(int index) const {
    Coordinate site;
    int target[3];
    bool exists = index < arguments_.sites;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const SimtAxis& steps = arguments_.axes[a];
      const int q = steps.sites.divmod(index);
      site.at[a] = origin_[a] + q * steps.site_step;
      target[a] = q * steps.phases.value + phase_[a];
      exists &= target[a] < arguments_.target.extent[a];
    }
    site.source = static_cast<int>(arguments_.source.strides.at(index, 0, site.at));
    site.other = static_cast<int>(arguments_.target.strides.at(index, 0, target));
    return exists ? site : Coordinate{};
  }

  Coordinate term(int index) const {
    if (index >= terms_) return {};
    Coordinate term;
    int tap[3];
    int channel = kConfig.source_channels_last ? arguments_.source_channels.divmod(index) : 0;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const int j = taps_[a].divmod(index);
      term.at[a] = j * arguments_.axes[a].term_step;
      tap[a] = first_tap_[a] + j * arguments_.axes[a].tap_gap;
    }
    if (!kConfig.source_channels_last) channel = index;
    term.source = static_cast<int>(arguments_.source.strides.at(0, channel, term.at));
    term.other = static_cast<int>(arguments_.w.at(0, channel, tap));
    return term;
  }

 private:
  const SimtArguments& arguments_;
  int phase_[3];
  int origin_[3];
  int first_tap_[3];
  FastDivmod taps_[3];
  int terms_;
};

/// A thread's share of one operand's tile: one step of the sum, for kCount rows or columns.
template <class T, int kCount, bool kLanesAlongSum>
struct TileShare {
  /// Keeps accesses aligned, and the steps in different banks.
  static constexpr int kPitch = kSimtSide * kCount + 4;

  int step = kLanesAlongSum ? threadIdx.x % kSimtSide : threadIdx.x / kSimtSide;
  int first = kLanesAlongSum ? threadIdx.x / kSimtSide : threadIdx.x % kSimtSide;
  Sum<T> held[kCount];

  int index(int i) const { return first + i * kSimtSide; }
  void deposit(Sum<T>* tile) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile[step * kPitch + index(i)] = held[i];
  }
};

/// Which rows or columns of a tile a thread multiplies: runs that one access can read.
template <class S, int kCount>
struct TileLane {
  static constexpr int kRun = kCount * sizeof(S) < 16 ? kCount : 16 / sizeof(S);

  int lane;

  int index(int i) const { return (i / kRun * kSimtSide + lane) * kRun + i % kRun; }
  void load(const S* step, S (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = Pack<S, kRun>::load(step + index(i - i % kRun))[i % kRun];
  }
};

template <class T, SimtConfig kConfig>
class TiledProduct {
 public:
  TiledProduct(const Pointers& pointers, const SimtArguments& arguments, int block)
      : pointers_(pointers),
        arguments_(arguments),
        first_column_(arguments.column_blocks.divmod(block) * kColumns * kSimtSide),
        group_(arguments.groups.divmod(block)),
        part_(arguments.parts.divmod(block)),
        first_row_(block * kRows * kSimtSide),
        coordinates_(arguments, kConfig.weight_pass ? 0 : part_) {}

  void run() {
    if (threadIdx.x < kRows * kSimtSide) {
      const int row = first_row_ + threadIdx.x;
      rows()[threadIdx.x] = kConfig.weight_pass ? coordinates_.term(row) : coordinates_.site(row);
    }
    __syncthreads();

    const int begin = kConfig.weight_pass ? part_ * arguments_.sites_per_split : 0;
    const int end = kConfig.weight_pass ? min(begin + arguments_.sites_per_split, arguments_.sites)
                                        : coordinates_.terms();
    bool finite = true;
    fetch(begin);
#pragma unroll 1
    for (int first = begin; first < end; first += kSimtSide) {
      left_.deposit(left_tile());
      right_.deposit(right_tile());
#pragma unroll
      for (int i = 0; i < kColumns; ++i) finite &= is_finite(right_.held[i]);
      __syncthreads();
      if (first + kSimtSide < end) fetch(first + kSimtSide);
      multiply();
      __syncthreads();
    }
    // Hazard: a non-finite weight turns the zeros beyond the ends of y into NaN.
    if (kConfig.reversed && __syncthreads_or(!finite)) return store_directly();
    store();
  }

 private:
  using S = Sum<T>;
  static constexpr int kRows = kConfig.rows;
  static constexpr int kColumns = kConfig.columns;
  using Left = TileShare<T, kRows, kConfig.source_channels_last != kConfig.weight_pass>;
  using Right = TileShare<T, kColumns, kConfig.right_along_sum>;

  static Coordinate* rows() { return reinterpret_cast<Coordinate*>(shared_memory()); }
  static S* left_tile() { return reinterpret_cast<S*>(rows() + kRows * kSimtSide); }
  static S* right_tile() { return left_tile() + kSimtSide * Left::kPitch; }

  Coordinate summed(int index) const {
    return kConfig.weight_pass ? coordinates_.site(index) : coordinates_.term(index);
  }

  bool meets_source(const Coordinate& a, const Coordinate& b) const {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < 3; ++i) inside &= within(a.at[i] + b.at[i], arguments_.source.extent[i]);
    return inside;
  }

  void fetch(int first) {
    const TensorRef& side = arguments_.source;
    const T* const source = static_cast<const T*>(kConfig.reversed ? pointers_.y : pointers_.x) +
                            Long{group_} * arguments_.source_channels.value * side.strides.channel;
    const Coordinate step = summed(first + left_.step);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Coordinate& row = rows()[left_.index(i)];
      left_.held[i] = meets_source(row, step) ? read(source + (Long{row.source} + step.source)) : 0;
    }

    const Coordinate other = summed(first + right_.step);
    const T* const right = static_cast<const T*>(kConfig.weight_pass ? pointers_.y : pointers_.w) +
                           group_ * arguments_.right_group_stride + other.other;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int column = first_column_ + right_.index(i);
      const bool inside = other.exists() && column < arguments_.target_channels;
      right_.held[i] = inside ? read(right + column * arguments_.right_column_stride) : 0;
    }
  }

  void multiply() {
#pragma unroll
    for (int step = 0; step < kSimtSide; ++step) {
      S left[kRows];
      S right[kColumns];
      row_lane_.load(left_tile() + step * Left::kPitch, left);
      column_lane_.load(right_tile() + step * Right::kPitch, right);
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        sums_[i / kColumns][i % kColumns] += left[i / kColumns] * right[i % kColumns];
      }
    }
  }

  void store() const {
    const DeviceProblem& p = arguments_.problem;
    const Epilogue<T> epilogue(pointers_, p.epilogue);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const int column = first_column_ + column_lane_.index(j);
      if (column >= arguments_.target_channels) continue;
      const Long channel = Long{group_} * arguments_.target_channels + column;
      const S bias = epilogue.bias(channel);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Coordinate& row = rows()[row_lane_.index(i)];
        if (!row.exists()) continue;
        if constexpr (kConfig.weight_pass) {
          S* const partials = static_cast<S*>(pointers_.workspace) + part_ * p.weights();
          partials[channel * arguments_.w.outer + row.other] = sums_[i][j];
        } else {
          T* const target = static_cast<T*>(kConfig.reversed ? pointers_.x : pointers_.y);
          epilogue.store(target + channel * arguments_.target.strides.channel + row.other,
                         sums_[i][j] + bias);
        }
      }
    }
  }

  /// Works the data pass's tile out again, with only the terms that lie inside y.
  void store_directly() const {
    const Epilogue<T> epilogue(pointers_, arguments_.problem.epilogue);
    const TensorRef& side = arguments_.source;
    const T* const y = static_cast<const T*>(pointers_.y) +
                       Long{group_} * arguments_.source_channels.value * side.strides.channel;
#pragma unroll 1
    for (int i = threadIdx.x; i < kRows * kColumns * kSimtSide * kSimtSide; i += blockDim.x) {
      const Coordinate& row = rows()[i % (kRows * kSimtSide)];
      const int column = first_column_ + i / (kRows * kSimtSide);
      if (!row.exists() || column >= arguments_.target_channels) continue;
      const T* const w = static_cast<const T*>(pointers_.w) +
                         group_ * arguments_.right_group_stride +
                         column * arguments_.right_column_stride;
      const Long channel = Long{group_} * arguments_.target_channels + column;
      S sum = epilogue.bias(channel);
#pragma unroll 1
      for (int index = 0; index < coordinates_.terms() && sum == sum; ++index) {
        const Coordinate term = coordinates_.term(index);
        if (meets_source(row, term))
          sum += read(y + (Long{row.source} + term.source)) * read(w + term.other);
      }
      epilogue.store(
          static_cast<T*>(pointers_.x) + channel * arguments_.target.strides.channel + row.other,
          sum);
    }
  }

  const Pointers& pointers_;
  const SimtArguments& arguments_;
  int first_column_;
  int group_;
  int part_;  ///< The split of the weight pass, or the phase of the data pass.
  int first_row_;
  Coordinates<kConfig> coordinates_;
  Left left_;
  Right right_;
  TileLane<S, kRows> row_lane_{static_cast<int>(
      kConfig.lanes_along_columns ? threadIdx.x / kSimtSide : threadIdx.x % kSimtSide)};
  TileLane<S, kColumns> column_lane_{static_cast<int>(
      kConfig.lanes_along_columns ? threadIdx.x % kSimtSide : threadIdx.x / kSimtSide)};
  S sums_[kRows][kColumns] = {};
};

template <class T, SimtConfig kConfig>
void gemm_simt(const Pointers& pointers, const SimtArguments& arguments) {
  TiledProduct<T, kConfig>(pointers, arguments, blockIdx.x).run();
}

}  // namespace faltung::gpu::kernels
