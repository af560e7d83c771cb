// Computes a Product in tiles of registers: a few rows of `a`, broadcast, by a few vectors of `b`.
// The rows stay in L1 while the columns stream past them from L2. Bound by the multipliers.
#include "backends/cpu/families/gemm/kernel.hpp"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/families/gemm/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

constexpr RegisterTiles kTiles{kRegisters};

/// Writes a tile that has a partly filled column.
template <class T>
HWY_NOINLINE void finish_ragged(const Product<T>& product, std::span<const Line> rows,
                                std::span<const Line> columns, const hn::Vec<Full<T>>* sums) {
  for (const Line& row : rows) {
    for (const Line& column : columns) {
      put_lanes(Full<T>(), *sums++, column.lanes, product.add, product.c + row.to + column.to);
    }
  }
}

/// The arithmetic of one step.
template <class Sum>
struct MultiplyAdd {
  using T = Sum;
  using Vector = hn::Vec<Full<T>>;
  static HWY_INLINE Vector add(Vector sum, Vector a, Vector b) { return hn::MulAdd(a, b, sum); }
};

#if HWY_TARGET == HWY_AVX3
/// Highway has this instruction only from release 1.2 on, and under a target of its own.
struct DotOfPairs : MultiplyAdd<float> {
  static HWY_INLINE Vector add(Vector sum, Vector a, Vector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  /// The rounding takes subnormal numbers for zero, as the dot product has done already.
  static HWY_INLINE void write_rounded(Vector sum, int lanes, BFloat16* to) {
    __m256i rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(sum.raw));
    if (HWY_LIKELY(lanes == kLanes<T>))
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), rounded);
    _mm256_mask_storeu_epi16(to, static_cast<__mmask16>((1U << lanes) - 1), rounded);
  }
};
#endif

template <class Arithmetic, int kRows, int kColumns>
class Tile {
 public:
  using T = typename Arithmetic::T;

  HWY_INLINE Tile(const Product<T>& product, const Line* rows, const Line* columns)
      : product_(product), rows_(rows), columns_(columns) {}

  HWY_INLINE void compute() {
    start();
    for (std::span<const Step> left = product_.steps; !left.empty();) {
      std::size_t count = left.size();
      if (Lookahead* lookahead = product_.lookahead) {
        count = std::min<std::size_t>(count, lookahead->interval() / (kSums * kUnroll) * kUnroll);
        lookahead->advance(kSums * count);
      }
      accumulate(left.first(count));
      left = left.subspan(count);
    }
    finish();
  }

 private:
  using Vector = hn::Vec<Full<T>>;
  static constexpr int kSums = kRows * kColumns;
  static constexpr int kUnroll = 4;

