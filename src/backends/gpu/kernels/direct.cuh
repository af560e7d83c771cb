// The direct kernels take every problem. They follow the formula one product at a time, with 64-bit
// indices and no reuse beyond the caches, so they are bound by address arithmetic and are only what
// runs when nothing better applies.
#pragma once

#include "elements.cuh"

namespace faltung::gpu::kernels {

/// Along one axis, the position that `position` meets at `tap`, or a negative number if none.
template <bool kForward>
Long partner(const Geometry::Axis& axis, Long position, Long tap) {
  if constexpr (kForward) {
    const Long in = position * axis.stride + tap * axis.dilation - axis.pad;
    return in < axis.in ? in : -1;
  } else {
    const Long start = position + axis.pad - tap * axis.dilation;
    const Long out = axis.stride == 1 ? start : start / axis.stride;
    return out * axis.stride == start && out < axis.out ? out : -1;
  }
}

/// One element of the forward or the data pass, with its bias. It stops early at a NaN.
template <class T, bool kForward>
Sum<T> window_sum(const Pointers& pointers, const Geometry& p, Long n, Long channel,
                  const Long (&at)[3]) {
  const Strides& from = kForward ? p.x : p.y;
  const Long summed_channels = kForward ? p.in_channels : p.out_channels;
  const Long own_channels = kForward ? p.out_channels : p.in_channels;
  const Long first_summed = channel / own_channels * summed_channels;
  const T* const source = static_cast<const T*>(kForward ? pointers.x : pointers.y);
  const T* const w = static_cast<const T*>(pointers.w) +
                     (kForward ? channel * p.w.outer
                               : first_summed * p.w.outer + channel % own_channels * p.w.channel);
  const Long w_stride = kForward ? p.w.channel : p.w.outer;

  BlockedSum<Sum<T>> sum;
  Long r[3];
  Long met[3];
  for (r[0] = 0; r[0] < p.axes[0].kernel; ++r[0]) {
    if ((met[0] = partner<kForward>(p.axes[0], at[0], r[0])) < 0) continue;
    for (r[1] = 0; r[1] < p.axes[1].kernel; ++r[1]) {
      if ((met[1] = partner<kForward>(p.axes[1], at[1], r[1])) < 0) continue;
      for (r[2] = 0; r[2] < p.axes[2].kernel; ++r[2]) {
        if ((met[2] = partner<kForward>(p.axes[2], at[2], r[2])) < 0) continue;
        const T* const pixel = source + from.at(n, first_summed, met);
        const T* const tap = w + p.w.at(0, 0, r);
#pragma unroll 1
        for (Long c = 0; c < summed_channels; ++c) {
          sum.add(read(pixel + c * from.channel) * read(tap + c * w_stride));
        }
        if (sum.total() != sum.total()) return sum.total();
      }
    }
  }
  if (p.bias) sum.add(read(static_cast<const T*>(pointers.bias) + channel * p.bias_stride));
  return sum.total();
}

/// The forward or the data pass: one thread for each element, in the order in which they lie.
template <class T, bool kForward, bool kChannelsLast>
void direct(const Pointers& pointers, const Geometry& p) {
  const Long channels = p.groups * (kForward ? p.out_channels : p.in_channels);
  Long index = Long{blockIdx.x} * blockDim.x + threadIdx.x;
  Long channel = kChannelsLast ? peel(index, channels) : 0;
  Long at[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) at[a] = peel(index, kForward ? p.axes[a].out : p.axes[a].in);
  if (!kChannelsLast) channel = peel(index, channels);
  const Long n = index;
  if (n >= p.batch) return;

  const Strides& to = kForward ? p.y : p.x;
  write(static_cast<T*>(kForward ? pointers.y : pointers.x) + to.at(n, channel, at),
        window_sum<T, kForward>(pointers, p, n, channel, at), p.accumulate);
}

struct Weight {
  Long tap[3];
  Long in_channel;
  Long out_channel;

  /// By its index in logical order.
  static Weight at(const Geometry& p, Long index) {
    Weight weight;
#pragma unroll
    for (int a = 2; a >= 0; --a) weight.tap[a] = peel(index, p.axes[a].kernel);
    weight.in_channel = peel(index, p.in_channels);
    weight.out_channel = index;
    return weight;
  }

  template <class T>
  T* address(const Pointers& pointers, const Geometry& p) const {
    return static_cast<T*>(pointers.w) + p.w.at(out_channel, in_channel, tap);
  }
};

/// A weight's gradient over the positions from `begin` to `end` of y, in thread 0. The whole block
/// calls this. It stops early at a NaN, which nothing further could change.
template <class T>
Sum<T> weight_gradient(const Pointers& pointers, const Geometry& p, const Weight& weight,
                       Long begin, Long end) {
  constexpr int kRound = 16;  // Products that each thread takes between two looks for a NaN.
  const Long x_channel = weight.out_channel / p.out_channels * p.in_channels + weight.in_channel;
  BlockedSum<Sum<T>> sum;
  for (Long round = begin; round < end; round += kRound * blockDim.x) {
    for (int i = 0; i < kRound; ++i) {
      Long index = round + i * blockDim.x + threadIdx.x;
      if (index >= end) break;
      Long out[3];
      Long in[3];
#pragma unroll
      for (int a = 2; a >= 0; --a) {
        out[a] = peel(index, p.axes[a].out);
        in[a] = partner<true>(p.axes[a], out[a], weight.tap[a]);
      }
      if ((in[0] | in[1] | in[2]) < 0) continue;
      sum.add(read(static_cast<const T*>(pointers.x) + p.x.at(index, x_channel, in)) *
              read(static_cast<const T*>(pointers.y) + p.y.at(index, weight.out_channel, out)));
    }
    if (__syncthreads_or(sum.total() != sum.total())) break;
  }
  return sum_over_lanes(sum.total(), threadIdx.x, blockDim.x, 1);
}

/// The weight pass: one block for each weight and split.
template <class T>
void direct_weight(const Pointers& pointers, const DirectWeightArguments& arguments) {
  const Geometry& p = arguments.geometry;
  const Long share = (p.positions() + arguments.splits - 1) / arguments.splits;
  for (Long job = blockIdx.x; job < p.weights() * arguments.splits; job += gridDim.x) {
    const Weight weight = Weight::at(p, job % p.weights());
    const Long begin = job / p.weights() * share;
    const Sum<T> sum =
        weight_gradient<T>(pointers, p, weight, begin, min(begin + share, p.positions()));
    if (threadIdx.x != 0) continue;
    if (arguments.splits == 1) {
      write(weight.address<T>(pointers, p), sum, p.accumulate);
    } else {
      static_cast<Sum<T>*>(pointers.workspace)[job] = sum;
    }
  }
}

}  // namespace faltung::gpu::kernels
