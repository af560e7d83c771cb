// Bound by memory. So one loop serves every activation and set of operands, with branches that
// always go the same way. They show only in the cache, and a plain norm has loops without them.
#include "backends/cpu/families/norm/kernel.hpp"

#include <utility>

#include "backends/cpu/simd/processor.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/families/norm/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

/// Reads and writes one vector of each tensor.
template <class T, bool kPlanes, bool kPlain, class D>
class Cursor {
 public:
  using S = Accumulator<T>;
  using V = hn::Vec<D>;
  using enum NormOperand;

  explicit Cursor(const StripWork<S>& work) : work_(work) {}

  int64_t at = 0;
  int64_t column = 0;

  HWY_INLINE std::pair<V, V> distances() const {
    const V distance = centred();
    return {distance, distance};
  }

  HWY_INLINE void apply() const {
    const V value = z(centred());
    store(y, kPlain ? value : Activations<D>::activate(work_.activation, value));
  }

  HWY_INLINE std::pair<V, V> products() const {
    const V distance = has(x) ? centred() : hn::Zero(D());
    const V gradient = dz(distance);
    if (has(dresidual)) store(dresidual, gradient);
    if (has(dx)) store(dx, hn::Mul(gradient, coefficient(work_.scale)));
    return {gradient, distance};
  }

  HWY_INLINE void apply_gradient() const {
    const V distance = centred();
    const V shared = hn::MulAdd(distance, coefficient(work_.slope), coefficient(work_.offset));
    store(dx, hn::MulAdd(dz(distance), coefficient(work_.scale), shared));
  }

 private:
  [[nodiscard]] HWY_INLINE bool has(NormOperand operand) const {
    return kPlain ? operand == x : work_.operands[operand] != nullptr;
  }
  HWY_INLINE V load(NormOperand operand) const {
    return read(D(), static_cast<const T*>(work_.operands[operand]) + at);
  }
  HWY_INLINE void store(NormOperand operand, V values) const {
    write(D(), values, static_cast<T*>(work_.operands[operand]) + at);
  }
  HWY_INLINE V coefficient(const S* array) const {
    return kPlanes ? hn::Set(D(), *array) : read(D(), array + column);
  }

  HWY_INLINE V centred() const { return hn::Sub(load(x), coefficient(work_.mean)); }

  HWY_INLINE V z(V distance) const {
    const V normalised = hn::MulAdd(distance, coefficient(work_.scale), coefficient(work_.shift));
    return has(residual) ? hn::Add(normalised, load(residual)) : normalised;
  }

  HWY_INLINE V dz(V distance) const {
    const V arriving = has(more_dy) ? hn::Add(load(dy), load(more_dy)) : load(dy);
    if (kPlain || !work_.activation) return arriving;
    return Activations<D>::gradient(work_.activation, has(y) ? load(y) : z(distance), arriving);
  }

  const StripWork<S>& work_;
};

template <class T, bool kPlanes, bool kPlain>
class Loops {
 public:
  using S = Accumulator<T>;

  static void sum_distances(const StripWork<S>& work, const Strip& strip) {
    sum(work, strip, [](const auto& cursor) FALTUNG_INLINE { return cursor.distances(); });
  }
  static void apply(const StripWork<S>& work, const Strip& strip) {
    each(work, strip, [](const auto& cursor, auto) FALTUNG_INLINE { cursor.apply(); });
  }
  static void sum_products(const StripWork<S>& work, const Strip& strip) {
    sum(work, strip, [](const auto& cursor) FALTUNG_INLINE { return cursor.products(); });
  }
  static void apply_gradient(const StripWork<S>& work, const Strip& strip) {
    each(work, strip, [](const auto& cursor, auto) FALTUNG_INLINE { cursor.apply_gradient(); });
  }

 private:
  using One = hn::CappedTag<S, 1>;

  /// Visits each row in whole vectors, and then what is left of it lane by lane.
  template <class Visit>
  static HWY_INLINE void each(const StripWork<S>& shared, const Strip strip, const Visit& visit) {
    const StripWork<S> work = shared;  // No store can touch a copy, so it stays in registers.
    Cursor<T, kPlanes, kPlain, Full<S>> wide(work);
    Cursor<T, kPlanes, kPlain, One> narrow(work);
    const int64_t whole = strip.length / kLanes<S> * kLanes<S>;
    for (int64_t row = 0; row < strip.rows; ++row) {
      const int64_t start = strip.first + row * strip.stride;
      for (wide.column = 0; wide.column < whole; wide.column += kLanes<S>) {
        wide.at = start + wide.column;
        visit(wide, Full<S>());
      }
      for (narrow.column = whole; narrow.column < strip.length; ++narrow.column) {
        narrow.at = start + narrow.column;
        visit(narrow, One());
      }
    }
  }

