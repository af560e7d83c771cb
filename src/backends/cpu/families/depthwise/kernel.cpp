// The depthwise kernels. With runs of three taps or more they read at most one vector for every two
// multiplies, so the multipliers bound them.
#include "backends/cpu/families/depthwise/kernel.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/families/depthwise/kernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

template <class T>
constexpr SlideLimits kLimits{kRegisters, kLanes<T>};
/// Positions of y that the weight pass holds at once beside so many sums: along a row, and at most
/// in a strip.
template <int kSums>
constexpr int kAlongFor = std::min(kRegisters - 1 - kSums, 6);
template <int kSums>
constexpr int kWidestFor = std::clamp(kRegisters - 1 - kSums, 4, 7);

/// For each lane, the lane of its group that it takes its value from.
template <class T>
class Shuffle {
 public:
  /// No solver offers groups of f64, so they need no code.
  static constexpr bool kExists = sizeof(T) == 4 && kLanes<T> > 1;

  /// `source_of` maps a lane's place in its group to the other's.
  template <class Source>
  Shuffle(int width, Source source_of) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      lanes_[lane] = (lane & -width) + (source_of(lane) & (width - 1));
    }
  }

  template <int kCount>
  HWY_INLINE void apply(hn::Vec<Full<T>> (&vectors)[kCount]) const {
    if constexpr (kExists) {
      const auto indices = hn::SetTableIndices(Full<T>(), lanes_.data());
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) vectors[i] = hn::TableLookupLanes(vectors[i], indices);
    }
  }

 private:
  std::array<std::int32_t, kLanes<T>> lanes_;
};

/// sums[i] += factors[j] * stream[(i + j) * step], reading each vector of the stream once, unless
/// its bit is set in `padding`.
template <class T, int kSums, int kFactors, class Vector = hn::Vec<Full<T>>>
HWY_INLINE void slide_over(const T* stream, int64_t step, std::uint32_t padding,
                           const Vector (&factors)[kFactors], Vector (&sums)[kSums]) {
  const Full<T> d;
  // An x86 load adds one, two or three steps for nothing, so the pointer moves only once in four.
  const auto* bytes = reinterpret_cast<const std::byte*>(stream);
  const int64_t one = opaque(step * int64_t{sizeof(T)});
  const int64_t three = opaque(3 * one);
  HWY_UNROLL(32)
  for (int at = 0; at < kSums + kFactors - 1; ++at) {
    if (at > 0 && at % 4 == 0) bytes = opaque(bytes + 4 * one);
    if (HWY_LIKELY((padding >> at & 1) == 0)) {
      const auto* place = reinterpret_cast<const T*>(bytes + (at % 4 == 3 ? three : at % 4 * one));
      const Vector values = kFactors > 1 ? read_once(d, place) : read(d, place);
      HWY_UNROLL(8)
      for (int j = 0; j < kFactors; ++j) {
        const int i = at - j;
        if (i >= 0 && i < kSums) sums[i] = hn::MulAdd(values, factors[j], sums[i]);
      }
    }
  }
}

template <class T, int kTaps, int kLength>
HWY_INLINE void apply_run(const TapRun& run, const T* source, int64_t step, const T* weights,
                          hn::Vec<Full<T>> (&sums)[kLength]) {
  hn::Vec<Full<T>> taps[kTaps];
  HWY_UNROLL(8)
  for (int j = 0; j < kTaps; ++j) taps[j] = read(Full<T>(), weights + run.weights[j]);
  // The tests for padding take up to a tenth of the time, which in f32 is worth a second copy.
  if (sizeof(T) == 4 && kLanes<T> > 1 && run.padding == 0) {
    return slide_over(source + run.source, step, 0, taps, sums);
  }
  slide_over(source + run.source, step, run.padding, taps, sums);
}

/// The lengths are tested in the order given, so the commonest go first.
template <class T, int kTaps, int... kOthers, int kLength>
HWY_INLINE void apply_any_run(const TapRun& run, const T* source, int64_t step, const T* weights,
                              hn::Vec<Full<T>> (&sums)[kLength]) {
  if constexpr (kTaps <= kLimits<T>.run() && kLength <= kLimits<T>.chain(kTaps)) {
    if (sizeof...(kOthers) == 0 || run.length == kTaps)
      return apply_run<T, kTaps>(run, source, step, weights, sums);
  }
  if constexpr (sizeof...(kOthers) > 0)
    apply_any_run<T, kOthers...>(run, source, step, weights, sums);
}

/// With `fetches`, it advances the lookahead at each row of the filter.
template <class T, int kLength>
HWY_INLINE void apply_filter(const Slide<T>& slide, std::span<const TapRun> runs, const T* source,
                             const T* weights, bool fetches, hn::Vec<Full<T>> (&sums)[kLength]) {
  for (const Step row : slide.filter_rows) {
    if (fetches) slide.lookahead->advance(kLength * std::ssize(runs));
    for (const TapRun& run : runs) {
      apply_any_run<T, 3, 7, 5, 6, 4, 2, 1>(run, source + row.a, slide.source_step, weights + row.b,
                                            sums);
    }
  }
}

