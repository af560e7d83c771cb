// Each transform is a small matrix, applied down the columns of a square and then along its rows.
// Loads and stores bound them.
//
// The points are 0, +-5/8, +-3/2 and infinity. They cost no more than the usual +-1 and +-2, and
// keep the matrices' entries nearer to one, which lowers the rounding error.
#include "backends/cpu/families/winograd/kernel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/families/winograd/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

using Vector = hn::Vec<Full<float>>;
constexpr Full<float> kFloats;

constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kA2 = kA * kA;
constexpr float kB2 = kB * kB;
/// One over the product of a point's distances from the other finite ones.
constexpr float kWeight0 = 1 / (kA2 * kB2);
constexpr float kWeightA = 1 / (2 * kA2 * (kA2 - kB2));
constexpr float kWeightB = 1 / (2 * kB2 * (kB2 - kA2));

HWY_INLINE Vector times(float factor, Vector x) { return hn::Mul(hn::Set(kFloats, factor), x); }
/// factor * x + y
HWY_INLINE Vector fma(float factor, Vector x, Vector y) {
  return hn::MulAdd(hn::Set(kFloats, factor), x, y);
}
/// The values at a point and at its negative, from their even and odd parts.
HWY_INLINE void at_both_signs(float point, Vector even, Vector odd, Vector* values) {
  values[0] = fma(point, odd, even);
  values[1] = hn::NegMulAdd(hn::Set(kFloats, point), odd, even);
}

struct SourceToPoints {
  static constexpr int kIn = kPointsSide;
  static constexpr int kOut = kPointsSide;

  static HWY_INLINE void apply(const Vector* x, Vector* points) {
    points[0] = fma(kA2 * kB2, x[0], fma(-kA2 - kB2, x[2], x[4]));
    at_both_signs(kA, fma(-kB2, x[2], x[4]), fma(-kB2, x[1], x[3]), points + 1);
    at_both_signs(kB, fma(-kA2, x[2], x[4]), fma(-kA2, x[1], x[3]), points + 3);
    points[5] = fma(kA2 * kB2, x[1], fma(-kA2 - kB2, x[3], x[5]));
  }
};

struct FilterToPoints {
  static constexpr int kIn = 3;
  static constexpr int kOut = kPointsSide;

  static HWY_INLINE void apply(const Vector* w, Vector* points) {
    points[0] = times(kWeight0, w[0]);
    at_both_signs(kWeightA * kA, times(kWeightA, fma(kA2, w[2], w[0])), w[1], points + 1);
    at_both_signs(kWeightB * kB, times(kWeightB, fma(kB2, w[2], w[0])), w[1], points + 3);
    points[5] = w[2];
  }
};

struct TargetToPoints {
  static constexpr int kIn = kPatchSide;
  static constexpr int kOut = kPointsSide;

  static HWY_INLINE void apply(const Vector* y, Vector* points) {
    points[0] = y[0];
    at_both_signs(kA, fma(kA2, y[2], y[0]), fma(kA2, y[3], y[1]), points + 1);
    at_both_signs(kB, fma(kB2, y[2], y[0]), fma(kB2, y[3], y[1]), points + 3);
    points[5] = y[3];
  }
};

struct PointsToFilter {
  static constexpr int kIn = kPointsSide;
  static constexpr int kOut = 3;

  static HWY_INLINE void apply(const Vector* points, Vector* w) {
    const Vector even_a = times(kWeightA, hn::Add(points[1], points[2]));
    const Vector even_b = times(kWeightB, hn::Add(points[3], points[4]));
    w[0] = fma(kWeight0, points[0], hn::Add(even_a, even_b));
    w[1] = fma(kWeightA * kA, hn::Sub(points[1], points[2]),
               times(kWeightB * kB, hn::Sub(points[3], points[4])));
    w[2] = fma(kA2, even_a, fma(kB2, even_b, points[5]));
  }
};

struct PointsToTarget {
  static constexpr int kIn = kPointsSide;
  static constexpr int kOut = kPatchSide;

  static HWY_INLINE void apply(const Vector* points, Vector* y) {
    const Vector even_a = hn::Add(points[1], points[2]);
    const Vector even_b = hn::Add(points[3], points[4]);
    const Vector odd_a = hn::Sub(points[1], points[2]);
    const Vector odd_b = hn::Sub(points[3], points[4]);
    y[0] = hn::Add(points[0], hn::Add(even_a, even_b));
    y[1] = fma(kA, odd_a, times(kB, odd_b));
    y[2] = fma(kA2, even_a, times(kB2, even_b));
    y[3] = fma(kA2 * kA, odd_a, fma(kB2 * kB, odd_b, points[5]));
  }
};

/// Transforms one vector of one square. `finish` sees each result before it is written.
template <class Matrix, class Finish>
HWY_INLINE void transform_square(const float* from, Transform::Strides in, float* to,
                                 Transform::Strides out, Finish finish) {
  Vector half_done[Matrix::kOut][Matrix::kIn];
  Vector before[Matrix::kIn];
  Vector after[Matrix::kOut];
  HWY_UNROLL(6)
  for (int j = 0; j < Matrix::kIn; ++j, from = opaque(from + in.column)) {
    HWY_UNROLL(6)
    for (int i = 0; i < Matrix::kIn; ++i) before[i] = read(kFloats, from + i * in.row);
    Matrix::apply(before, after);
    HWY_UNROLL(6)
    for (int i = 0; i < Matrix::kOut; ++i) half_done[i][j] = after[i];
  }
  HWY_UNROLL(6)
  for (int i = 0; i < Matrix::kOut; ++i, to = opaque(to + out.row)) {
    Matrix::apply(half_done[i], after);
    HWY_UNROLL(6)
    for (int j = 0; j < Matrix::kOut; ++j) write(kFloats, finish(after[j]), to + j * out.column);
  }
}

template <class Matrix>
void transform(const Transform& job) {
  for (const Step square : job.squares) {
    for (int64_t c = 0; c < job.vectors * kLanes<float>; c += kLanes<float>) {
      transform_square<Matrix>(job.from + square.a + c, job.from_strides, job.to + square.b + c,
                               job.to_strides, [](Vector result) FALTUNG_INLINE { return result; });
    }
  }
}

bool points_to_target(const Transform& job) {
  Vector zeros = hn::Zero(kFloats);  // x - x is zero, unless x is Inf or NaN.
  for (const Step square : job.squares) {
    for (int64_t c = 0; c < job.vectors * kLanes<float>; c += kLanes<float>) {
      const Vector bias = job.bias ? read(kFloats, job.bias + c) : hn::Zero(kFloats);
      transform_square<PointsToTarget>(job.from + square.a + c, job.from_strides,
                                       job.to + square.b + c, job.to_strides,
                                       [&](Vector result) FALTUNG_INLINE {
                                         zeros = hn::Or(zeros, hn::Sub(result, result));
                                         return hn::Add(result, bias);
                                       });
    }
  }
  return hn::AllTrue(kFloats, hn::Eq(zeros, zeros));
}

Transforms target_transforms() {
  return {.source_to_points = transform<SourceToPoints>,
          .filter_to_points = transform<FilterToPoints>,
          .target_to_points = transform<TargetToPoints>,
          .points_to_filter = transform<PointsToFilter>,
          .points_to_target = points_to_target};
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_transforms);
Transforms winograd_transforms() { return HWY_DYNAMIC_DISPATCH(target_transforms)(); }

}  // namespace faltung::cpu
#endif
