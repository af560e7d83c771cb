// The accuracy contract: its bounds, the measure in which they are stated, and the longest sums
// that keep within them.
#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "faltung/solver.hpp"
#include "problem/shape.hpp"

namespace faltung {

/// The most relative error that a plan may have against fp64, on random data.
constexpr double error_bound(DType dtype, const Traits& traits) {
  switch (dtype) {
    case DType::f64: return 1e-12;
    case DType::bf16: return 8e-3;
    case DType::f16: return 1e-3;
    default: break;
  }
  return traits.tf32 ? 1e-3 : 1e-5;
}

/// The most products in any one result, counting those that meet padding.
inline int64_t most_terms(const Problem& problem) {
  if (problem.pass == Pass::forward) return problem.in_channels * taps(problem);
  int64_t terms = problem.pass == Pass::data ? problem.out_channels : problem.batch;
  for (const Axis& axis : problem.axes) {
    const int64_t step = axis.stride / std::gcd(axis.stride, axis.dilation);
    terms *= problem.pass == Pass::data ? ceil_div(axis.kernel, step) : axis.out;
  }
  return terms;
}

/// The longest running sums that faltung lets a GPU kernel keep in f32. Longer ones are split.
/// Tensor cores round theirs towards zero at each step, so their error grows with the steps.
inline constexpr int64_t kMaxPlainTerms = 1 << 15;
inline constexpr int64_t kMaxTensorCoreSteps = 1 << 13;
inline constexpr int64_t kMaxTensorCoreTerms = 16 * kMaxTensorCoreSteps;  ///< In 16 bits.

/// A vendor's kernel may add all the products in one chain of f32, whose error grows with its
/// length: as the square root on plain adders, and in proportion on tensor cores, which round
/// towards zero. Past these lengths, that can break the dtype's bound.
constexpr int64_t most_terms_for_vendors(DType dtype) {
  switch (dtype) {
    case DType::f32: return 1 << 17;
    case DType::f16: return 1 << 19;
    case DType::bf16: return 1 << 22;
    default: break;
  }
  return int64_t{1} << 28;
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
