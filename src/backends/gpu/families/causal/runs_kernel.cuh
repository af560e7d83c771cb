// Causal depthwise filters along one axis, with a history and segments. Few taps are bound by
// memory, and many by the multiply-adds.
//
// A block has some channels and a stretch of one sample. In each step a thread takes a run of
// positions, and reads its windows straight from global memory: L1 serves what neighbours share.
// A run that comes near a segment's boundary goes by the formula instead.
//
// The backward kernel goes through its stretch from the end, in two phases for each step:
//
//   1  dz = dy * slope(z), with z worked out again, into a ring in shared memory
//   2  dx[t] = sum of w[k] * dz[t + pad - k],  and  dw[k] += x[t] * dz[t + pad - k]
//
// The ring still holds the dz of the step before, which phase 2 reaches into. Each block leaves its
// sums of dw and db in the workspace, and a small second kernel adds those in order.
#pragma once

#include "backends/gpu/families/causal/formula.cuh"

namespace faltung::gpu::kernels {

/// With kWholeRuns, a run of one channel moves in packs. Otherwise a position's channels do.
template <class T, CausalConfig kConfig, bool kWholeRuns>
class CausalThread {
 public:
  CausalThread(const Pointers& pointers, const CausalArguments& arguments)
      : pointers_(pointers), arguments_(arguments), segment_(pointers, arguments) {
    const int blocks_across = (arguments.channels - 1) / kConfig.channels() + 1;
    channel_ = blockIdx.x % blocks_across * kConfig.channels() + channel_lane_ * kPack;
    part_ = blockIdx.x / blocks_across;
    const int splits = (arguments.length - 1) / arguments.stretch + 1;
    sample_ = part_ / splits;
    begin_ = part_ % splits * arguments.stretch;
    end_ = min(begin_ + arguments.stretch, arguments.length);
  }

  void forward() {
    stage_weights();
    if (!has_channels()) return;
    const Epilogue<T> epilogue(pointers_, arguments_.epilogue, /*accumulate=*/false);
    const auto result = [&]<int N>(const S(&sums)[N]) { return epilogue.template result<N>(sums); };
    for (int t = begin_ + run_lane_ * kRun; t < end_; t += kConfig.step()) {
      if (is_clear(t, kPad, 0)) {
        Run z;
        sum_windows(t, z);
        store(pointers_.y, arguments_.y, t, z, result);
        continue;
      }
      for_each_element(t, [&](int position, int v) {
        epilogue.store(
            static_cast<T*>(pointers_.y) + arguments_.y.at(sample_, channel_ + v, position),
            formula(v).z(segment_, position));
      });
    }
  }

  void backward() {
    if constexpr (kConfig.weight) launch_dependents();
    if constexpr (kConfig.data || kIsFused) stage_weights();
    // The first steps only work out the dz beyond the stretch.
    const int known = min(end_ + kPad, arguments_.length);
    for (int first = begin_ + (known - 1 - begin_) / kConfig.step() * kConfig.step();
         first >= begin_; first -= kConfig.step()) {
      const int t = first + run_lane_ * kRun;
      if (t < known && has_channels()) fill_ring(t);
      __syncthreads();
      if (t < end_ && has_channels()) {
        if (is_clear(t, arguments_.has_history ? kPad : 0, kPad)) {
          spread_run(t);
        } else {
          spread_elements(t);
        }
      }
      __syncthreads();  // The next step overwrites the ring's oldest runs.
    }
    if constexpr (kConfig.weight) write_partial_sums();
  }

 private:
  using S = Sum<T>;
  static constexpr int kTaps = kConfig.taps;
  static constexpr int kPad = kTaps - 1;
  static constexpr int kRun = kCausalRun;
  static constexpr int kPack = kConfig.pack;
  static constexpr int kHalo = kConfig.halo();
  static constexpr int kRunPack = 16 / sizeof(T);
  static constexpr bool kIsFused = kConfig.activation != ActivationKind::none;
  using Run = S[kRun][kPack];
  using Sums = Pack<S, kPack>;

  bool has_channels() const { return channel_ < arguments_.channels; }
  CausalFormula<T> formula(int v) const { return {pointers_, arguments_, sample_, channel_ + v}; }

  /// Whether a run and so many positions around it all lie in one segment.
  bool is_clear(int t, int before, int after) {
    segment_.seek(t);
    return t - before >= segment_.start && t + kRun + after <= segment_.end;
  }

