// The accuracy contract, and the measure in which it is stated.
#pragma once

#include <cmath>
#include <span>

#include "faltung/solver.hpp"

namespace faltung {

/// The most relative error that a plan may have against fp64, on random data.
constexpr double error_bound(DType dtype, const Traits& traits) {
  switch (dtype) {
    case DType::f64: return 1e-12;
    case DType::bf16: return 8e-3;
    case DType::f16: return 1e-3;
    case DType::f32: break;
  }
  return traits.tf32 ? 1e-3 : 1e-5;
}

/// Two sound results may differ by twice the bound, and a small sample of them by more.
inline constexpr double kBoundsApart = 4;

/// In the L2 norm. Equal infinities do not differ; a NaN makes it NaN, which is within no bound.
inline double relative_error(std::span<const double> values, std::span<const double> exact) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (values[i] != exact[i]) error += (values[i] - exact[i]) * (values[i] - exact[i]);
    if (std::isfinite(exact[i])) norm += exact[i] * exact[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace faltung
