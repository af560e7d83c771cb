// The moments of a convolution's result. Its kernel takes the place of a norm's first phase: it
// keeps running moments of what it stores, and leaves them as partials. A second kernel merges
// those.
#pragma once

#include "backends/gpu/families/norm/merge.cuh"

namespace faltung::gpu::kernels {

/// One thread's, for a few channels that all get their values together.
template <class T, int kChannels>
class RunningMoments {
 public:
  /// Welford's update, which stays accurate however far the mean is from zero.
  template <class Values>
  void add(const Values& values) {
    const Sum<T> share = quick_inverse(++count_);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const Sum<T> distance = values[c] - means_[c];
      means_[c] += distance * share;
      squares_[c] += distance * (values[c] - means_[c]);
    }
  }

  /// The same for those of a batch that have a bit in `mask`, with no branch. It is accurate only
  /// if the means are near the values, so `guess` must come first.
  template <class Values, int kCount>
  void add(const Values (&batch)[kCount], unsigned mask) {
    count_ += __popc(mask & ((1U << kCount) - 1));
    const Sum<T> share = count_ > 0 ? quick_inverse(count_) : 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      Sum<T> sum = 0;
      Sum<T> squares = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Sum<T> distance = (mask >> i & 1) != 0 ? batch[i][c] - means_[c] : 0;
        sum += distance;
        squares += distance * distance;
      }
      means_[c] += sum * share;
      squares_[c] += squares - sum * (sum * share);
    }
  }

  /// While nothing has been added, any of the channels' values stand for their means.
  template <class Values>
  void guess(const Values& values) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) means_[c] = count_ > 0 ? means_[c] : values[c];
  }

  Moments<Sum<T>> of(int channel) const { return {count_, means_[channel], squares_[channel]}; }

 private:
  Sum<T> count_ = 0;
  Sum<T> means_[kChannels] = {};
  Sum<T> squares_[kChannels] = {};
};

/// A kernel writes each channel's partial in each of its Program::moment_parts, even an empty one.
template <class T>
Moments<Sum<T>>& moments_partial(const Pointers& pointers, Long channels, int part, int channel) {
  return static_cast<Moments<Sum<T>>*>(pointers.partial_moments)[part * channels + channel];
}

/// The result's channels, as merge_sets takes them.
template <class T>
struct ResultSets {
  const Pointers& pointers;
  const SetLayout& layout;

  template <class Partial>
  Partial partial_of_set(int channel, int part) const {
    return moments_partial<T>(pointers, layout.channels, part, channel);
  }
  void finish(int channel, const Moments<Sum<T>>& total) const {
    auto* const moments = static_cast<Sum<T>*>(pointers.moments);
    moments[channel] = total.mean;
    moments[layout.channels + channel] = total.variance(static_cast<Sum<T>>(layout.set_size));
  }
};

template <class T>
void merge_moments(const Pointers& pointers, const MergeArguments& arguments) {
  merge_sets<Moments<Sum<T>>>(ResultSets<T>{pointers, arguments.sets}, arguments);
}

}  // namespace faltung::gpu::kernels
