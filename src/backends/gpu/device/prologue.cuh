// The prologue: what becomes of an element of x on its way into the products.
#pragma once

#include "backends/gpu/device/activation.cuh"
#include "backends/gpu/device/fusion.cuh"

namespace faltung::gpu::kernels {

/// Whether x goes through a prologue as it is read. The data pass does not read x so.
inline constexpr bool kHasPrologue =
    (kFusion.affine || kFusion.prologue != ActivationKind::none) && !kFusion.primal;

/// For a few channels of one sample.
template <class T, int kChannels>
class Prologue {
 public:
  /// The i-th lies `distance(i)` after the first. One past x's last makes zero of any finite
  /// element.
  template <class Distance>
  Prologue(const Pointers& pointers, const DeviceProblem& p, Long sample, Long first,
           const Distance& distance)
      : slope_(static_cast<Sum<T>>(p.prologue.slope)) {
    if constexpr (kFusion.affine) {
      const auto* const scales =
          static_cast<const Sum<T>*>(pointers.affine) + sample * p.prologue.slice_pitch + first;
      const auto channels = static_cast<int>(p.groups * p.in_channels - first);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        if (distance(i) >= channels) continue;
        scales_[i] = scales[distance(i)];
        shifts_[i] = scales[p.prologue.shifts + distance(i)];
      }
    }
  }

  /// For adjacent ones.
  Prologue(const Pointers& pointers, const DeviceProblem& p, Long sample, Long first)
      : Prologue(pointers, p, sample, first, [](int i) { return i; }) {}

  Sum<T> operator()(int i, Sum<T> x) const {
    return activate<kFusion.prologue>(scaled(i, x), slope_);
  }

  /// That of scale * x + shift, from that of the prologue's result.
  Sum<T> gradient(int i, Sum<T> x, Sum<T> arriving) const {
    return activation_gradient<kFusion.prologue>(scaled(i, x), arriving, slope_);
  }

 private:
  Sum<T> scaled(int i, Sum<T> x) const { return kFusion.affine ? scales_[i] * x + shifts_[i] : x; }

  Sum<T> slope_;
  Sum<T> scales_[kChannels] = {};
  Sum<T> shifts_[kChannels] = {};
};

}  // namespace faltung::gpu::kernels
