// Channels-last causal filters of a few taps, which are bound by memory.
//
// A thread has a pack of channels, and walks along a stretch of one sample. Its registers hold the
// window, and backward the sums of dw and of the dx that are still open, so threads share nothing:
//
//   dz[t] = dy[t] * slope(z[t]),   dw[k] += dz[t] * x[t - pad + k],   dx[t - pad + k] += w[k] *
//   dz[t]
//
// That completes dx[t - pad], so the backward walk goes `pad` positions past its stretch.
#pragma once

#include "backends/gpu/families/causal/formula.cuh"

namespace faltung::gpu::kernels {

template <class T, CausalConfig kConfig>
class CausalWalker {
 public:
  CausalWalker(const Pointers& pointers, const CausalArguments& arguments, int sample, int channel)
      : pointers_(pointers), arguments_(arguments), sample_(sample), channel_(channel) {
#pragma unroll
    for (int v = 0; v < kPack; ++v) {
      bias_[v] = epilogue_.bias(channel + v);
#pragma unroll
      for (int k = 0; k < kTaps; ++k)
        w_[k][v] = kIsForward || kIsFused || kConfig.data ? formula(v).weight(k) : 0;
    }
  }

  /// The positions from `begin` to `end`, which lie in the segment.
  void walk(const SegmentCursor& segment, int begin, int end) {
    start_window(segment, begin);
    const int lag = kConfig.data ? kPad : 0;
    const Bounds bounds{begin, end, min(end + lag, segment.end)};
    for (int t = begin; t < end + lag; t += kRun) {
      // Ahead of the branch, so that the compiler starts all the loads before it uses one.
      Channels x[kRun] = {};
      Channels dy[kRun] = {};
      if constexpr (kReadsX) load(pointers_.x, arguments_.x, t, bounds.last, x);
      if constexpr (!kIsForward) load(pointers_.y, arguments_.y, t, bounds.last, dy);
      if (t - lag >= begin && t + kRun <= end) {
        run</*kIsInside=*/true>(t, bounds, x, dy);
      } else {
        run</*kIsInside=*/false>(t, bounds, x, dy);
      }
    }
  }

  void write_partial_sums(Long part) const {
    S* const partials =
        static_cast<S*>(pointers_.workspace) + part * (kTaps + 1) * arguments_.channels + channel_;
#pragma unroll
    for (int k = 0; k <= kTaps; ++k)
      Pack<S, kPack>::of(dw_[k]).store(partials + Long{k} * arguments_.channels);
  }

 private:
  using S = Sum<T>;
  static constexpr int kTaps = kConfig.taps;
  static constexpr int kPad = kTaps - 1;
  static constexpr int kPack = kConfig.pack;
  static constexpr int kRun = kConfig.walk_run();
  static constexpr bool kIsForward = !kConfig.data && !kConfig.weight;
  static constexpr bool kIsFused = kConfig.activation != ActivationKind::none;
  static constexpr bool kReadsX = kIsForward || kIsFused || kConfig.weight;
  using Channels = Pack<T, kPack>;

  /// The results from `begin` to `end` are this walk's, and it reads up to `last`.
  struct Bounds {
    int begin, end, last;
  };

  CausalFormula<T> formula(int v) const { return {pointers_, arguments_, sample_, channel_ + v}; }
  T* at(void* tensor, const Rows& rows, int position) const {
    return static_cast<T*>(tensor) + sample_ * rows.outer + position * rows.position + channel_;
  }

  void start_window(const SegmentCursor& segment, int begin) {
    Channels before[kPad] = {};
#pragma unroll
    for (int k = 0; k < kPad; ++k) {
      if (kReadsX && begin - kPad + k >= segment.start)
        before[k] = Channels::load(at(pointers_.x, arguments_.x, begin - kPad + k));
    }
#pragma unroll
    for (int k = 0; k < kPad; ++k) {
      const bool is_history = kReadsX && arguments_.has_history && begin - kPad + k < segment.start;
#pragma unroll
      for (int v = 0; v < kPack; ++v) {
        x_[k][v] = is_history ? formula(v).history(segment, begin - kPad + k) : before[k][v];
        dx_[k][v] = 0;
      }
    }
  }

