// The sums that a convolution works out for the norms beside it: the moments of its result, and in
// the data pass the gradient of its affine. Its kernel takes the place of a norm's first phase. It
// keeps running sums of what it stores, and leaves them as partials. A second kernel merges those.
#pragma once

#include "backends/gpu/device/prologue.cuh"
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

/// A prologue that also sums its affine's gradient.
template <class T, int kChannels>
class SummingPrologue : public Prologue<T, kChannels> {
 public:
  using Prologue<T, kChannels>::Prologue;

  /// Returns `gradient`. An element that lies outside x `counts` for nothing.
  Sum<T> take_back(int i, Sum<T> x, Sum<T> arriving, bool counts = true) {
    const Sum<T> gradient = this->gradient(i, x, arriving);
    if (counts) sums_[i].merge({gradient, gradient * x});
    return gradient;
  }

  /// The same for a channel that is known only at run time.
  Sum<T> take_back_any(int channel, Sum<T> x, Sum<T> arriving) {
    Sum<T> gradient = 0;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const Sum<T> own = take_back(i, x, arriving, i == channel);
      gradient = i == channel ? own : gradient;
    }
    return gradient;
  }

  Products<Sum<T>> of(int i) const { return sums_[i]; }

 private:
  Products<Sum<T>> sums_[kChannels];
};

/// A kernel writes each channel's partial in each of its Program::parts, even an empty one. The
/// parts of a slice follow each other.
template <class Partial>
Partial& layer_partial(const Pointers& pointers, Long channels, int part, int channel) {
  return static_cast<Partial*>(pointers.partials)[part * channels + channel];
}

/// The columns of the moments or of daffine, as merge_sets takes them.
template <class T>
struct LayerSets {
  const Pointers& pointers;
  const SetLayout& layout;

  template <class Partial>
  Partial partial_of_set(int set, int part) const {
    const auto channels = static_cast<int>(layout.channels);
    return layer_partial<Partial>(pointers, channels, set / channels * layout.parts + part,
                                  set % channels);
  }
  void finish(int set, const Moments<Sum<T>>& total) const {
    put(pointers.moments, set, total.mean, total.variance(static_cast<Sum<T>>(layout.set_size)));
  }
  void finish(int set, const Products<Sum<T>>& total) const {
    put(pointers.daffine, set, total.product, total.gradient);
  }

 private:
  void put(void* rows, int set, Sum<T> upper, Sum<T> lower) const {
    static_cast<Sum<T>*>(rows)[set] = upper;
    static_cast<Sum<T>*>(rows)[layout.sets + set] = lower;
  }
};

template <class T, bool kBackward>
void layer_merge(const Pointers& pointers, const MergeArguments& arguments) {
  merge_sets<PartialOf<T, kBackward>>(LayerSets<T>{pointers, arguments.sets}, arguments);
}

}  // namespace faltung::gpu::kernels
