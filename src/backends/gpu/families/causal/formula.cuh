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
    if (position == end && position > 0) select(index + 1);  // Mostly this spares the search.
    if (position < start || position >= end) select(segments_.find(position));
  }

  int index = 0;
  int start = 0;
  int end = 0;

 private:
  Segments segments_;
};

template <class T>
class CausalFormula {
 public:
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
    return arguments_.has_history ? history(segment, position) : 0;
  }

  Sum<T> history(const SegmentCursor& segment, int position) const {
    const int place = position - segment.start + arguments_.taps - 1;
    return read(static_cast<const T*>(pointers_.history) +
                arguments_.history.at(sample_ + segment.index, channel_, place));
  }

  /// The activation's input.
  Sum<T> z(const SegmentCursor& segment, int position) const {
    Sum<T> sum = Epilogue<T>(pointers_, arguments_.epilogue).bias(channel_);
#pragma unroll 4
    for (int k = 0; k < arguments_.taps; ++k)
      sum += weight(k) * input(segment, position + 1 - arguments_.taps + k);
    return sum;
  }

  Sum<T> dy(int position) const {
    return read(static_cast<const T*>(pointers_.y) + arguments_.y.at(sample_, channel_, position));
  }

  template <ActivationKind kActivation>
  Sum<T> dz(const SegmentCursor& segment, int position) const {
    if constexpr (kActivation == ActivationKind::none) return dy(position);
    return activation_gradient<kActivation>(z(segment, position), dy(position),
                                            static_cast<Sum<T>>(arguments_.epilogue.slope));
  }

 private:
  const Pointers& pointers_;
  const CausalArguments& arguments_;
  int sample_;
  int channel_;
};

}  // namespace faltung::gpu::kernels
