// The direct kernels take every problem. They follow the formula one product at a time, with 64-bit
// indices and no reuse beyond the caches, so they are bound by address arithmetic and are only what
// runs when nothing better applies.
#pragma once

#include "window.cuh"

namespace faltung::gpu::kernels {

/// The forward or the data pass: one thread for each element, in the order in which they lie.
template <class T, bool kForward, bool kChannelsLast>
void direct(const Pointers& pointers, const Geometry& p) {
  const Long channels = p.groups * (kForward ? p.out_channels : p.in_channels);
  write_element<T, kForward>(pointers, p, Long{blockIdx.x} * blockDim.x + threadIdx.x, 0, channels,
                             kChannelsLast);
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

  Long index(const Geometry& p) const {
    Long index = out_channel * p.in_channels + in_channel;
#pragma unroll
    for (int a = 0; a < 3; ++a) index = index * p.axes[a].kernel + tap[a];
    return index;
  }

  Long x_channel(const Geometry& p) const {
    return out_channel / p.out_channels * p.in_channels + in_channel;
  }

  template <class T>
  T* address(const Pointers& pointers, const Geometry& p) const {
    return static_cast<T*>(pointers.w) + p.w.at(out_channel, in_channel, tap);
  }
};

/// A sample, and a position in it.
struct Site {
  Long sample;
  Long at[3];
};

/// Counts through the sites of x or y.
class Sites {
 public:
  Sites(const Geometry& p, bool of_y) : batch_(p.batch) {
#pragma unroll
    for (int a = 0; a < 3; ++a) extent_[a] = of_y ? p.axes[a].out : p.axes[a].in;
  }

  Long count() const { return batch_ * extent_[0] * extent_[1] * extent_[2]; }

  Site at(Long index) const {
    Site site;
#pragma unroll
    for (int a = 2; a >= 0; --a) site.at[a] = peel(index, extent_[a]);
    site.sample = index;
    return site;
  }

  /// Adds two sites' indices, with no division.
  void advance(Site& site, const Site& step) const {
    int carry = 0;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      site.at[a] += step.at[a] + carry;
      carry = site.at[a] >= extent_[a] ? 1 : 0;
      if (carry != 0) site.at[a] -= extent_[a];
    }
    site.sample += step.sample + carry;
  }

 private:
  Long batch_;
  Long extent_[3];
};

/// What one site of y adds to a weight's gradient. The padding of x reads as zero.
template <class T>
Sum<T> weight_term(const Pointers& pointers, const Geometry& p, const Weight& weight,
                   const Site& site) {
  Long in[3];
#pragma unroll
  for (int a = 0; a < 3; ++a) in[a] = partner<true>(p.axes[a], site.at[a], weight.tap[a]);
  const T* const x =
      static_cast<const T*>(pointers.x) + p.x.at(site.sample, weight.x_channel(p), in);
  const T* const y =
      static_cast<const T*>(pointers.y) + p.y.at(site.sample, weight.out_channel, site.at);
  return ((in[0] | in[1] | in[2]) < 0 ? 0 : read(x)) * read(y);
}

/// A weight's gradient over the sites from `begin` to `end` of y, in thread 0. The whole block
/// calls this.
template <class T>
Sum<T> weight_gradient(const Pointers& pointers, const Geometry& p, const Weight& weight,
                       Long begin, Long end) {
  const Sites sites(p, /*of_y=*/true);
  const Site step = sites.at(blockDim.x);
  Site site = sites.at(begin + threadIdx.x);
  BlockedSum<Sum<T>> sum;
#pragma unroll 1
  for (Long index = begin + threadIdx.x; index < end; index += blockDim.x) {
    sum.add(weight_term<T>(pointers, p, weight, site));
    sites.advance(site, step);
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