template <bool kAdd, class T, int kLength>
HWY_INLINE void put_chain(const hn::Vec<Full<T>> (&sums)[kLength], T* target, int64_t step) {
  HWY_UNROLL(16)
  for (int i = 0; i < kLength; ++i, target = opaque(target + step)) {
    put<kAdd>(Full<T>(), sums[i], target);
  }
}

template <class T, int kLength>
HWY_NOINLINE void slide_chain(const Slide<T>& slide, const Chain& chain,
                              const Shuffle<T>& move_on) {
  // Vectors that share cache lines go down the rows together.
  constexpr int64_t kTogether = 2 * kLineBytes / sizeof(T);
  const Full<T> d;
  const std::span<const TapRun> runs = slide.runs.subspan(chain.first_run, chain.runs);
  const bool has_rounds = Shuffle<T>::kExists && slide.groups.width > 1;
  const auto compute = [&](int64_t row, int64_t first) FALTUNG_INLINE {
    const int64_t c = slide.planar ? 0 : first;
    hn::Vec<Full<T>> sums[kLength];
    const auto bias = slide.bias ? read(d, slide.bias + c) : hn::Zero(d);
    HWY_UNROLL(16)
    for (int i = 0; i < kLength; ++i) sums[i] = bias;
    const T* source = slide.source + chain.source + row * slide.source_row + first;
    const T* weights = slide.weights + c;
    for (int left = slide.groups.width;; weights += slide.groups.stride) {
      // Memory is quickest in small requests, and a round's share is small enough.
      apply_filter(slide, runs, source, weights, !has_rounds, sums);
      if (HWY_LIKELY(!has_rounds)) break;
      slide.lookahead->advance(kLength * std::ssize(slide.filter_rows) * std::ssize(runs));
      move_on.apply(sums);
      if (--left == 0) break;
    }
    T* target = slide.target + chain.target + row * slide.target_row + first;
    if (slide.add) {
      put_chain<true>(sums, target, slide.target_step);
    } else {
      put_chain<false>(sums, target, slide.target_step);
    }
  };
  for (int64_t begin = 0; begin < slide.elements; begin += kTogether) {
    const int64_t end = std::min(begin + kTogether, slide.elements);
    for (int64_t row = 0; row < slide.rows; ++row) {
      for (int64_t next = begin; next < end; next += kLanes<T>) {
        compute(row, std::min(next, slide.elements - kLanes<T>));
      }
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
      chain_kernels<T>(std::make_integer_sequence<int, kLimits<T>.chain(1)>());
  const Shuffle<T> move_on(slide.groups.width, [](int lane) { return lane + 1; });
  for (const Chain& chain : slide.chains) kKernels[chain.length - 1](slide, chain, move_on);
}

/// One vector of channels in the weight pass, and one round of its groups.
template <class T>
struct Round {
  int64_t channel = 0;
  int64_t repeated = 0;                ///< Its first lanes, which the vector before it has served.
  int64_t sums = 0;                    ///< Their offset.
  const Shuffle<T>* spread = nullptr;  ///< For y, unless each group has one channel.
};

/// Adds the terms of kPositions positions of y. Here y is the factor, and the taps are the sums.
template <int kPositions, class T, int kRows, int kTaps>
HWY_INLINE void correlate_positions(const Correlation<T>& patch, const T* x, const T* y,
                                    const Shuffle<T>* spread, std::uint32_t padding,
                                    hn::Vec<Full<T>> (&sums)[kRows][kTaps]) {
  hn::Vec<Full<T>> factors[kPositions];
  HWY_UNROLL(8)
  for (int j = 0; j < kPositions; ++j) factors[j] = read(Full<T>(), y + j * patch.y_step);
  if (spread != nullptr) spread->apply(factors);
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) {
    slide_over(x + patch.filter_rows[row].a, patch.x_step, padding, factors, sums[row]);
  }
}

/// Goes along each row in turn, over a multiple of kAlong positions that meet no padding.
template <class T, int kRows, int kTaps>
HWY_INLINE void correlate_along(const Correlation<T>& patch, Round<T> round, int64_t first,
                                int64_t last, hn::Vec<Full<T>> (&sums)[kRows][kTaps]) {
  constexpr int kAlong = kAlongFor<kRows * kTaps>;
  constexpr int64_t kPositionsBetweenFetches = 20 / kAlong * kAlong;
  for (const Step row : patch.rows) {
    const T* x = patch.x + row.a + round.channel;
    const T* y = patch.y + row.b + round.channel;
    for (int64_t j = first; j < last;) {
      const int64_t end = std::min(j + kPositionsBetweenFetches, last);
      patch.lookahead->advance((end - j) * kRows * kTaps);
      for (; j < end; j += kAlong) {
        correlate_positions<kAlong>(patch, x + j * patch.x_step, y + j * patch.y_step, round.spread,
                                    0, sums);
      }
    }
  }
}

/// Goes down the rows with a strip of positions, which meet the same padding in each. Gives the
/// position after them.
template <int kPositions, class T, int kRows, int kTaps>
HWY_INLINE int64_t correlate_down(const Correlation<T>& patch, Round<T> round, int64_t first,
                                  hn::Vec<Full<T>> (&sums)[kRows][kTaps]) {
  const auto bits_from = [&](int64_t at) {
    return ~0U << std::clamp<int64_t>(at - first, 0, kPositions + kTaps - 1);
  };
  const std::uint32_t padding = ~bits_from(patch.begin) | bits_from(patch.end);
  const T* x = patch.x + first * patch.x_step + round.channel;
  const T* y = patch.y + first * patch.y_step + round.channel;
  patch.lookahead->advance(std::ssize(patch.rows) * kPositions * kRows * kTaps);
  for (const Step row : patch.rows) {
    correlate_positions<kPositions>(patch, x + row.a, y + row.b, round.spread, padding, sums);
  }
  return first + kPositions;
}

/// Borders and short rows are taken in strips.
template <class T, int kRows, int kTaps>
HWY_NOINLINE void correlate_patch(const Correlation<T>& patch, const Round<T>& round) {
  constexpr int64_t kShortestRow = 15;
  constexpr int kAlong = kAlongFor<kRows * kTaps>;
  constexpr int kWidestStrip = kWidestFor<kRows * kTaps>;
  const Full<T> d;
  hn::Vec<Full<T>> sums[kRows][kTaps];
  HWY_UNROLL(16)
  for (int i = 0; i < kRows * kTaps; ++i) sums[i / kTaps][i % kTaps] = hn::Zero(d);

  const int64_t clear_end = std::min(patch.length, patch.end - (kTaps - 1));
  for (int64_t j = 0; j < patch.length;) {
    const int64_t left = patch.length - j;
    if (j >= patch.begin && clear_end - j >= kShortestRow) {
      const int64_t last = clear_end - (clear_end - j) % kAlong;
      correlate_along(patch, round, j, last, sums);
      j = last;
    } else if (kWidestStrip > 4 && (left == kWidestStrip || left >= kWidestStrip + 3)) {
      j = correlate_down<kWidestStrip>(patch, round, j, sums);
    } else if (left >= 4 && left % 3 != 0) {
      j = correlate_down<4>(patch, round, j, sums);
    } else if (left >= 3) {
      j = correlate_down<3>(patch, round, j, sums);
    } else {
      j = correlate_down<1>(patch, round, j, sums);
    }
  }

  const auto is_repeated = hn::FirstN(d, round.repeated);
  HWY_UNROLL(16)
  for (int i = 0; i < kRows * kTaps; ++i) {
    T* total =
        patch.sums + patch.filter_rows[i / kTaps].b + i % kTaps * patch.sums_step + round.sums;
    put<true>(d, hn::IfThenZeroElse(is_repeated, sums[i / kTaps][i % kTaps]), total);
  }
}

template <class T, int kRows, int... kIndices>
constexpr auto patch_kernels(std::integer_sequence<int, kIndices...> /*taps*/) {
  using Kernel = void (*)(const Correlation<T>&, const Round<T>&);
  return std::array<Kernel, Correlation<T>::kMaxSums>{correlate_patch<T, kRows, kIndices + 1>...};
}

template <class T, int kRows>
constexpr auto kPatchKernels =
    patch_kernels<T, kRows>(std::make_integer_sequence<int, Correlation<T>::kMaxSums / kRows>());

template <class T>
void correlate(std::span<const Correlation<T>> patches, int64_t elements, LaneGroups groups) {
  static constexpr std::array kKernels{kPatchKernels<T, 1>, kPatchKernels<T, 2>,
                                       kPatchKernels<T, 3>};
  static_assert(kKernels.size() == Correlation<T>::kMaxFilterRows);
  for (int64_t next = 0; next < elements; next += kLanes<T>) {
    const int64_t c = std::min(next, elements - kLanes<T>);
    for (int k = 0; k < groups.width; ++k) {
      const Shuffle<T> spread(groups.width, [k](int /*lane*/) { return k; });
      const Round<T> round{.channel = c,
                           .repeated = next - c,
                           .sums = c + k * groups.stride,
                           .spread = groups.width > 1 ? &spread : nullptr};
      for (const Correlation<T>& patch : patches) {
        kKernels[patch.filter_rows.size() - 1][patch.taps - 1](patch, round);
      }
    }
  }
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
