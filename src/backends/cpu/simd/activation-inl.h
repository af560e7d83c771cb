// The activations and their derivatives on vectors. problem/activation.cpp defines them. Each
// comparison is written so that a NaN comes through.

// Highway includes this file once for each target, so its guard toggles.
#if defined(FALTUNG_CPU_ACTIVATION_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_CPU_ACTIVATION_INL
#undef FALTUNG_CPU_ACTIVATION_INL
#else
#define FALTUNG_CPU_ACTIVATION_INL
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <numbers>

#include "backends/cpu/simd/vectors-inl.h"
#include "faltung/options.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

template <class D>
class Activations {
 public:
  using V = hn::Vec<D>;

  static HWY_INLINE V activate(const Activation& activation, V z) {
    switch (activation.kind) {
      using enum Activation::Kind;
      case relu: return hn::IfThenZeroElse(hn::Lt(z, all(0)), z);
      case relu6: return clamp_to_six(z);
      case leaky_relu:
        return hn::IfThenElse(hn::Gt(z, all(0)), z, hn::Mul(z, all(activation.slope)));
      case silu: return hn::Mul(z, sigmoid(z));
      case gelu: return hn::Mul(z, normal_cdf(z, bell(z)));
      case hardswish: return hn::Mul(z, hn::Mul(clamp_to_six(hn::Add(z, all(3))), all(1.0 / 6)));
      case none: break;
    }
    return z;
  }

  static HWY_INLINE V gradient(const Activation& activation, V z, V dy) {
    switch (activation.kind) {
      using enum Activation::Kind;
      case relu: return hn::IfThenZeroElse(hn::Le(z, all(0)), dy);
      case relu6: return hn::IfThenZeroElse(hn::Or(hn::Le(z, all(0)), hn::Ge(z, all(6))), dy);
      case leaky_relu:
        return hn::IfThenElse(hn::Gt(z, all(0)), dy, hn::Mul(dy, all(activation.slope)));
      case silu: {
        const V gate = sigmoid(z);
        return hn::Mul(hn::Mul(dy, gate), hn::MulAdd(z, hn::Sub(all(1), gate), all(1)));
      }
      case gelu: {
        const V height = bell(z);
        const V pdf = hn::Mul(height, all(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
        return hn::Mul(dy, hn::MulAdd(z, pdf, normal_cdf(z, height)));
      }
      case hardswish: {
        const V between = hn::Mul(dy, hn::MulAdd(z, all(1.0 / 3), all(0.5)));
        return hn::IfThenZeroElse(hn::Le(z, all(-3)),
                                  hn::IfThenElse(hn::Lt(z, all(3)), between, dy));
      }
      case none: break;
    }
    return dy;
  }

 private:
  using T = hn::TFromD<D>;

  static HWY_INLINE V all(double value) { return hn::Set(D(), static_cast<T>(value)); }

  static HWY_INLINE V clamp_to_six(V z) {
    return hn::IfThenZeroElse(hn::Lt(z, all(0)), hn::IfThenElse(hn::Gt(z, all(6)), all(6), z));
  }

  /// exp(-value). Past the limit that is zero, rather than a subnormal number, which is slow.
  static HWY_INLINE V decay(V value) {
    const auto is_near = hn::Lt(value, all(sizeof(T) == 4 ? 80 : 700));
    return hn::IfThenElseZero(is_near, hn::Exp(D(), hn::Neg(hn::IfThenElseZero(is_near, value))));
  }

  static HWY_INLINE V sigmoid(V z) {
    const V small = decay(hn::Abs(z));
    return hn::Div(hn::IfThenElse(hn::Lt(z, all(0)), small, all(1)), hn::Add(all(1), small));
  }

  static HWY_INLINE V bell(V z) { return decay(hn::Mul(hn::Mul(z, z), all(0.5))); }

  static HWY_INLINE V normal_cdf(V z, [[maybe_unused]] V its_bell) {
    if constexpr (sizeof(T) == 8) {
      HWY_ALIGN T lanes[kLanesOf<D>];
      hn::Store(z, D(), lanes);
      for (T& lane : lanes) lane = std::erfc(-lane / std::numbers::sqrt2) / 2;
      return hn::Load(D(), lanes);
    } else {
      // Formula 7.1.26 of Abramowitz and Stegun gives the tail to within 1e-7.
      const V t =
          hn::Div(all(1), hn::MulAdd(hn::Abs(z), all(0.3275911 / std::numbers::sqrt2), all(1)));
      V tail = all(0);
      for (const double c : {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592}) {
        tail = hn::Mul(hn::Add(tail, all(c / 2)), t);
      }
      tail = hn::Mul(tail, its_bell);
      return hn::IfThenElse(hn::Lt(z, all(0)), tail, hn::Sub(all(1), tail));
    }
  }
};

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