  template <class Visit>
  void for_each_element(int t, const Visit& visit) {
#pragma unroll 1
    for (int position = t; position < min(t + kRun, arguments_.length); ++position) {
      segment_.seek(position);
#pragma unroll
      for (int v = 0; v < kPack; ++v) visit(position, v);
    }
  }

  // Shared memory holds the weights, and after them the ring. Neighbouring threads use neighbouring
  // words of both.
  Sums& weights(int tap) const {
    return reinterpret_cast<Sums*>(shared_memory())[tap * kConfig.channel_lanes + channel_lane_];
  }
  Sums& ring(unsigned run, int r) const {
    const int slot = run % kConfig.slots();
    const int index = kConfig.channels_last
                          ? (r * kConfig.slots() + slot) * kConfig.channel_lanes + channel_lane_
                          : (r * kConfig.channel_lanes + channel_lane_) * kConfig.slots() + slot;
    return reinterpret_cast<Sums*>(shared_memory())[kTaps * kConfig.channel_lanes + index];
  }
  S& ring_at(int position, int v) const { return ring(position / kRun, position % kRun).words[v]; }

  void stage_weights() {
    for (int k = run_lane_; k < kTaps && has_channels(); k += kConfig.run_lanes()) {
#pragma unroll
      for (int v = 0; v < kPack; ++v) weights(k).words[v] = formula(v).weight(k);
    }
#pragma unroll
    for (int v = 0; v < kPack; ++v) {
      bias_[v] = Epilogue<T>(pointers_, arguments_.epilogue).bias(channel_ + v, has_channels());
    }
    __syncthreads();
  }

  /// The positions before `first` may lie outside the tensor, and are left alone.
  void load(const void* tensor, const Rows& rows, int t, Run& run, int first = 0) const {
    const T* const from = static_cast<const T*>(tensor) + rows.at(sample_, channel_, t);
#pragma unroll
    for (int r = 0; r < kRun; r += kWholeRuns ? kRunPack : 1) {
      if constexpr (kWholeRuns) {
        if (r + kRunPack <= first) continue;
        const auto pack = Pack<T, kRunPack>::load(from + r);
#pragma unroll
        for (int i = 0; i < kRunPack; ++i) run[r + i][0] = pack[i];
      } else if (r >= first) {
        const auto pack = Pack<T, kPack>::load(from + r * rows.position);
#pragma unroll
        for (int v = 0; v < kPack; ++v) run[r][v] = pack[v];
      }
    }
  }

  /// `result` makes a pack of an array of sums.
  template <class Result>
  void store(void* tensor, const Rows& rows, int t, const Run& run, const Result& result) const {
    T* const to = static_cast<T*>(tensor) + rows.at(sample_, channel_, t);
#pragma unroll
    for (int r = 0; r < kRun; r += kWholeRuns ? kRunPack : 1) {
      if constexpr (kWholeRuns) {
        S sums[kRunPack];
#pragma unroll
        for (int i = 0; i < kRunPack; ++i) sums[i] = run[r + i][0];
        result(sums).store(to + r);
      } else {
        result(run[r]).store(to + r * rows.position);
      }
    }
  }

  void sum_windows(int t, Run& z) const {
#pragma unroll
    for (int i = 0; i < kRun * kPack; ++i) z[i / kPack][i % kPack] = bias_[i % kPack];
#pragma unroll
    for (int back = kHalo; back >= 0; --back) {
      Run x;
      load(pointers_.x, arguments_.x, t - back * kRun, x, back * kRun - kPad);
#pragma unroll
      for (int i = 0; i < kRun * kRun; ++i) {
        const int j = i / kRun;
        const int r = i % kRun;
        const int k = kPad - back * kRun + j - r;
        if (k < 0 || k > kPad) continue;
#pragma unroll
        for (int v = 0; v < kPack; ++v) z[r][v] += weights(k).words[v] * x[j][v];
      }
    }
  }

  void fill_ring(int t) {
    if (!is_clear(t, kIsFused ? kPad : 0, 0)) {
      return for_each_element(t, [&](int position, int v) {
        ring_at(position, v) = formula(v).template dz<kConfig.activation>(segment_, position);
      });
    }
    Run dz;
    load(pointers_.y, arguments_.y, t, dz);
    if constexpr (kIsFused) {
      Run z;
      sum_windows(t, z);
#pragma unroll
      for (int i = 0; i < kRun * kPack; ++i) {
        S& each = dz[i / kPack][i % kPack];
        each = activation_gradient<kConfig.activation>(z[i / kPack][i % kPack], each,
                                                       static_cast<S>(arguments_.epilogue.slope));
      }
    }
#pragma unroll
    for (int r = 0; r < kRun; ++r) ring(t / kRun, r) = Sums::of(dz[r]);
  }

