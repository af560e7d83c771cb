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

/// The second kernel. Each thread takes one position of x, and adds the boxes that hold it in a
/// fixed order.
template <class T, ThinConfig kConfig>
void thin_add_boxes(const Pointers& pointers, const ThinArguments& arguments) {
  constexpr ThinConfig c = kConfig;
  const DeviceProblem& p = arguments.problem;
  int sample = blockIdx.x * blockDim.x + threadIdx.x;
  Long at[3] = {};
  int last_box[3] = {};  // The last that starts at or before the position, and the place in it.
  int place[3] = {};
  bool meets_zeros = false;
#pragma unroll
  for (int a = 2; a >= 3 - c.rank; --a) {
    const int position = arguments.extents[a].divmod(sample);
    const int padded = position + static_cast<int>(p.axes[a].pad);
    const unsigned from_first = padded + (a == 2 ? c.lead() * c.axes[a].stride : 0);
    at[a] = position;
    last_box[a] = from_first / (c.axes[a].box * c.axes[a].stride);
    place[a] = from_first % (c.axes[a].box * c.axes[a].stride);
    meets_zeros |= padded >= static_cast<int>(p.axes[a].out) * c.axes[a].stride ||
                   (a == 2 && c.lead() > 0 && padded < c.axes[a].reach(1));
  }
  if (sample >= p.batch) return;

  const Epilogue<T> epilogue(pointers, p.epilogue);
  Sum<T> sums[c.inputs];
#pragma unroll
  for (int k = 0; k < c.inputs; ++k) sums[k] = epilogue.bias(k);
  grid_dependency_wait();
#pragma unroll
  for (int i = 0; i < c.overlaps(0) * c.overlaps(1) * c.overlaps(2); ++i) {
    const Coord back = Coord::of(i, c.overlaps(0), c.overlaps(1), c.overlaps(2));
    int job = sample;
    int offset = 0;
    bool holds = true;
#pragma unroll
    for (int a = 3 - c.rank; a < 3; ++a) {
      const int box = last_box[a] - back.at[a];
      const int within_box = place[a] + back.at[a] * c.axes[a].box * c.axes[a].stride;
      holds &= within(box, arguments.boxes[a].value) && within_box < c.extent(a);
      job = job * arguments.boxes[a].value + box;
      offset += within_box * (a == 0 ? c.plane_pitch() : a == 1 ? c.row_pitch : 1);
    }
    const auto* const first =
        static_cast<const Sum<T>*>(pointers.workspace) + (job * c.box_pitch() + offset);
#pragma unroll
    for (int k = 0; k < c.inputs; ++k)
      sums[k] += holds ? first[k * c.extent(0) * c.plane_pitch()] : 0;
  }

#pragma unroll
  for (int k = 0; k < c.inputs; ++k) {
    // The zeros beyond the ends of y may have met a weight that is not finite.
    if (meets_zeros && sums[k] != sums[k])
      sums[k] = window_sum<T, false>(pointers, p, sample, k, at);
    epilogue.store(static_cast<T*>(pointers.x) + p.x.at(sample, k, at), sums[k]);
  }
}

}  // namespace faltung::gpu::kernels
