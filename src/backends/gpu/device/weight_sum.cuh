// One weight's gradient, by the formula: one product at a time, with 64-bit indices. The direct
// kernel is made of this, and the tuned kernels fall back on it to resolve a NaN.
#pragma once

#include "backends/gpu/device/prologue.cuh"
#include "backends/gpu/device/window_sum.cuh"

namespace faltung::gpu::kernels {

struct Weight {
  Long tap[3];
  Long in_channel;
  Long out_channel;

  /// By its index in logical order.
  static Weight at(const DeviceProblem& p, Long index) {
    Weight weight;
#pragma unroll
    for (int a = 2; a >= 0; --a) weight.tap[a] = divmod(index, p.axes[a].kernel);
    weight.in_channel = divmod(index, p.in_channels);
    weight.out_channel = index;
    return weight;
  }

  Long index(const DeviceProblem& p) const {
    Long index = out_channel * p.in_channels + in_channel;
#pragma unroll
    for (int a = 0; a < 3; ++a) index = index * p.axes[a].kernel + tap[a];
    return index;
  }

  Long x_channel(const DeviceProblem& p) const {
    return out_channel / p.out_channels * p.in_channels + in_channel;
  }

  template <class T>
  T* address(const Pointers& pointers, const DeviceProblem& p) const {
    return static_cast<T*>(pointers.w) + p.w.at(out_channel, in_channel, tap);
  }
};

/// A sample, and a position in it.
struct Site {
  Long sample;
  Long at[3];
};

/// A border that is not zeros counts as part of x, so that each site meets a tap at most once. The
/// sites then start this many positions before x.
inline Long sites_before_x(const DeviceProblem::Axis& axis) {
  return axis.border == Border::zeros ? 0 : axis.pad;
}

/// Counts through the sites of x or y.
class Sites {
 public:
  Sites(const DeviceProblem& p, bool of_y) : batch_(p.batch) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const DeviceProblem::Axis& axis = p.axes[a];
      const Long padded = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
      extent_[a] = of_y ? axis.out : axis.border == Border::zeros ? axis.in : padded;
    }
  }

  Long count() const { return batch_ * extent_[0] * extent_[1] * extent_[2]; }

  Site at(Long index) const {
    Site site;
#pragma unroll
    for (int a = 2; a >= 0; --a) site.at[a] = divmod(index, extent_[a]);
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

/// What one site of y adds to a weight's gradient.
template <class T>
Sum<T> weight_term(const Pointers& pointers, const DeviceProblem& p, const Weight& weight,
                   const Site& site) {
  Long in[3];
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const DeviceProblem::Axis& axis = p.axes[a];
    in[a] = site.at[a] * axis.stride + weight.tap[a] * axis.dilation - axis.pad;
    in[a] = unpadded(axis.border, in[a], axis.in);
    if (in[a] >= axis.in) in[a] = -1;
  }
  const T* const x =
      static_cast<const T*>(pointers.x) + p.x.at(site.sample, weight.x_channel(p), in);
  const T* const y =
      static_cast<const T*>(pointers.y) + p.y.at(site.sample, weight.out_channel, site.at);
  const Prologue<T, 1> prologue(pointers, p, site.sample, weight.x_channel(p));
  return ((in[0] | in[1] | in[2]) < 0 ? 0 : prologue(0, read(x))) * read(y);
}

/// A weight's gradient over the sites from `begin` to `end` of y, in thread 0. The whole block
/// calls this.
template <class T>
Sum<T> weight_gradient(const Pointers& pointers, const DeviceProblem& p, const Weight& weight,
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

}  // namespace faltung::gpu::kernels
