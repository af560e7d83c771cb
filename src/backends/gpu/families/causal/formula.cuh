// One channel of a causal depthwise filter by the formula, one product at a time. It serves the
// runs that meet a boundary, and the history's gradient.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/causal/config.hpp"
#include "backends/sequence_map.hpp"

namespace faltung::gpu::kernels {

/// The segment that a thread has looked at last.
class SegmentCursor {
 public:
  SegmentCursor(const Pointers& pointers, const CausalArguments& arguments)
      : segments_{static_cast<const int*>(pointers.segments), arguments.segments,
                  arguments.length} {}

  void select(int segment) {
    index = segment;
    start = static_cast<int>(segments_.start(segment));
    end = static_cast<int>(segments_.start(segment + 1));
  }
  /// Afterwards `start <= position < end`, whatever the offsets hold.
  void seek(int position) {
    if (position < start || position >= end) select(segments_.find(position));
  }

  int index = 0;
  int start = 0;
  int end = 0;

 private:
  Segments segments_;
};

template <class T, CausalConfig kConfig>
class CausalFormula {
 public:
  static constexpr int kPad = kConfig.taps - 1;

  CausalFormula(const Pointers& pointers, const CausalArguments& arguments, int sample, int channel)
      : pointers_(pointers), arguments_(arguments), sample_(sample), channel_(channel) {}

  Sum<T> weight(int tap) const {
    return read(static_cast<const T*>(pointers_.w) + arguments_.w.at(0, channel_, tap));
  }

  /// What a segment's windows find at a position.
  Sum<T> input(const SegmentCursor& segment, int position) const {
    if (position >= segment.start) {
      return read(static_cast<const T*>(pointers_.x) +
                  arguments_.x.at(sample_, channel_, position));
    }
    if (!arguments_.has_history) return 0;
    return read(
        static_cast<const T*>(pointers_.history) +
        arguments_.history.at(sample_ + segment.index, channel_, position - segment.start + kPad));
  }

  /// The activation's input.
  Sum<T> z(const SegmentCursor& segment, int position) const {
    Sum<T> sum = Epilogue<T>(pointers_, arguments_.epilogue).bias(channel_);
#pragma unroll 4
    for (int k = 0; k <= kPad; ++k) sum += weight(k) * input(segment, position - kPad + k);
    return sum;
  }

  Sum<T> dz(const SegmentCursor& segment, int position) const {
    const Sum<T> dy =
        read(static_cast<const T*>(pointers_.y) + arguments_.y.at(sample_, channel_, position));
    if constexpr (kConfig.activation == ActivationKind::none) return dy;
    return activation_gradient<kConfig.activation>(z(segment, position), dy,
                                                   static_cast<Sum<T>>(arguments_.epilogue.slope));
  }

 private:
  const Pointers& pointers_;
  const CausalArguments& arguments_;
  int sample_;
  int channel_;
};

}  // namespace faltung::gpu::kernels