  void load(void* tensor, const Rows& rows, int first, int last, Channels (&run)[kRun]) const {
    const T* from = at(tensor, rows, first);
#pragma unroll
    for (int r = 0; r < kRun; ++r, from += rows.position) {
      if (r < last - first) run[r] = Channels::load(from);
    }
  }

  template <bool kIsInside>
  void run(int first, const Bounds& bounds, const Channels (&x)[kRun], const Channels (&dy)[kRun]) {
    T* const y = at(pointers_.y, arguments_.y, first);
    T* const dx = at(kIsFused ? pointers_.dx : pointers_.x, arguments_.dx, first - kPad);
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      const int t = first + r;
      S z[kPack];
#pragma unroll
      for (int v = 0; v < kPack; ++v) {
        x_[kPad][v] = x[r][v];
        dx_[kPad][v] = 0;
        z[v] = bias_[v];
#pragma unroll
        for (int k = 0; k < kTaps; ++k) z[v] += w_[k][v] * x_[k][v];
      }
      if (kIsInside || t < bounds.last) {
        if constexpr (kIsForward) {
          epilogue_.template result<kPack>(z).store(y + r * arguments_.y.position);
        } else {
          spread(z, dy[r], /*is_own=*/kIsInside || t < bounds.end);
        }
      }
      if (kConfig.data && (kIsInside || within(t - kPad - bounds.begin, bounds.end - bounds.begin)))
        Channels::of(dx_[0]).store(dx + r * arguments_.dx.position);
#pragma unroll
      for (int i = 0; i < kPad * kPack; ++i) {
        x_[i / kPack][i % kPack] = x_[i / kPack + 1][i % kPack];
        dx_[i / kPack][i % kPack] = dx_[i / kPack + 1][i % kPack];
      }
    }
  }

  void spread(const S* z, const Channels& dy, bool is_own) {
    const auto slope = static_cast<S>(arguments_.epilogue.slope);
#pragma unroll
    for (int v = 0; v < kPack; ++v) {
      const S dz = activation_gradient<kConfig.activation>(z[v], dy[v], slope);
#pragma unroll
      for (int k = 0; k <= kTaps; ++k) {
        if (kConfig.data && k < kTaps) dx_[k][v] += w_[k][v] * dz;
        if (kConfig.weight && is_own) dw_[k][v] += k < kTaps ? x_[k][v] * dz : dz;
      }
    }
  }

  const Pointers& pointers_;
  const CausalArguments& arguments_;
  const Epilogue<T> epilogue_{pointers_, arguments_.epilogue, /*accumulate=*/false};
  int sample_, channel_;
  S bias_[kPack];
  S w_[kTaps][kPack];
  S x_[kTaps][kPack];  // The window, and the dx of its positions.
  S dx_[kTaps][kPack];
  S dw_[kTaps + 1][kPack] = {};  // The last is db.
};

template <class T, CausalConfig kConfig>
void causal_walk(const Pointers& pointers, const CausalArguments& arguments) {
  if constexpr (kConfig.weight) launch_dependents();
  Long part = Long{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto channel =
      static_cast<int>(divmod(part, arguments.channels / kConfig.pack)) * kConfig.pack;
  if (part >= arguments.parts) return;
  Long sample = part;
  const auto split =
      static_cast<int>(divmod(sample, (arguments.length - 1) / arguments.stretch + 1));
  const int end = min((split + 1) * arguments.stretch, arguments.length);

  CausalWalker<T, kConfig> walker(pointers, arguments, static_cast<int>(sample), channel);
  SegmentCursor segment(pointers, arguments);
  for (int begin = split * arguments.stretch; begin < end; begin = segment.end) {
    segment.seek(begin);
    walker.walk(segment, begin, min(end, segment.end));
  }
  if constexpr (kConfig.weight) walker.write_partial_sums(part);
}

}  // namespace faltung::gpu::kernels
