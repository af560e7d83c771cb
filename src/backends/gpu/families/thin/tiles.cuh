// What the three passes of the thin kernels share: a thread's place, its tile of y, and the box of
// x and the weights in shared memory.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/thin/config.hpp"

namespace faltung::gpu::kernels {

/// N sums in shared memory, or as many as 16 bytes hold.
template <class T, int N = 4>
using SumPack = Pack<Sum<T>, sizeof(Sum<T>) == 8 && N == 4 ? 2 : N>;

/// From a tensor's first element. One that is inside the tensor fits an int; others may wrap round.
/// They pass through `opaque`, or the compiler works each out anew under its access's predicate.
using Offset = unsigned;

/// A thread's part of the work. Neighbouring threads take what is adjacent in y.
template <ThinConfig kConfig>
struct ThinWork {
  const ThinArguments& arguments;
  int channel_lane;
  int position_lane;
  int split;
  int first_channel;  ///< Of the block's first chunk.
  int shift = 0;      ///< See ThinConfig::period.

  explicit ThinWork(const ThinArguments& arguments) : arguments(arguments) {
    constexpr ThinConfig c = kConfig;
    const unsigned thread = threadIdx.x;
    channel_lane = c.channels_last ? thread % c.channel_lanes : thread / c.position_lanes;
    position_lane = c.channels_last ? thread / c.channel_lanes : thread % c.position_lanes;
    const unsigned chunk = c.data_pass ? 0 : blockIdx.x % c.chunks();
    split = c.data_pass ? blockIdx.x : blockIdx.x / c.chunks();
    first_channel = chunk / c.spacing() * c.chunk() * c.spacing() + chunk % c.spacing();
    if (c.period > 1)
      shift = channel(channel_lane, 0) * arguments.problem.y.channel & (c.grain - 1);
  }

  static int thread_at(int channel_lane, int position_lane) {
    return kConfig.channels_last ? position_lane * kConfig.channel_lanes + channel_lane
                                 : channel_lane * kConfig.position_lanes + position_lane;
  }

  /// The j-th channel of a lane. The lanes' packs interleave.
  int channel(int lane, int j) const {
    constexpr ThinConfig c = kConfig;
    return first_channel +
           ((j / c.pack * c.channel_lanes + lane) * c.pack + j % c.pack) * c.spacing();
  }
  static bool exists(int channel) {
    constexpr ThinConfig c = kConfig;
    return c.chunks() * c.chunk() == c.filters || channel < c.filters;
  }

  /// The first position of a job's box in y, shifted as the thread's runs are. A job past the last
  /// has a sample past the last, of which nothing is read or written.
  Origin box(int job) const {
    constexpr ThinConfig c = kConfig;
    Origin box{};
#pragma unroll
    for (int a = 2; a >= 3 - c.rank; --a)
      box.at[a] = arguments.boxes[a].divmod(job) * c.axes[a].box;
    box.at[2] -= shift;
    box.sample = job;
    return box;
  }

  /// Where in its box the thread's r-th run lies. A sample other than zero means that the box has
  /// no such run.
  Coord run(int r) const {
    constexpr ThinConfig c = kConfig;
    constexpr int kRowRuns = c.axes[2].box / c.run;
    constexpr bool kFull =
        c.axes[0].box * c.axes[1].box * kRowRuns == c.rounds * c.runs * c.position_lanes;
    Coord run =
        Coord::of(r * c.position_lanes + position_lane, c.axes[0].box, c.axes[1].box, kRowRuns);
    run.at[2] *= c.run;
    if (kFull) run.sample = 0;
    return run;
  }

  /// Where that run's first window starts in the box of x.
  int window_at(int r) const {
    constexpr ThinConfig c = kConfig;
    const Coord first = run(r);
    return first.at[0] * c.axes[0].stride * c.plane_pitch() +
           first.at[1] * c.axes[1].stride * c.row_pitch +
           (first.at[2] + (c.data_pass ? c.lead() - shift : 0)) * c.axes[2].stride;
  }

  /// How far from there a row of taps lies.
  static int tap_row_at(unsigned row) {
    constexpr ThinConfig c = kConfig;
    const Coord tap = Coord::of(row, c.axes[0].kernel, c.axes[1].kernel, 1);
    return (tap.sample * c.extent(0) + tap.at[0] * c.axes[0].dilation) * c.plane_pitch() +
           tap.at[1] * c.axes[1].dilation * c.row_pitch;
  }
};

/// A thread's tile of y in global memory. What lies outside y reads as zero and is not written.
template <class T, ThinConfig kConfig>
class ThinTile {
 public:
  static constexpr int kAccess = kConfig.access();
  using Packs = Pack<T, kAccess>[kConfig.tile() / kAccess];
  using Values = Sum<T>[kConfig.tile()];

  /// Among the values, those of one access are adjacent.
  static constexpr int index(int r, int position, int j) {
    constexpr ThinConfig c = kConfig;
    return r * c.run * c.channels +
           (c.channels_last ? position * c.channels + j : j * c.run + position);
  }

