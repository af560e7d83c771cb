// The depthwise kernels. With runs of three taps they read one vector for every two multiplies, so
// the multipliers bound them.
#include "backends/cpu/simd/slide.hpp"

#include <algorithm>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/slide.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

/// sums[i] += factors[j] * stream[(i + j) * step], reading each vector of the stream once.
template <class T, int kSums, int kFactors, class Vector = hn::Vec<Full<T>>>
HWY_INLINE void slide_over(const T* stream, int64_t step, const Vector (&factors)[kFactors],
                           Vector (&sums)[kSums]) {
  const Full<T> d;
  HWY_UNROLL(16)
  for (int at = 0; at < kSums + kFactors - 1; ++at) {
    const Vector values = kFactors > 1 ? read_once(d, stream) : read(d, stream);
    HWY_UNROLL(4)
    for (int j = 0; j < kFactors; ++j) {
      const int i = at - j;
      if (i >= 0 && i < kSums) sums[i] = hn::MulAdd(values, factors[j], sums[i]);
    }
    if (at < kSums + kFactors - 2) stream = opaque(stream + step);
  }
}

template <class T, int kTaps, int kLength>
HWY_INLINE void apply_run(const TapRun& run, const T* source, int64_t step, const T* weights,
                          hn::Vec<Full<T>> (&sums)[kLength]) {
  hn::Vec<Full<T>> taps[kTaps];
  HWY_UNROLL(4)
  for (int j = 0; j < kTaps; ++j) taps[j] = read(Full<T>(), weights + run.weights[j]);
  slide_over(source + run.source, step, taps, sums);
}

template <class T, int kLength>
HWY_NOINLINE void slide_chain(const Slide<T>& slide, const Chain& chain) {
  const Full<T> d;
  for (int64_t c = 0; c < slide.vectors * kLanes<T>; c += kLanes<T>) {
    slide.lookahead->advance(kLength * std::ssize(slide.filter_rows) * std::ssize(chain.runs));
    hn::Vec<Full<T>> sums[kLength];
    const auto bias = slide.bias ? read(d, slide.bias + c) : hn::Zero(d);
    HWY_UNROLL(16)
    for (int i = 0; i < kLength; ++i) sums[i] = bias;

    for (const Step row : slide.filter_rows) {
      const T* source = slide.source + chain.source + c + row.a;
      const T* weights = slide.weights + c + row.b;
      for (const TapRun& run : chain.runs) {
        if (HWY_LIKELY(run.length == 3)) {
          apply_run<T, 3>(run, source, slide.source_step, weights, sums);
        } else if (run.length == 2) {
          apply_run<T, 2>(run, source, slide.source_step, weights, sums);
        } else {
          apply_run<T, 1>(run, source, slide.source_step, weights, sums);
        }
      }
    }

    T* target = slide.target + chain.target + c;
    const int64_t step = slide.target_step;
    if (slide.add) {
      HWY_UNROLL(16)
      for (int i = 0; i < kLength; ++i) put<true>(d, sums[i], target + i * step);
    } else {
      HWY_UNROLL(16)
      for (int i = 0; i < kLength; ++i) put<false>(d, sums[i], target + i * step);
    }
  }
}

template <class T, int... kIndices>
constexpr auto chain_kernels(std::integer_sequence<int, kIndices...> /*lengths*/) {
  return std::array{slide_chain<T, kIndices + 1>...};
}

template <class T>
void slide(const Slide<T>& slide) {
  static constexpr auto kKernels =
      chain_kernels<T>(std::make_integer_sequence<int, Chain::kMaxLength>());
  for (const Chain& chain : slide.chains) kKernels[chain.length - 1](slide, chain);
}

/// Adds the terms of kPositions positions of y. Here y is the factor, and the taps are the sums.
template <class T, int kPositions, int kRows, int kTaps>
HWY_INLINE void correlate_positions(const Correlation<T>& patch, const T* x, const T* y,
                                    hn::Vec<Full<T>> (&sums)[kRows][kTaps]) {
  hn::Vec<Full<T>> factors[kPositions];
  HWY_UNROLL(4)
  for (int j = 0; j < kPositions; ++j) factors[j] = read(Full<T>(), y + j * patch.y_step);
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) {
    slide_over(x + patch.filter_rows[row].a, patch.x_step, factors, sums[row]);
  }
}

template <class T, int kRows, int kTaps>
HWY_NOINLINE void correlate_patch(const Correlation<T>& patch) {
  const Full<T> d;
  for (int64_t c = 0; c < patch.vectors * kLanes<T>; c += kLanes<T>) {
    hn::Vec<Full<T>> sums[kRows][kTaps];
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kTaps; ++i) sums[i / kTaps][i % kTaps] = hn::Zero(d);

    for (const Step row : patch.rows) {
      const T* x = patch.x + row.a + c;
      const T* y = patch.y + row.b + c;
      int64_t j = 0;
      while (j + 3 <= patch.length) {
        const int64_t end = std::min(j + 18, patch.length);
        patch.lookahead->advance((end - j) * kRows * kTaps);
        for (; j + 3 <= end; j += 3) {
          correlate_positions<T, 3>(patch, x + j * patch.x_step, y + j * patch.y_step, sums);
        }
      }
      for (; j < patch.length; ++j) {
        correlate_positions<T, 1>(patch, x + j * patch.x_step, y + j * patch.y_step, sums);
      }
    }

    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kTaps; ++i) {
      T* total = patch.sums + patch.filter_rows[i / kTaps].b + i % kTaps * patch.sums_step + c;
      put<true>(d, sums[i / kTaps][i % kTaps], total);
    }
  }
}

template <class T, int kRows, int... kIndices>
void correlate_rows(const Correlation<T>& patch, std::integer_sequence<int, kIndices...> /*taps*/) {
  static constexpr std::array kKernels{correlate_patch<T, kRows, kIndices + 1>...};
  kKernels[patch.taps - 1](patch);
}

template <class T, int kRows = Correlation<T>::kMaxFilterRows>
void correlate(const Correlation<T>& patch) {
  if constexpr (kRows > 1) {
    if (patch.filter_rows.size() < kRows) return correlate<T, kRows - 1>(patch);
  }
  constexpr int kMaxTaps = Correlation<T>::kMaxSums / kRows;
  correlate_rows<T, kRows>(patch, std::make_integer_sequence<int, kMaxTaps>());
}

PerType<SlideKernels> target_slides() {
  return {{slide<float>, correlate<float>}, {slide<double>, correlate<double>}};
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_slides);

template <class T>
SlideKernels<T> slide_kernels() {
  return std::get<SlideKernels<T>>(HWY_DYNAMIC_DISPATCH(target_slides)());
}
template SlideKernels<float> slide_kernels();
template SlideKernels<double> slide_kernels();

}  // namespace faltung::cpu
#endif
