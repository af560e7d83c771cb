// With few taps these loops are bound by memory and the activation, and with many by their loads:
// one for each multiply-add.
#include "backends/cpu/families/causal/kernel.hpp"

#include "backends/cpu/simd/processor.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/families/causal/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

template <class S>
struct Loops {
  using D = Full<S>;
  using V = hn::Vec<D>;
  static constexpr int kBatch = FilterStrip<S>::kBatch;

  /// `finish(z, what is there)` gives what is to be there.
  template <class Finish>
  static HWY_INLINE void each_sum(const FilterStrip<S> strip, const FilterTaps<S>& taps,
                                  const S* windows, S* out, const Finish& finish) {
    const D d;
    const V bias = taps.bias != nullptr ? read(d, taps.bias) : hn::Zero(d);
    for (int64_t first = 0; first < strip.vectors; first += kBatch) {
      V sums[kBatch];
      for (V& sum : sums) sum = bias;
      for (int64_t k = 0; k < strip.taps; ++k) {
        const V weight = read(d, taps.first + k * taps.step);
        const S* const at = opaque(windows + first * strip.step + k * strip.tap_step);
#pragma GCC unroll 8
        for (int i = 0; i < kBatch; ++i)
          sums[i] = hn::MulAdd(weight, read(d, at + i * strip.step), sums[i]);
      }
      HWY_ALIGN S z[kBatch][kLanes<S>];
#pragma GCC unroll 8
      for (int i = 0; i < kBatch; ++i) write(d, sums[i], z[i]);
      for (int i = 0; i < kBatch && first + i < strip.vectors; ++i) {
        S* const place = out + (first + i) * strip.step;
        write(d, finish(read(d, z[i]), place), place);
      }
    }
  }

  static void filter(const FilterStrip<S>& strip, const FilterTaps<S>& taps, const S* windows,
                     S* results) {
    each_sum(strip, taps, windows, results,
             [activation = taps.activation](V z, const S*)
                 FALTUNG_INLINE { return Activations<D>::activate(activation, z); });
  }

  static void slope(const FilterStrip<S>& strip, const FilterTaps<S>& taps, const S* windows,
                    S* gradients) {
    each_sum(strip, taps, windows, gradients,
             [activation = taps.activation](V z, const S* dy)
                 FALTUNG_INLINE { return Activations<D>::gradient(activation, z, read(D(), dy)); });
  }

  /// `term(offset, sum)` adds one vector's terms to the sum.
  template <class Term>
  static HWY_INLINE void add_up(const FilterStrip<S> strip, S* total, const Term& term) {
    const D d;
    V sums[4] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    int64_t i = 0;
    for (; i + 4 < strip.vectors; i += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sums[j] = term((i + j) * strip.step, sums[j]);
    }
    for (; i + 1 < strip.vectors; ++i) sums[0] = term(i * strip.step, sums[0]);
    sums[1] =
        hn::IfThenElse(hn::FirstN(d, strip.last_lanes), term(i * strip.step, sums[1]), sums[1]);
    put<true>(d, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])), total);
  }

  static void correlate(const FilterStrip<S>& strip, const S* windows, const S* gradients,
                        S* sums) {
    for (int64_t k = 0; k < strip.taps; ++k) {
      const S* const x = windows + k * strip.tap_step;
      add_up(strip, sums + k * kLanes<S>, [&](int64_t at, V sum) FALTUNG_INLINE {
        return hn::MulAdd(read(D(), x + at), read(D(), gradients + at), sum);
      });
    }
    add_up(strip, sums + strip.taps * kLanes<S>, [&](int64_t at, V sum) FALTUNG_INLINE {
      return hn::Add(read(D(), gradients + at), sum);
    });
  }
};

PerType<CausalLoops> target_causal_loops() {
  return {{Loops<float>::filter, Loops<float>::slope, Loops<float>::correlate},
          {Loops<double>::filter, Loops<double>::slope, Loops<double>::correlate}};
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_causal_loops);

template <class S>
CausalLoops<S> causal_loops() {
  return std::get<CausalLoops<S>>(HWY_DYNAMIC_DISPATCH(target_causal_loops)());
}
template CausalLoops<float> causal_loops();
template CausalLoops<double> causal_loops();

}  // namespace faltung::cpu
#endif
