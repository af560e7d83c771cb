// What a thread of a depthwise forward or data pass does before, for and after each of its tiles.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/depthwise_stencil/thread_work.cuh"
#include "backends/gpu/families/norm/layer_sums.cuh"

namespace faltung::gpu::kernels {

/// The block's weights lie at the start of shared memory.
template <class T, Stencil kStencil, bool kChannelsFastest>
class StencilForward {
 public:
  static constexpr bool kReadsTiles = false;
  static constexpr bool kWritesTarget = true;
  using Work = ThreadWork<kStencil, kChannelsFastest>;

  /// A barrier must follow.
  StencilForward(const Pointers& pointers, const Work& thread_work)
      : work_(thread_work),
        epilogue_(pointers, thread_work.arguments.problem.epilogue,
                  !kStencil.backward && thread_work.arguments.problem.epilogue.accumulate),
        prologue_(pointers, thread_work.arguments.problem, thread_work.slice,
                  thread_work.x_channel()) {
#pragma unroll
    for (int c = 0; c < kStencil.channels; ++c) {
      bias_[c] = epilogue_.bias(thread_work.channel + c, !kStencil.backward && thread_work.active);
    }
    stage_weights(static_cast<const T*>(pointers.w));
  }

  /// A barrier. In the data pass, which reads zeros beyond the ends of y, a block that has such a
  /// weight goes by the formula.
  bool has_non_finite_weight() const { return __syncthreads_or(!finite_) != 0; }

  /// One tile of the data pass, by the formula.
  void work_directly(const Pointers& pointers, int sample, const Point& position) {
    constexpr Stencil s = kStencil;
    const DeviceProblem& p = work_.arguments.problem;
#pragma unroll 1
    for (int i = 0; i < s.outputs() * s.channels; ++i) {
      const Coord output =
          Coord::of(i / s.channels, s.axes[0].outputs, s.axes[1].outputs, s.axes[2].outputs);
      const int channel = work_.channel + i % s.channels;
      Long at[3];
      bool inside = true;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        at[a] = position.at[a] + output.at[a] * s.axes[a].step;
        inside &= at[a] < p.axes[a].in;
      }
      if (!inside) continue;
      const Long offset = p.x.at(sample, channel, at);
      T* const place = target_of<T, kStencil>(pointers) + offset;
      Sum<T> sum = window_sum<T, false>(pointers, p, sample, channel, at);
      if constexpr (kFusion.primal) {
        const T* const primal = static_cast<const T*>(s.backward ? pointers.x : pointers.primal);
        sum = prologue_.take_back_any(i % s.channels, read(primal + offset), sum);
      }
      epilogue_.store(place, sum);
    }
  }

  template <class Source, class Target>
  void work(Source source, const Point& origin, const Target& target, const Point& position,
            const Ends& ends) {
    // These loads go first, so that the window's are under way with them.
    typename Tile<T, kStencil>::Packs primal;
    if constexpr (kFusion.primal) {
      Target beside = target;
      beside.first += epilogue_.input_for(target.first) - target.first;
      Tile<T, kStencil>().fetch(primal, beside, position);
    }
    work(source, origin, target, position, ends, primal, [](int, int, Sum<T>) {});
  }

  /// With the tile's primal at hand. It calls `also(output, tap, element)` for each product.
  template <class Source, class Target, class Meet>
  void work(Source source, const Point& origin, const Target& target, const Point& position,
            const Ends& ends, const typename Tile<T, kStencil>::Packs& primal, const Meet& also) {
    constexpr Stencil s = kStencil;
    Tile<T, kStencil> tile;
    start(tile, primal);
    const Sum<T>* weights = own_weights();
#pragma unroll 1
    for (int k = 0; k < s.gathered(); ++k) {
      correlate<T, kStencil>(tile, source, origin, prologue_, ends,
                             weights + k * s.tap_blocks() * s.block_pitch(), also);
      source.first += source.channel;
    }
    if constexpr (kFusion.primal) {
      tile.combine(primal, target, position,
                   [&](auto... terms) { return prologue_.take_back(terms...); });
    }
    store(tile, target, position);
  }

