// Layers with up to four input channels and many filters, on plain multiply-adds, in all three
// passes and any rank.
//
// y is nearly all the traffic, so each element of it moves once, between global memory and the
// registers of one thread. A job is a box of y. The box of x that its windows cover lies in shared
// memory, and each thread has a tile of some channels by some runs of positions. The loads of the
// next tile are under way while one is multiplied. f32 is bound by memory up to about 27 taps, and
// the 16-bit types up to about 12.
#pragma once

#include "backends/gpu/device/sum_exchange.cuh"
#include "backends/gpu/families/thin/tiles.cuh"

namespace faltung::gpu::kernels {

/// Calls `visit(its box of x, its origin, the next one's origin)` for each of the block's jobs. Two
/// boxes take turns at `boxes`.
template <class T, ThinConfig kConfig, class Visit>
void for_each_thin_job(const Pointers& pointers, const ThinWork<kConfig>& work, Sum<T>* boxes,
                       const Visit& visit) {
  const ThinArguments& arguments = work.arguments;
  ThinBoxLoader<T, kConfig> loader;
  Origin next = work.box(work.split);
  loader.load(pointers, arguments.problem, next);
  int turn = 0;
#pragma unroll 1
  for (int job = work.split; job < arguments.jobs; job += arguments.splits) {
    const Origin origin = next;
    next = work.box(job + arguments.splits);
    loader.store(boxes + turn);
    loader.load(pointers, arguments.problem, next);
    __syncthreads();
    visit(boxes + turn, origin, next);
    turn = kConfig.box_pitch() - turn;
  }
}

template <class T, ThinConfig kConfig>
using ThinWindow = SharedRow<T, kConfig.window(), kConfig.window_access()>;

template <class T, ThinConfig kConfig>
void thin_forward(const Pointers& pointers, const ThinArguments& arguments) {
  constexpr ThinConfig c = kConfig;
  using Tile = ThinTile<T, kConfig>;
  // More products than this would crowd the instruction cache.
  constexpr int kUnrolledRows = c.tile() * c.terms() <= 2000 ? c.tap_rows() : 1;
  const ThinWork<kConfig> work(arguments);
  const Epilogue<T> epilogue(pointers, arguments.problem.epilogue, c.accumulate);
  auto* const staged = reinterpret_cast<Sum<T>*>(shared_memory());
  stage_thin_weights(static_cast<const T*>(pointers.w), work, staged);
  const Sum<T>* const weights = staged + work.channel_lane * c.lane_pitch();
  Sum<T> bias[c.channels];
#pragma unroll
  for (int j = 0; j < c.channels; ++j) {
    const int channel = work.channel(work.channel_lane, j);
    bias[j] = epilogue.bias(channel, work.exists(channel));
  }

  const auto do_job = [&](const Sum<T>* box, const Origin& origin, const Origin&) {
    typename Tile::Values sums;
#pragma unroll
    for (int i = 0; i < c.tile(); ++i)
      sums[i] = bias[(c.channels_last ? i : i / c.run) % c.channels];
#pragma unroll kUnrolledRows
    for (int row = 0; row < c.tap_rows(); ++row) {
      const SharedRow<T, kConfig.tap_row_pitch()> taps(weights + row * c.tap_row_pitch());
#pragma unroll
      for (int r = 0; r < c.runs; ++r) {
        const ThinWindow<T, kConfig> window(box + work.window_at(r) + work.tap_row_at(row));
        for_each_thin_product<T, kConfig>(
            r, [&](int i, int tap, int column) { sums[i] += taps[tap] * window[column]; });
      }
    }
    Tile(pointers, work, origin).store(sums, epilogue);
  };
  for_each_thin_job<T>(pointers, work, staged + c.staged_weights(), do_job);
}

/// Adds the weight pass's sums over the position lanes, a few at a time, and writes the split's
/// partial sums (see SplitKArguments). A thread's sums lie by term and channel, with the bias last.
template <class S, ThinConfig kConfig, int kSums>
void write_thin_partials(const Pointers& pointers, const ThinWork<kConfig>& work,
                         const S (&sums)[kSums]) {
  constexpr ThinConfig c = kConfig;
  constexpr int kPitch = c.threads() + 1;
  constexpr int kWeights = c.filters * c.terms();
  const bool has_bias = work.arguments.problem.epilogue.bias;
  S* const partials = static_cast<S*>(pointers.workspace) +
                      Long{work.split} * (kWeights + (has_bias ? c.filters : 0));
  exchange_sums<kThinExchangedSums>(sums, kPitch, [&](int first, int count, const S* rows) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count * c.channel_lanes; i += c.threads()) {
      const int lane = i / count;
      const S* const shares = rows + i % count * kPitch;
      S sum = 0;
#pragma unroll 8
      for (int other = 0; other < c.position_lanes; ++other)
        sum += shares[work.thread_at(lane, other)];
      const int term = (first + i % count) / c.channels;
      const int channel = work.channel(lane, (first + i % count) % c.channels);
      if (!work.exists(channel)) continue;
      if (term < c.terms()) {
        partials[channel * c.terms() + term] = sum;
      } else if (has_bias) {
        partials[kWeights + channel] = sum;
      }
    }
  });
}

template <class T, ThinConfig kConfig>
void thin_weight_grad(const Pointers& pointers, const ThinArguments& arguments) {
  constexpr ThinConfig c = kConfig;
  using Tile = ThinTile<T, kConfig>;
  constexpr int kRowSums = c.axes[2].kernel * c.channels;
  const ThinWork<kConfig> work(arguments);
  Sum<T> sums[(c.terms() + 1) * c.channels] = {};
  typename Tile::Packs next;
  Tile tile(pointers, work, work.box(work.split));
  tile.load(next);

  const auto do_job = [&](const Sum<T>* box, const Origin&, const Origin& next_origin) {
    typename Tile::Values values;
    Tile::unpack(next, values);
    const bool is_empty = tile.is_empty();
    tile = Tile(pointers, work, next_origin);
    tile.load(next);
    if (is_empty) return;
#pragma unroll
    for (int i = 0; i < c.runs * c.tap_rows(); ++i) {
      const int r = i / c.tap_rows();
      const int row = i % c.tap_rows();
      const ThinWindow<T, kConfig> window(box + work.window_at(r) + work.tap_row_at(row));
      for_each_thin_product<T, kConfig>(r, [&](int value, int tap, int column) {
        sums[row * kRowSums + tap] += values[value] * window[column];
      });
    }
    if (!arguments.problem.epilogue.bias) return;
#pragma unroll
    for (int i = 0; i < c.tile(); ++i)
      sums[c.tap_rows() * kRowSums + (c.channels_last ? i : i / c.run) % c.channels] += values[i];
  };
  for_each_thin_job<T>(pointers, work, reinterpret_cast<Sum<T>*>(shared_memory()), do_job);
  write_thin_partials(pointers, work, sums);
}

}  // namespace faltung::gpu::kernels
