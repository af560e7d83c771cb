// The data pass of the layers that kernel.cuh takes, with the same boxes and tiles.
//
// It scatters, so that no element of y is read twice. A thread sums, over all its channels, what
// its runs give to their windows. The block adds those windows into a box of x, which it leaves in
// the workspace. Neighbouring boxes overlap by their halos, and a second kernel adds them up.
#pragma once

#include "backends/gpu/families/thin/tiles.cuh"

namespace faltung::gpu::kernels {

/// What a thread's runs give to x: for each run and row of taps, the columns of a window.
template <class T, ThinConfig kConfig>
class ThinWindowSums {
 public:
  void add_products(const typename ThinTile<T, kConfig>::Values& values, const Sum<T>* weights) {
    constexpr ThinConfig c = kConfig;
#pragma unroll
    for (int row = 0; row < c.tap_rows(); ++row) {
      const SharedRow<T, kConfig.tap_row_pitch()> taps(weights + row * c.tap_row_pitch());
#pragma unroll
      for (int r = 0; r < c.runs; ++r) {
        for_each_thin_product<T, kConfig>(
            r, [&](int i, int tap, int column) { sums_[r][row][column] += taps[tap] * values[i]; });
      }
    }
  }

  /// Adds them to the box of the thread's channel lane. Windows overlap, so the block goes through
  /// them in step, a part at a time that reaches no further than the next run's start.
  void add_to(Sum<T>* box, const ThinWork<kConfig>& work, int round) const {
    constexpr ThinConfig c = kConfig;
    constexpr int kPart = c.run * c.axes[2].stride;
    constexpr int kParts = (c.window() + kPart - 1) / kPart;
    constexpr int kRows = c.tap_rows() / c.inputs;
#pragma unroll
    for (int step = 0; step < kRows * kParts; ++step) {
      const int begin = step % kParts * kPart;
      const int end = min(begin + kPart, c.window());
      if (!is_met(begin, end)) continue;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < c.runs * c.inputs; ++i) {
        const int r = i / c.inputs;
        const int row = i % c.inputs * kRows + step / kParts;
        if (work.run(round * c.runs + r).sample != 0) continue;
        Sum<T>* const window = box + work.window_at(round * c.runs + r) + work.tap_row_at(row);
#pragma unroll
        for (int column = begin; column < end; column += kEach) {
          if (!is_met(column, column + kEach)) continue;
          auto pack = Columns::load(window + column);
#pragma unroll
          for (int k = 0; k < kEach; ++k) {
            if (is_met(column + k, column + k + 1)) pack.words[k] += sums_[r][row][column + k];
          }
          pack.store(window + column);
        }
      }
    }
  }

 private:
  using Columns = SumPack<T, kConfig.window_access()>;
  static constexpr int kEach = sizeof(Columns) / sizeof(Sum<T>);

  /// Whether any tap meets one of these columns.
  static bool is_met(int begin, int end) {
    constexpr ThinAxis axis = kConfig.axes[2];
    bool met = false;
#pragma unroll
    for (int tap = 0; tap < axis.kernel; ++tap) {
      const int past = max(begin - tap * axis.dilation, 0);
      const int position = (past + axis.stride - 1) / axis.stride;
      met |= position < kConfig.run && position * axis.stride + tap * axis.dilation < end;
    }
    return met;
  }

  Sum<T> sums_[kConfig.runs][kConfig.tap_rows()][kConfig.window()] = {};
};

/// Writes the sum of the channel lanes' boxes to `to`, and clears them.
template <class T, ThinConfig kConfig>
void flush_thin_boxes(Sum<T>* boxes, Sum<T>* to) {
  constexpr ThinConfig c = kConfig;
  constexpr int kEach = sizeof(SumPack<T>) / sizeof(Sum<T>);
#pragma unroll 1
  for (int i = threadIdx.x * kEach; i < c.box_pitch(); i += c.threads() * kEach) {
    SumPack<T> total{};
#pragma unroll 8
    for (int lane = 0; lane < c.channel_lanes; ++lane) {
      Sum<T>* const place = boxes + lane * c.box_pitch() + i;
      const auto pack = SumPack<T>::load(place);
      SumPack<T>{}.store(place);
#pragma unroll
      for (int k = 0; k < kEach; ++k) total.words[k] += pack[k];
    }
    total.store(to + i);
  }
}

