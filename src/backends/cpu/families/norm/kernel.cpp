// Bound by memory. So one loop serves every activation and set of operands, and its branches, which
// always go the same way, cost nothing.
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
template <class T, bool kPlanes, class D>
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
    store(y, Activations<D>::activate(work_.activation, z(centred())));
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
    return work_.operands[operand] != nullptr;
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
    if (!work_.activation) return arriving;
    return Activations<D>::gradient(work_.activation, has(y) ? load(y) : z(distance), arriving);
  }

  const StripWork<S>& work_;
};

template <class T, bool kPlanes>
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
    Cursor<T, kPlanes, Full<S>> wide(work);
    Cursor<T, kPlanes, One> narrow(work);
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
    const Full<S> d;
    // In planes two vectors of each take turns, so that an addition need not wait for the last.
    hn::Vec<Full<S>> sums[2] = {hn::Zero(d), hn::Zero(d)};
    hn::Vec<Full<S>> products[2] = {hn::Zero(d), hn::Zero(d)};
    S* const sums_array = work.sums;
    S* const products_array = work.products;
    each(work, strip, [&]<class D>(const auto& cursor, D tag) FALTUNG_INLINE {
      const auto [term, factor] = factors(cursor);
      if constexpr (kPlanes && kLanesOf<D> > 1) {
        sums[0] = std::exchange(sums[1], hn::Add(sums[0], term));
        products[0] = std::exchange(products[1], hn::MulAdd(term, factor, products[0]));
      } else {
        const int64_t column = kPlanes ? 0 : cursor.column;
        put<true>(tag, term, sums_array + column);
        put<true>(tag, hn::Mul(term, factor), products_array + column);
      }
    });
    if constexpr (kPlanes) {
      *sums_array += hn::GetLane(hn::SumOfLanes(d, hn::Add(sums[0], sums[1])));
      *products_array += hn::GetLane(hn::SumOfLanes(d, hn::Add(products[0], products[1])));
    }
  }
};

template <class L>
NormLoops<typename L::S> loops_of() {
  return {L::sum_distances, L::apply, L::sum_products, L::apply_gradient};
}

PerType<NormLoops> target_norm_loops(DType dtype, bool planes) {
  PerType<NormLoops> loops{};
  visit_dtype(dtype, [&]<class T>(T) {
    std::get<NormLoops<Accumulator<T>>>(loops) =
        planes ? loops_of<Loops<T, true>>() : loops_of<Loops<T, false>>();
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
NormLoops<S> norm_loops(DType dtype, bool planes) {
  return std::get<NormLoops<S>>(HWY_DYNAMIC_DISPATCH(target_norm_loops)(dtype, planes));
}
template NormLoops<float> norm_loops(DType, bool);
template NormLoops<double> norm_loops(DType, bool);

}  // namespace faltung::cpu
#endif