  /// `factors` gives a term of the sums, and what it is multiplied by for the products.
  template <class Factors>
  static HWY_INLINE void sum(const StripWork<S>& work, const Strip& strip, const Factors& factors) {
    if constexpr (kPlanes) {
      sum_all(work, strip, factors);
    } else {
      sum_columns(work, strip, factors);
    }
  }

  template <class Factors>
  static HWY_INLINE void sum_all(const StripWork<S>& work, const Strip& strip,
                                 const Factors& factors) {
    const Full<S> d;
    // Two vectors of each take turns, so that an addition need not wait for the last.
    hn::Vec<Full<S>> sums[2] = {hn::Zero(d), hn::Zero(d)};
    hn::Vec<Full<S>> products[2] = {hn::Zero(d), hn::Zero(d)};
    S lone_sum = 0;
    S lone_product = 0;
    each(work, strip, [&]<class D>(const auto& cursor, D) FALTUNG_INLINE {
      const auto [term, factor] = factors(cursor);
      if constexpr (kLanesOf<D> > 1) {
        sums[0] = std::exchange(sums[1], hn::Add(sums[0], term));
        products[0] = std::exchange(products[1], hn::MulAdd(term, factor, products[0]));
      } else {
        lone_sum += hn::GetLane(term);
        lone_product += hn::GetLane(term) * hn::GetLane(factor);
      }
    });
    *work.sums += lone_sum + hn::GetLane(hn::SumOfLanes(d, hn::Add(sums[0], sums[1])));
    *work.products +=
        lone_product + hn::GetLane(hn::SumOfLanes(d, hn::Add(products[0], products[1])));
  }

  /// A few rows are added up in registers before the columns' sums are touched.
  template <class Factors>
  static HWY_INLINE void sum_columns(const StripWork<S>& work, const Strip strip,
                                     const Factors& factors) {
    constexpr int64_t kRowsAtOnce = 4;
    S* const sums = work.sums;
    S* const products = work.products;
    for (int64_t first = 0; first < strip.rows; first += kRowsAtOnce) {
      const int64_t rows = std::min(kRowsAtOnce, strip.rows - first);
      const Strip top{
          .first = strip.first + first * strip.stride, .rows = 1, .length = strip.length};
      each(work, top, [&](auto cursor, auto d) FALTUNG_INLINE {
        auto sum = read(d, sums + cursor.column);
        auto product = read(d, products + cursor.column);
        for (int64_t row = 0; row < rows; ++row, cursor.at += strip.stride) {
          const auto [term, factor] = factors(cursor);
          sum = hn::Add(sum, term);
          product = hn::MulAdd(term, factor, product);
        }
        write(d, sum, sums + cursor.column);
        write(d, product, products + cursor.column);
      });
    }
  }
};

template <class T, bool kPlanes>
NormLoops<Accumulator<T>> loops_of(bool plain) {
  const auto all = []<class L>(L) -> NormLoops<Accumulator<T>> {
    return {L::sum_distances, L::apply, L::sum_products, L::apply_gradient};
  };
  return plain ? all(Loops<T, kPlanes, true>()) : all(Loops<T, kPlanes, false>());
}

PerType<NormLoops> target_norm_loops(const Norm& norm, bool planes) {
  using enum NormOperand;
  const bool plain = norm.trains() && !norm.activation && !norm.has(residual) &&
                     !norm.has(more_dy) && !norm.has(dresidual);
  PerType<NormLoops> loops{};
  visit_dtype(norm.dtype, [&]<class T>(T) {
    std::get<NormLoops<Accumulator<T>>>(loops) =
        planes ? loops_of<T, true>(plain) : loops_of<T, false>(plain);
  });
  return loops;
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_norm_loops);

template <class S>
NormLoops<S> norm_loops(const Norm& norm, bool planes) {
  return std::get<NormLoops<S>>(HWY_DYNAMIC_DISPATCH(target_norm_loops)(norm, planes));
}
template NormLoops<float> norm_loops(const Norm&, bool);
template NormLoops<double> norm_loops(const Norm&, bool);

}  // namespace faltung::cpu
#endif
