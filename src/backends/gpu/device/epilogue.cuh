// The epilogue: all that lies between a sum of products and the element that a forward or data pass
// stores. Every kernel, and every repair of a NaN, takes these three steps:
//
//   bias          what a channel's sums start from
//   add_inputs    what is read for each element: the residual, or when accumulating its old value
//   result        the activation and the rounding
//
// They are apart so that a kernel can load the bias once, and have all of a tile's reads under way
// before its first store.
#pragma once

#include "backends/gpu/device/activation.cuh"
#include "backends/gpu/device/fusion.cuh"

namespace faltung::gpu::kernels {

template <class T>
class Epilogue {
 public:
  /// A kernel that is compiled for one case of `accumulate` passes that constant.
  Epilogue(const Pointers& pointers, const EpilogueArguments& arguments, bool accumulate)
      : pointers_(pointers), arguments_(arguments), accumulate_(accumulate) {}
  Epilogue(const Pointers& pointers, const EpilogueArguments& arguments)
      : Epilogue(pointers, arguments, arguments.accumulate) {}

  /// Reads nothing unless the channel `exists`.
  Sum<T> bias(Long channel, bool exists = true) const {
    const T* const bias = static_cast<const T*>(pointers_.bias);
    return arguments_.bias && exists ? read(bias + channel * arguments_.bias_stride) : 0;
  }

  bool has_inputs() const {
    constexpr bool kMayAccumulate =
        kFusion.activation == ActivationKind::none && !kFusion.moments && !kFusion.primal;
    return kFusion.residual || (kMayAccumulate && accumulate_);
  }

  /// Where the input or the primal for the element at `place` lies. Unless the pass accumulates,
  /// that must be a place in the target itself.
  const T* input_for(const T* place) const {
    if constexpr (!kFusion.residual && !kFusion.primal) return place;
    const T* const target = static_cast<const T*>(arguments_.writes_x ? pointers_.x : pointers_.y);
    const void* const input = kFusion.primal ? pointers_.primal : pointers_.residual;
    return place + (static_cast<const T*>(input) - target);
  }

  /// For N adjacent elements.
  template <int N>
  void add_inputs(Sum<T>* sums, const T* place) const {
    if (!has_inputs()) return;
    const auto pack = Pack<T, N>::load(input_for(place));
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += pack[i];
  }

  template <int N>
  Pack<T, N> result(const Sum<T>* sums) const {
    Sum<T> results[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      results[i] = activate<kFusion.activation>(sums[i], static_cast<Sum<T>>(arguments_.slope));
    }
    return Pack<T, N>::of(results);
  }

  /// The last two steps and the store, for sums that have their bias.
  template <int N>
  void store(T* place, Sum<T>* sums) const {
    add_inputs<N>(sums, place);
    result<N>(sums).store(place);
  }
  void store(T* place, Sum<T> sum) const { store<1>(place, &sum); }

 private:
  const Pointers& pointers_;
  const EpilogueArguments& arguments_;
  bool accumulate_;
};

}  // namespace faltung::gpu::kernels