  void spread_run(int t) {
    Run x;
    Run dx = {};
    if constexpr (kConfig.weight) load(pointers_.x, arguments_.x, t, x);
#pragma unroll
    for (int j = 0; j < kRun + kPad; ++j) {
      const Sums dz = ring(t / kRun + j / kRun, j % kRun);
#pragma unroll
      for (int i = 0; i < kRun * kPack; ++i) {
        const int r = i / kPack;
        const int v = i % kPack;
        const int k = kPad - j + r;
        if (k < 0 || k > kPad) continue;
        if constexpr (kConfig.data) dx[r][v] += weights(k).words[v] * dz[v];
        if constexpr (kConfig.weight) dw_[k][v] += x[r][v] * dz[v];
        if (kConfig.weight && k == kPad) dw_[kTaps][v] += dz[v];
      }
    }
    if constexpr (kConfig.data) {
      store(dx_tensor(), arguments_.dx, t, dx,
            []<int N>(const S(&sums)[N]) { return Pack<T, N>::of(sums); });
    }
  }

  /// It leaves out the products that the formula lacks, where zeros could make a NaN.
  void spread_elements(int t) {
    for_each_element(t, [&](int position, int v) {
      const S x = kConfig.weight ? formula(v).input(segment_, position) : 0;
      const S own = ring_at(position, v);
      S dx = 0;
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        if (position + kPad - k < segment_.end) {
          const S dz = ring_at(position + kPad - k, v);
          if constexpr (kConfig.data) dx += weights(k).words[v] * dz;
          if constexpr (kConfig.weight) dw_[k][v] += x * dz;
        }
        if (kConfig.weight && arguments_.has_history && position - kPad + k < segment_.start) {
          dw_[k][v] += formula(v).input(segment_, position - kPad + k) * own;
        }
      }
      if constexpr (kConfig.weight) dw_[kTaps][v] += own;
      if constexpr (kConfig.data) {
        write_gradient(
            static_cast<T*>(dx_tensor()) + arguments_.dx.at(sample_, channel_ + v, position), dx,
            /*accumulate=*/false);
      }
    });
  }

  void* dx_tensor() const { return kIsFused ? pointers_.dx : pointers_.x; }

  void write_partial_sums() {
    S* const partials = static_cast<S*>(pointers_.workspace) +
                        Long{part_} * (kTaps + 1) * arguments_.channels + channel_;
#pragma unroll
    for (int i = 0; i < (kTaps + 1) * kPack; ++i) {
      const S sum = sum_over_lanes(dw_[i / kPack][i % kPack], run_lane_, kConfig.run_lanes(),
                                   kConfig.channels_last ? kConfig.channel_lanes : 1);
      if (run_lane_ == 0 && has_channels())
        partials[Long{i / kPack} * arguments_.channels + i % kPack] = sum;
    }
  }

  const Pointers& pointers_;
  const CausalArguments& arguments_;
  SegmentCursor segment_;
  int channel_lane_ = kConfig.channels_last ? threadIdx.x % kConfig.channel_lanes
                                            : threadIdx.x / kConfig.run_lanes();
  int run_lane_ = kConfig.channels_last ? threadIdx.x / kConfig.channel_lanes
                                        : threadIdx.x % kConfig.run_lanes();
  int channel_, part_, sample_, begin_, end_;
  S bias_[kPack];
  S dw_[kTaps + 1][kPack] = {};  ///< The last is db.
};

template <class T, CausalConfig kConfig>
void causal_forward(const Pointers& pointers, const CausalArguments& arguments) {
  if constexpr (!kConfig.channels_last) {
    if (arguments.whole_runs) return CausalThread<T, kConfig, true>(pointers, arguments).forward();
  }
  CausalThread<T, kConfig, false>(pointers, arguments).forward();
}

template <class T, CausalConfig kConfig>
void causal_backward(const Pointers& pointers, const CausalArguments& arguments) {
  if constexpr (!kConfig.channels_last) {
    if (arguments.whole_runs) return CausalThread<T, kConfig, true>(pointers, arguments).backward();
  }
  CausalThread<T, kConfig, false>(pointers, arguments).backward();
}

}  // namespace faltung::gpu::kernels