template <class T, ThinConfig kConfig>
void thin_scatter(const Pointers& pointers, const ThinArguments& arguments) {
  constexpr ThinConfig c = kConfig;
  using Tile = ThinTile<T, kConfig>;
  const ThinWork<kConfig> work(arguments);
  typename Tile::Packs next;
  Tile tile(pointers, work, work.box(work.split));
  tile.load(next);

  auto* const weights = reinterpret_cast<Sum<T>*>(shared_memory());
  Sum<T>* const boxes = weights + c.staged_weights();
  stage_thin_weights(static_cast<const T*>(pointers.w), work, weights);
  for (int i = threadIdx.x; i < c.channel_lanes * c.box_pitch(); i += c.threads()) boxes[i] = 0;
  __syncthreads();

#pragma unroll 1
  for (int job = work.split; job < arguments.jobs; job += arguments.splits) {
#pragma unroll 1
    for (int round = 0; round < c.rounds; ++round) {
      ThinWindowSums<T, kConfig> sums;
      const bool is_empty = tile.is_empty();
#pragma unroll 1
      for (int chunk = 0; chunk < c.chunks(); ++chunk) {
        typename Tile::Values values;
        Tile::unpack(next, values);
        const bool is_last = chunk + 1 == c.chunks();
        if (is_last) {
          const bool ends_job = round + 1 == c.rounds;
          tile = Tile(pointers, work, work.box(ends_job ? job + arguments.splits : job),
                      ends_job ? 0 : round + 1);
        }
        tile.load(next, is_last ? 0 : chunk + 1);
        // Without a loop to hold them here, the compiler would move those loads past the products.
        if (c.chunks() == 1) __syncthreads();
        if (is_empty) continue;
        sums.add_products(values,
                          weights + (chunk * c.channel_lanes + work.channel_lane) * c.lane_pitch());
      }
      sums.add_to(boxes + work.channel_lane * c.box_pitch(), work, round);
    }
    __syncthreads();
    flush_thin_boxes<T, kConfig>(
        boxes, static_cast<Sum<T>*>(pointers.workspace) + Long{job} * c.box_pitch());
  }
}

/// A position of x, counted through all samples, and the boxes that hold it.
template <class T, ThinConfig kConfig>
class ThinPosition {
 public:
  ThinPosition(const ThinArguments& arguments, int index) : arguments_(arguments), sample_(index) {
#pragma unroll
    for (int a = 2; a >= 3 - kConfig.rank; --a) at_[a] = arguments.extents[a].divmod(sample_);
  }

  bool exists() const { return sample_ < static_cast<int>(arguments_.problem.batch); }

  /// Adds the boxes in a fixed order.
  void add_boxes(const Sum<T>* boxes, Sum<T> (&sums)[kConfig.inputs]) const {
    constexpr ThinConfig c = kConfig;
#pragma unroll
    for (int i = 0; i < c.overlaps(0) * c.overlaps(1) * c.overlaps(2); ++i) {
      // Counted back from the last box that starts at or before the position.
      const Coord back = Coord::of(i, c.overlaps(0), c.overlaps(1), c.overlaps(2));
      Offset job = sample_;
      Offset offset = 0;
      bool holds = exists();
#pragma unroll
      for (int a = 3 - c.rank; a < 3; ++a) {
        const int step = c.axes[a].box * c.axes[a].stride;
        const unsigned from_first = padded(a) + (a == 2 ? c.lead() * c.axes[a].stride : 0);
        const int box = c.axes[a].is_cut ? from_first / step - back.at[a] : 0;
        const int place = from_first - box * step;
        if (c.axes[a].is_cut) {
          holds &= within(box, arguments_.boxes[a].value);
          job = job * arguments_.boxes[a].value + box;
        }
        holds &= place < c.extent(a);
        offset += place * (a == 0 ? c.plane_pitch() : a == 1 ? c.row_pitch : 1);
      }
      const Sum<T>* const first = boxes + opaque(job * c.box_pitch() + offset);
#pragma unroll
      for (int k = 0; k < c.inputs; ++k)
        sums[k] += holds ? first[k * c.extent(0) * c.plane_pitch()] : 0;
    }
  }