  /// These three are the steps of a walk (walk_kernel.cuh). It has a ring of tiles, where the tile
  /// for a tap along the depth is so many before the newest.
  void start(Tile<T, kStencil>& tile, const typename Tile<T, kStencil>::Packs& /*fetched*/) const {
    constexpr Stencil s = kStencil;
#pragma unroll
    for (int i = 0; i < s.outputs() * s.channels; ++i) tile.values[i] = bias_[i % s.channels];
  }

  template <class Window, int kTaps>
  void meet(const Window& window, Tile<T, kStencil> (&ring)[kTaps], int newest) const {
    const TapBlock<T, kStencil> taps(own_weights());
    window.sweep([&](int tap_d, int output, int tap, Sum<T> element) {
      ring[(newest + kTaps - tap_d) % kTaps].values[output] += taps[tap] * element;
    });
  }

  template <class Target>
  void store(Tile<T, kStencil>& tile, const Target& target, const Point& position) {
    tile.store(target, position, epilogue_, [&](const auto& results) {
      if constexpr (kFusion.moments) moments_.add(results);
    });
  }

  const Prologue<T, kStencil.channels>& prologue() const { return prologue_; }
  /// Drops what the tiles so far have given to the affine's gradient.
  void restart(const Pointers& pointers) {
    prologue_ = {pointers, work_.arguments.problem, work_.slice, work_.x_channel()};
  }

  void finish(const Pointers& pointers) const {
    if constexpr (kFusion.moments) leave_partial(pointers, moments_);
    if constexpr (kFusion.primal && kFusion.affine) leave_partial(pointers, prologue_);
  }

 private:
  /// Merges the sums of the threads that share a channel, which gives the split's partial.
  template <class Sums>
  void leave_partial(const Pointers& pointers, const Sums& sums) const {
    static_assert(kChannelsFastest);
    using Partial = decltype(sums.of(0));
    constexpr int kChannels = kStencil.channels;
    const StencilArguments& arguments = work_.arguments;
    auto* const cells = reinterpret_cast<Partial*>(shared_memory());
    __syncthreads();  // The cells take the place of the weights.
#pragma unroll
    for (int c = 0; c < kChannels; ++c) cells[threadIdx.x * kChannels + c] = sums.of(c);
    merge_rows(cells, arguments.threads.tiles.value, arguments.threads.channels.value * kChannels);
    for (int i = threadIdx.x; i < work_.channels(); i += blockDim.x) {
      layer_partial<Partial>(pointers, arguments.channels, work_.block.tile,
                             work_.first_channel + i) = cells[i];
    }
  }

  static Sum<T>* staged_weights() { return reinterpret_cast<Sum<T>*>(shared_memory()); }

  const Sum<T>* own_weights() const {
    constexpr Stencil s = kStencil;
    return staged_weights() + work_.thread.channel * s.weights_pitch();
  }

  void stage_weights(const T* w) {
    constexpr Stencil s = kStencil;
    const int count = work_.channels() * s.gathered() * s.taps();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      int rest = i;
      int tap[3];
#pragma unroll
      for (int a = 2; a >= 0; --a) {
        tap[a] = rest % s.axes[a].kernel;
        rest /= s.axes[a].kernel;
      }
      const Long row = Long{work_.first_channel} * s.gathered() + rest;
      const Sum<T> weight = read(w + work_.arguments.w.at(row, 0, tap));
      finite_ &= is_finite(weight);

      int tap_block = rest % s.gathered();
      int in_block = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const int r = s.reversed ? s.axes[a].kernel - 1 - tap[a] : tap[a];
        tap_block = tap_block * s.axes[a].tap_blocks() + r / s.axes[a].taps;
        in_block = in_block * s.axes[a].taps + r % s.axes[a].taps;
      }
      const int channel = rest / s.gathered();
      staged_weights()[channel / s.channels * s.weights_pitch() + tap_block * s.block_pitch() +
                       in_block * s.channels + channel % s.channels] = weight;
    }
  }

  const Work& work_;
  Epilogue<T> epilogue_;
  SummingPrologue<T, kStencil.channels> prologue_;
  Sum<T> bias_[kStencil.channels];
  RunningMoments<T, kStencil.channels> moments_;
  bool finite_ = true;  ///< False if this thread staged a weight that is not finite.
};

}  // namespace faltung::gpu::kernels