  ThinTile(const Pointers& pointers, const ThinWork<kConfig>& work, const Origin& box,
           int round = 0)
      : y_(static_cast<T*>(pointers.y)),
        channel_(work.channel(work.channel_lane, 0)),
        channel_stride_(kConfig.channels_last ? 1 : work.arguments.problem.y.channel),
        width_(work.arguments.problem.axes[2].out) {
    constexpr ThinConfig c = kConfig;
    const DeviceProblem& p = work.arguments.problem;
#pragma unroll
    for (int r = 0; r < c.runs; ++r) {
      const Coord run = work.run(round * c.runs + r);
      bool inside = box.sample < static_cast<int>(p.batch) && run.sample == 0;
      const int column = box.at[2] + run.at[2];
      Offset offset = box.sample * static_cast<Offset>(p.y.outer) + channel_ * channel_stride_ +
                      column * static_cast<Offset>(c.pixel);
#pragma unroll
      for (int a = 3 - c.rank; a < 2; ++a) {
        const int at = box.at[a] + run.at[a];
        inside &= at < static_cast<int>(p.axes[a].out);
        offset += at * static_cast<Offset>(p.y.spatial[a]);
      }
      offsets_[r] = opaque(offset);
      if (c.grain > c.run) inside &= column > -c.run;
      columns_[r] = inside ? column : width_;
    }
  }

  /// Whether it lies wholly outside y. Hazard: the products must be behind a branch on this. In one
  /// stretch of code with them, the compiler puts off the next tile's loads until they are done.
  bool is_empty() const {
    bool empty = true;
#pragma unroll
    for (int r = 0; r < kConfig.runs; ++r) empty &= columns_[r] >= width_;
    return empty;
  }

  void load(Packs& packs, int chunk = 0) const {
    for_each_access(
        chunk,
        [&](int first, const T* place, bool inside) {
          packs[first / kAccess] = {};
          if (inside) packs[first / kAccess] = Pack<T, kAccess>::load(place);
        },
        [&](int first, const T* place, unsigned inside) {
          struct Run {
            T elements[kAccess];
          } run{};
#pragma unroll
          for (int i = 0; i < kAccess; ++i) {
            if ((inside >> i & 1) != 0) run.elements[i] = place[i];
          }
          packs[first / kAccess] = __builtin_bit_cast(Pack<T, kAccess>, run);
        });
  }

  static void unpack(const Packs& packs, Values& values) {
#pragma unroll
    for (int i = 0; i < kConfig.tile(); ++i) values[i] = packs[i / kAccess][i % kAccess];
  }

  void store(Values& sums, const Epilogue<T>& epilogue) const {
    for_each_access(
        0,
        [&](int first, T* place, bool inside) {
          if (inside) epilogue.template store<kAccess>(place, &sums[first]);
        },
        [&](int first, T* place, unsigned inside) {
#pragma unroll
          for (int i = 0; i < kAccess; ++i) {
            if ((inside >> i & 1) != 0) epilogue.store(place + i, sums[first + i]);
          }
        });
  }

 private:
  /// Calls `whole(index, address, inside)`, or for a run across the end of a row `partial`, with a
  /// bit for each element that is inside.
  template <class Whole, class Partial>
  void for_each_access(int chunk, const Whole& whole, const Partial& partial) const {
    constexpr ThinConfig c = kConfig;
#pragma unroll
    for (int r = 0; r < c.runs; ++r) {
      const int column = columns_[r];
      if constexpr (c.channels_last) {
#pragma unroll
        for (int i = 0; i < c.run; ++i)
          for_each_pack(chunk, r, i, column + (c.ragged ? i : 0) < width_, whole);
      } else if (!c.ragged || (column >= 0 && column + c.run <= width_) || column >= width_) {
        for_each_pack(chunk, r, 0, column < width_, whole);
      } else {
        const unsigned inside = (1U << min(width_ - column, c.run)) - (1U << max(-column, 0));
        for_each_pack(chunk, r, 0, inside, partial);
      }
    }
  }

  template <class Inside, class Visit>
  void for_each_pack(int chunk, int r, int position, Inside inside, const Visit& visit) const {
    constexpr ThinConfig c = kConfig;
    const Offset first = offsets_[r] + chunk * c.chunk() * channel_stride_;
#pragma unroll
    for (int j = 0; j < c.channels; j += c.pack) {
      const int further = j * c.channel_lanes * c.spacing();
      const bool exists = ThinWork<kConfig>::exists(channel_ + chunk * c.chunk() + further);
      // Channels-last, a run has one address, and constants lead from there to its packs.
      T* const place = c.channels_last
                           ? y_ + static_cast<int>(first) + (Long{position} * c.pixel + further)
                           : y_ + static_cast<int>(opaque(first + further * channel_stride_));
      visit(index(r, position, j), place, exists ? inside : Inside{});
    }
  }

