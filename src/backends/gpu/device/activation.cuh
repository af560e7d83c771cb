// The activations and their derivatives, in the type of the sums. problem/activation.cpp defines
// them. Each comparison is written so that a NaN comes through.
#pragma once

#include "backends/gpu/device/elements.cuh"

namespace faltung::gpu::kernels {

inline double quick_exp(double value) { return exp(value); }
inline double quick_inverse(double value) { return 1 / value; }

template <class S>
S sigmoid(S z) {
  return quick_inverse(1 + quick_exp(-z));
}

inline float normal_cdf(float z) { return 0.5F + 0.5F * erff(z * 0.70710678F); }
inline double normal_cdf(double z) { return 0.5 * erfc(z * -0.70710678118654752); }

template <class S>
S at_least(S z, S least) {
  return z < least ? least : z;
}
template <class S>
S at_most(S z, S most) {
  return z > most ? most : z;
}

template <class S>
S relu6(S z) {
  return at_most(at_least(z, S{0}), S{6});
}

template <ActivationKind kKind, class S>
S activate(S z, S slope) {
  if constexpr (kKind == ActivationKind::relu) return at_least(z, S{0});
  if constexpr (kKind == ActivationKind::relu6) return relu6(z);
  if constexpr (kKind == ActivationKind::leaky_relu) return z > 0 ? z : slope * z;
  if constexpr (kKind == ActivationKind::silu) return z * sigmoid(z);
  if constexpr (kKind == ActivationKind::gelu) return z * normal_cdf(z);
  if constexpr (kKind == ActivationKind::hardswish) return z * (relu6(z + 3) * S(1.0 / 6));
  return z;
}

template <ActivationKind kKind, class S>
S activation_gradient(S z, S dy, S slope) {
  if constexpr (kKind == ActivationKind::relu) return z <= 0 ? 0 : dy;
  if constexpr (kKind == ActivationKind::relu6) return z <= 0 || z >= 6 ? 0 : dy;
  if constexpr (kKind == ActivationKind::leaky_relu) return z > 0 ? dy : slope * dy;
  if constexpr (kKind == ActivationKind::silu) {
    const S gate = sigmoid(z);
    return dy * gate * (1 + z * (1 - gate));
  }
  if constexpr (kKind == ActivationKind::gelu) {
    return dy * (normal_cdf(z) + z * S(0.39894228040143268) * quick_exp(S(-0.5) * z * z));
  }
  if constexpr (kKind == ActivationKind::hardswish) {
    return z <= -3 ? 0 : z < 3 ? dy * (z * S(1.0 / 3) + S(0.5)) : dy;
  }
  return dy;
}

}  // namespace faltung::gpu::kernels