  template <class Visitor>
  HWY_INLINE void each_sum(Visitor visit) {
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      HWY_UNROLL(8)
      for (int j = 0; j < kColumns; ++j) visit(sums_[i][j], rows_[i], columns_[j]);
    }
  }

  /// The tables are read first, or else the compiler would read them again after every write.
  template <class Element, class Writer>
  HWY_INLINE void each_result(Element* c, Writer write) {
    Line columns[kColumns];
    HWY_UNROLL(8)
    for (int j = 0; j < kColumns; ++j) columns[j] = columns_[j];
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      Element* row = c + rows_[i].to;
      HWY_UNROLL(8)
      for (int j = 0; j < kColumns; ++j) write(sums_[i][j], row + columns[j].to, columns[j].lanes);
    }
  }

  HWY_INLINE void start() {
    if (const T* bias = product_.row_bias) {
      each_sum([&](Vector& sum, const Line& row, const Line&)
                   FALTUNG_INLINE { sum = hn::Set(d_, bias[row.channel]); });
    } else if (const T* biases = product_.column_bias) {
      each_sum([&](Vector& sum, const Line&, const Line& column)
                   FALTUNG_INLINE { sum = hn::LoadU(d_, biases + column.channel); });
    } else {
      each_sum([&](Vector& sum, const Line&, const Line&) FALTUNG_INLINE { sum = hn::Zero(d_); });
    }
  }

  HWY_INLINE void accumulate(std::span<const Step> steps) {
    const T* a[kRows];
    const T* b[kColumns];
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) a[i] = opaque(product_.a + rows_[i].from);
    HWY_UNROLL(8)
    for (int j = 0; j < kColumns; ++j) b[j] = opaque(product_.b + columns_[j].from);

    // A core that two threads share decodes half as much for each, and then the loop's own
    // instructions count. Unrolling every kind of tile would only lengthen the build.
    if constexpr (sizeof(T) == 4 && kLanes<T> > 1 && kSums >= 8) {
      HWY_UNROLL(4)
      for (const Step& step : steps) add_step(a, step.a, b, step.b);
    } else {
      for (const Step& step : steps) add_step(a, step.a, b, step.b);
    }
  }

  /// The shorter side is held in registers, and the longer passes through one.
  HWY_INLINE void add_step(const T* const (&a)[kRows], int64_t in_a, const T* const (&b)[kColumns],
                           int64_t in_b) {
    if constexpr (kColumns <= kRows) {
      Vector held[kColumns];
      HWY_UNROLL(8)
      for (int j = 0; j < kColumns; ++j) held[j] = hn::LoadU(d_, b[j] + in_b);
      HWY_UNROLL(8)
      for (int i = 0; i < kRows; ++i) {
        const Vector passing = hn::Set(d_, a[i][in_a]);
        HWY_UNROLL(8)
        for (int j = 0; j < kColumns; ++j)
          sums_[i][j] = Arithmetic::add(sums_[i][j], passing, held[j]);
      }
    } else {
      Vector held[kRows];
      HWY_UNROLL(8)
      for (int i = 0; i < kRows; ++i) held[i] = hn::Set(d_, a[i][in_a]);
      HWY_UNROLL(8)
      for (int j = 0; j < kColumns; ++j) {
        const Vector passing = read_once(d_, b[j] + in_b);
        HWY_UNROLL(8)
        for (int i = 0; i < kRows; ++i)
          sums_[i][j] = Arithmetic::add(sums_[i][j], passing, held[i]);
      }
    }
  }

  HWY_INLINE void finish() {
    if constexpr (requires { Arithmetic::write_rounded; }) {
      if (BFloat16* c = product_.rounded) {
        return each_result(c, [&](Vector sum, BFloat16* to, int lanes)
                                  FALTUNG_INLINE { Arithmetic::write_rounded(sum, lanes, to); });
      }
    }
    T* c = product_.c;
    bool whole = true;
    HWY_UNROLL(8)
    for (int j = 0; j < kColumns; ++j) whole &= columns_[j].lanes == kLanes<T>;

    if (HWY_UNLIKELY(!whole)) {
      Vector spilled[kSums];
      Vector* next = spilled;
      each_sum([&](Vector& sum, const Line&, const Line&) FALTUNG_INLINE { *next++ = sum; });
      finish_ragged(product_, {rows_, kRows}, {columns_, kColumns}, spilled);
    } else if (product_.add) {
      each_result(c, [&](Vector sum, T* to, int) FALTUNG_INLINE { put<true>(d_, sum, to); });
    } else {
      each_result(c, [&](Vector sum, T* to, int) FALTUNG_INLINE { put<false>(d_, sum, to); });
    }
  }

  static constexpr Full<T> d_{};
  const Product<T>& product_;
  const Line* rows_;
  const Line* columns_;
  Vector sums_[kRows][kColumns];
};

/// Computes kRows rows across all the given columns, in tiles at most kColumns wide.
template <class Arithmetic, int kRows, int kColumns = kTiles.width(kRows)>
HWY_NOINLINE void multiply_strip(const Product<typename Arithmetic::T>& product, const Line* rows,
                                 std::span<const Line> columns) {
  for (; columns.size() >= kColumns; columns = columns.subspan(kColumns)) {
    Tile<Arithmetic, kRows, kColumns>(product, rows, columns.data()).compute();
  }
  if constexpr (kColumns > 1) {
    if (!columns.empty()) multiply_strip<Arithmetic, kRows, kColumns - 1>(product, rows, columns);
  }
}

template <class A, class T = typename A::T>
void multiply(const Product<T>& first) {
  static constexpr std::array kStrips{
      multiply_strip<A, 1>, multiply_strip<A, 2>, multiply_strip<A, 3>, multiply_strip<A, 4>,
      multiply_strip<A, 5>, multiply_strip<A, 6>, multiply_strip<A, 7>, multiply_strip<A, 8>};
  static_assert(kStrips.size() == RegisterTiles::kMaxRows);

  Product<T> product = first;
  const int64_t rows = std::ssize(product.rows);
  const int64_t height = kTiles.height(rows, std::ssize(product.columns));
  for (int64_t n = 0; n < first.batch.count; ++n) {
    product.a = first.a + n * first.batch.a;
    product.b = first.b + n * first.batch.b;
    if (first.c) product.c = first.c + n * first.batch.c;
    if (first.rounded) product.rounded = first.rounded + n * first.batch.c;
    if (first.row_bias) product.row_bias = first.row_bias + n * first.batch.bias;
    if (first.column_bias) product.column_bias = first.column_bias + n * first.batch.bias;
    for (int64_t i = 0; i < rows; i += height) {
      kStrips[std::min(height, rows - i) - 1](product, &product.rows[i], product.columns);
    }
  }
}

PerType<Multiply> target_multiply([[maybe_unused]] bool pairs) {
#if HWY_TARGET == HWY_AVX3
  if (pairs) return {multiply<DotOfPairs>, nullptr};
#endif
  return {multiply<MultiplyAdd<float>>, multiply<MultiplyAdd<double>>};
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_multiply);

template <class T>
Multiply<T> multiply_kernel(bool pairs) {
  return std::get<Multiply<T>>(HWY_DYNAMIC_DISPATCH(target_multiply)(pairs));
}
template Multiply<float> multiply_kernel(bool);
template Multiply<double> multiply_kernel(bool);

}  // namespace faltung::cpu
#endif