  /// Whether the window of a position beyond the ends of y may reach it. Such a position reads as
  /// zero, which makes NaN of a weight that is not finite.
  bool meets_zeros() const {
    constexpr ThinConfig c = kConfig;
    bool meets = c.lead() > 0 && padded(2) < c.axes[2].reach(1);
#pragma unroll
    for (int a = 3 - c.rank; a < 3; ++a)
      meets |= padded(a) >= static_cast<int>(arguments_.problem.axes[a].out) * c.axes[a].stride;
    return meets;
  }

  Sum<T> by_formula(const Pointers& pointers, int channel) const {
    return window_sum<T, false>(pointers, arguments_.problem, sample_, channel,
                                {at_[0], at_[1], at_[2]});
  }

  T* address(const Pointers& pointers, int channel) const {
    const Strides& x = arguments_.problem.x;
    int offset = sample_ * static_cast<int>(x.outer) + channel * static_cast<int>(x.channel);
#pragma unroll
    for (int a = 3 - kConfig.rank; a < 3; ++a) offset += at_[a] * static_cast<int>(x.spatial[a]);
    return static_cast<T*>(pointers.x) + offset;
  }

 private:
  int padded(int a) const { return at_[a] + static_cast<int>(arguments_.problem.axes[a].pad); }

  const ThinArguments& arguments_;
  int sample_;
  int at_[3] = {};
};

/// The second kernel. The loads for all of a thread's positions are under way together.
template <class T, ThinConfig kConfig>
void thin_add_boxes(const Pointers& pointers, const ThinArguments& arguments) {
  constexpr int kInputs = kConfig.inputs;
  const int first = blockIdx.x * kThinAddedPositions * blockDim.x + threadIdx.x;
  const Epilogue<T> epilogue(pointers, arguments.problem.epilogue);
  grid_dependency_wait();
  Sum<T> sums[kThinAddedPositions][kInputs];
#pragma unroll
  for (int i = 0; i < kThinAddedPositions; ++i) {
#pragma unroll
    for (int k = 0; k < kInputs; ++k) sums[i][k] = epilogue.bias(k);
    ThinPosition<T, kConfig>(arguments, first + i * blockDim.x)
        .add_boxes(static_cast<const Sum<T>*>(pointers.workspace), sums[i]);
  }

  unsigned suspects = 0;
#pragma unroll
  for (int i = 0; i < kThinAddedPositions; ++i) {
    const ThinPosition<T, kConfig> position(arguments, first + i * blockDim.x);
    if (!position.exists()) break;
#pragma unroll
    for (int k = 0; k < kInputs; ++k) {
      if (sums[i][k] != sums[i][k] && position.meets_zeros()) {
        suspects |= 1U << (i * kInputs + k);
      } else {
        epilogue.store(position.address(pointers, k), sums[i][k]);
      }
    }
  }
#pragma unroll 1
  for (; suspects != 0; suspects &= suspects - 1) {
    const int bit = __ffs(static_cast<int>(suspects)) - 1;
    const ThinPosition<T, kConfig> position(arguments, first + bit / kInputs * blockDim.x);
    epilogue.store(position.address(pointers, bit % kInputs),
                   position.by_formula(pointers, bit % kInputs));
  }
}

}  // namespace faltung::gpu::kernels
