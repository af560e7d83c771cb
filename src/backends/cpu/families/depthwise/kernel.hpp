// The two depthwise kernels. Each lane holds a channel, or a column of one channel. Lanes mix only
// within a group of several channels.
//
// Both slide along a chain of positions, and take taps in runs that are spaced like those
// positions, so that one vector read from the source serves every tap of a run. Those vectors are
// the run's stream. The ones that lie in the padding can be left out, so that a source needs no
// padded copy.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "backends/cpu/simd/lookahead.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

/// What a processor's registers hold at once: a sum for each position of a chain, a weight for each
/// tap of a run, and one vector of the stream. Longer is better for both, since each vector that is
/// read then serves more multiplies.
struct SlideLimits {
  static constexpr int kShortRun = 3;
  static constexpr int kLongRun = 7;

  int registers;
  int lanes;

  /// Each length is compiled for each chain, which long runs repay only on wide vectors.
  [[nodiscard]] constexpr int run() const {
    return registers * lanes >= 128 ? kLongRun : kShortRun;
  }
  /// The positions beside a run of this many taps.
  [[nodiscard]] constexpr int chain(int taps) const {
    return std::min(registers - 1 - std::max(taps, kShortRun), 16);
  }
};

/// Taps that lie one source step apart.
struct TapRun {
  static constexpr int kMaxLength = SlideLimits::kLongRun;

  std::int32_t source = 0;  ///< Offset of the first.
  std::int32_t length = 0;
  std::array<std::int32_t, kMaxLength> weights{};
  std::uint32_t padding = 0;  ///< A bit for each vector of the stream that is left out.
};

/// Positions whose sums are held in registers together.
struct Chain {
  int64_t source = 0;
  int64_t target = 0;
  int length = 0;
  std::size_t first_run = 0;  ///< Among those of the slide.
  std::size_t runs = 0;
};

/// Adjacent lanes that form a group. The kernels go over their data once for each.
struct LaneGroups {
  int width = 1;
  int64_t stride = 0;  ///< In the weights or their gradient, from one of those rounds to the next.
};

/// Some rows of a forward or data pass. Each chain goes down all of them, a few vectors at
/// a time, so that what lies under the filter stays in L1.
template <class T>
struct Slide {
  const T* source = nullptr;
  const T* weights = nullptr;
  const T* bias = nullptr;
  T* target = nullptr;
  std::span<const Chain> chains;
  std::span<const TapRun> runs;
  std::span<const Step> filter_rows;  ///< Offsets into the source and the weights.
  int64_t source_step = 0;
  int64_t target_step = 0;
  int64_t rows = 0;
  int64_t source_row = 0;  ///< From one row to the next, as is the next.
  int64_t target_row = 0;
  /// Lanes in all. A last vector that they do not fill steps back, which only suits a plain write.
  int64_t elements = 0;
  LaneGroups groups;    ///< Each round applies one of the weights' diagonals.
  bool planar = false;  ///< Every vector has the same weights and bias.
  bool add = false;
  Lookahead* lookahead = nullptr;
};

/// A patch of the weight gradient: a few filter rows by one run of taps, summed over some rows of
/// y.
template <class T>
struct Correlation {
  static constexpr int kMaxSums = 12;
  static constexpr int kMaxFilterRows = 3;

  const T* x = nullptr;
  const T* y = nullptr;
  T* sums = nullptr;                  ///< Added to.
  std::span<const Step> rows;         ///< Offsets into x and y.
  std::span<const Step> filter_rows;  ///< Offsets into x and the sums.
  int taps = 0;
  int64_t length = 0;  ///< Positions in a row.
  /// The vectors of a row's stream before `begin`, and from `end` on, are left out.
  int64_t begin = 0;
  int64_t end = kMaxSize;
  int64_t x_step = 0;
  int64_t y_step = 0;
  int64_t sums_step = 0;
  Lookahead* lookahead = nullptr;
};

template <class T>
struct SlideKernels {
  void (*slide)(const Slide<T>&);
  /// Takes the vectors of adjacent channels one at a time, so that the patches share it in the
  /// cache. A last one that the `elements` do not fill steps back, and leaves out the lanes that it
  /// repeats. Each round of the `groups` spreads one channel of y over its group.
  void (*correlate)(std::span<const Correlation<T>> patches, int64_t elements, LaneGroups groups);
};

template <class T>
SlideKernels<T> slide_kernels();

}  // namespace faltung::cpu