  T* y_;
  int channel_;
  Offset channel_stride_;
  int width_;
  Offset offsets_[kConfig.runs];
  int columns_[kConfig.runs];  ///< At least the width, if a run's row is outside.
};

/// A thread's share of a box of x, on its way from global to shared memory. There the box holds
/// sums, with its padding.
template <class T, ThinConfig kConfig>
class ThinBoxLoader {
 public:
  void load(const Pointers& pointers, const DeviceProblem& p, const Origin& box) {
    constexpr ThinConfig c = kConfig;
    // Adds to `offset` that of a position in the box along an axis, and says if it is inside x.
    const auto locate = [&](int a, int position, Offset& offset) {
      if (a < 3 - c.rank) return true;
      const int extent = static_cast<int>(p.axes[a].in);
      const int at = bordered(
          a, box.at[a] * c.axes[a].stride - static_cast<int>(p.axes[a].pad) + position, extent);
      offset += at * static_cast<Offset>(p.x.spatial[a]);
      return within(at, extent);
    };
    for_each_piece([&](int piece, int row, int column, bool exists) {
      Offset in_plane = box.sample * static_cast<Offset>(p.x.outer);
      exists &= box.sample < static_cast<int>(p.batch);
      exists &= locate(1, row, in_plane);
      exists &= locate(2, column, in_plane);
      in_plane = opaque(in_plane);
#pragma unroll
      for (int plane = 0; plane < c.planes(); ++plane) {
        Offset offset = plane / c.extent(0) * static_cast<Offset>(p.x.channel);
        const bool inside = locate(0, plane % c.extent(0), offset);
        const T* const place =
            static_cast<const T*>(pointers.x) + static_cast<int>(opaque(offset) + in_plane);
        held_[piece][plane] = {};
        if (exists && inside) held_[piece][plane] = Pack<T, 1>::load(place);
      }
    });
  }

  void store(Sum<T>* box) const {
    constexpr ThinConfig c = kConfig;
    for_each_piece([&](int piece, int row, int column, bool exists) {
      if (!exists) return;
#pragma unroll
      for (int plane = 0; plane < c.planes(); ++plane)
        box[plane * c.plane_pitch() + row * c.row_pitch + column] = held_[piece][plane][0];
    });
  }

 private:
  template <class Visit>
  static void for_each_piece(const Visit& visit) {
    constexpr ThinConfig c = kConfig;
    constexpr int kArea = c.extent(1) * c.extent(2);
#pragma unroll
    for (int piece = 0; piece < c.pieces(); ++piece) {
      const unsigned at = piece * c.threads() + threadIdx.x;
      const int row = c.extent(1) > 1 ? at / c.extent(2) : 0;
      visit(piece, row, at - row * c.extent(2), (piece + 1) * c.threads() <= kArea || at < kArea);
    }
  }

  Pack<T, 1> held_[kConfig.pieces()][kConfig.planes()];
};

/// Reads N adjacent sums from shared memory, kAccess at a time. The compiler drops what is unused.
template <class T, int N, int kAccess = 4>
class SharedRow {
 public:
  explicit SharedRow(const Sum<T>* first) {
#pragma unroll
    for (int i = 0; i < N; i += kEach) packs_[i / kEach] = SumPack<T, kAccess>::load(first + i);
  }
  Sum<T> operator[](int i) const { return packs_[i / kEach][i % kEach]; }

 private:
  static constexpr int kEach = sizeof(SumPack<T, kAccess>) / sizeof(Sum<T>);

  SumPack<T, kAccess> packs_[(N + kEach - 1) / kEach];
};

/// Copies the weights of the block's chunks to shared memory. A barrier must follow.
template <class T, ThinConfig kConfig>
void stage_thin_weights(const T* w, const ThinWork<kConfig>& work, Sum<T>* staged) {
  constexpr ThinConfig c = kConfig;
  constexpr int kCount = c.staged_weights() / c.lane_pitch() * c.channels * c.terms();
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < kCount; i += c.threads()) {
    const unsigned term = i % c.terms();
    const unsigned j = i / c.terms() % c.channels;
    const unsigned lane = i / c.terms() / c.channels;
    const int channel =
        work.channel(lane % c.channel_lanes, j) + lane / c.channel_lanes * c.chunk();
    const Coord tap = Coord::of(term, c.axes[0].kernel, c.axes[1].kernel, c.axes[2].kernel);
    staged[lane * c.lane_pitch() + term / c.axes[2].kernel * c.tap_row_pitch() +
           tap.at[2] * c.channels + j] =
        work.exists(channel) ? read(w + work.arguments.problem.w.at(channel, tap.sample, tap.at))
                             : 0;
  }
}

/// Calls `meet(index in the tile, index in a row of taps, column of the window)` for each product
/// of the r-th run with one row of taps.
template <class T, ThinConfig kConfig, class Meet>
void for_each_thin_product(int r, const Meet& meet) {
  constexpr ThinConfig c = kConfig;
#pragma unroll
  for (int tap = 0; tap < c.axes[2].kernel; ++tap) {
#pragma unroll
    for (int i = 0; i < c.channels * c.run; ++i) {
      const int j = i / c.run;
      const int position = i % c.run;
      meet(ThinTile<T, kConfig>::index(r, position, j), tap * c.channels + j,
           position * c.axes[2].stride + tap * c.axes[2].dilation);
    }
  }
}

}  // namespace faltung::gpu::kernels
