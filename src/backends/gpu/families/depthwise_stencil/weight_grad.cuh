// What a thread of a depthwise weight pass does for and after each of its tiles.
#pragma once

#include "backends/gpu/device/sum_exchange.cuh"
#include "backends/gpu/families/depthwise_stencil/thread_work.cuh"

namespace faltung::gpu::kernels {

/// A thread keeps the sums of one tap block over all its tiles, and the thread block then writes
/// its split's partial sums (see SplitKArguments).
template <class T, Stencil kStencil, bool kChannelsFastest>
class StencilWeightGrad {
 public:
  static constexpr bool kReadsTiles = true;
  static constexpr bool kWritesTarget = false;
  using Work = ThreadWork<kStencil, kChannelsFastest>;

  StencilWeightGrad(const Pointers& pointers, const Work& thread_work)
      : work_(thread_work),
        prologue_(pointers, thread_work.arguments.problem, thread_work.slice,
                  thread_work.x_channel()) {}

  template <class Source, class Target>
  void work(const Source& source, Point origin, const Target& target, const Point& position,
            const Ends& ends) {
    constexpr Stencil s = kStencil;
    const int tap_block = block_of(work_.thread.tap_block);
    if constexpr (s.tap_blocks() > 1) {
      // The first tap block also sums the bias gradient, so only later ones may skip padding.
      const Point tap = first_tap(tap_block);
      bool meets = tap_block < s.tap_blocks();
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const int reach = (s.axes[a].inputs(s.axes[a].taps) - 1) * s.axes[a].step;
        origin.at[a] += tap.at[a] * s.axes[a].dilation;
        meets &= has_border(a) || (origin.at[a] + reach >= 0 && origin.at[a] < source.extent[a]);
      }
      if (!meets && tap_block > 0) return;
    }

    Tile<T, kStencil> tile;
    tile.load(target, position);
    Sum<T> covered[s.channels] = {};
    sweep<T, kStencil, s.axes[0].taps, s.axes[1].taps, s.axes[2].taps>(
        source, origin, prologue_, ends, [&](int output, int tap, Sum<T> element) {
          sums_[tap] += tile.values[output] * element;
          if constexpr (kStencil.sums_source) {
            if (is_covering(tap / kStencil.channels)) covered[tap % kStencil.channels] += element;
          }
        });
    if (!work_.arguments.problem.epilogue.bias || tap_block > 0) return;
    if constexpr (s.sums_source) {
      add_to_bias(covered);
    } else {
      add_to_bias(tile.values);
    }
  }

  /// These two are the steps of a walk, as in StencilForward.
  void start(Tile<T, kStencil>& tile, const typename Tile<T, kStencil>::Packs& fetched) {
    constexpr Stencil s = kStencil;
#pragma unroll
    for (int i = 0; i < s.outputs() * s.channels; ++i)
      tile.values[i] = fetched[i / s.channels][i % s.channels];
    add_to_bias(tile.values);
  }

  template <class Window, int kTaps>
  void meet(const Window& window, const Tile<T, kStencil> (&ring)[kTaps], int newest) {
    window.sweep([&](int tap_d, int output, int tap, Sum<T> element) {
      sums_[tap] += ring[(newest + kTaps - tap_d) % kTaps].values[output] * element;
    });
  }

  /// For the backward pass, whose source is y: adds one product.
  void add(int tap, Sum<T> x, Sum<T> y) {
    constexpr Stencil s = kStencil;
    sums_[tap] += x * y;
    if (s.sums_source && is_covering(tap / s.channels))
      sums_[s.block_taps() * s.channels + tap % s.channels] += y;
  }

  /// Adds the sums of the threads that share a channel and a block of taps, a few sums at a time.
  void finish(const Pointers& pointers) const {
    launch_dependents();
    const int pitch = blockDim.x + 1;
    exchange_sums<kExchangedSums>(sums_, pitch, [&](int first, int count, const Sum<T>* rows) {
      const WorkGrid& layout = work_.arguments.threads;
      const int stride = work_.thread_at({.tile = 1});
#pragma unroll 1
      for (int job = threadIdx.x; job < count * layout.channels.value * layout.tap_blocks.value;
           job += blockDim.x) {
        Place owner{.tap_block = job / count};
        owner.channel = layout.channels.divmod(owner.tap_block);
        const Sum<T>* const shares = rows + job % count * pitch + work_.thread_at(owner);
        Sum<T> sum = 0;
#pragma unroll 8
        for (int i = 0; i < layout.tiles.value; ++i) sum += shares[i * stride];
        write_partial(pointers, owner, first + job % count, sum);
      }
    });
  }

 private:
  /// Whether a tap of the first tap block is a covering tap (see StencilAxis).
  static bool is_covering(int tap) {
    constexpr StencilAxis d = kStencil.axes[0];
    constexpr StencilAxis h = kStencil.axes[1];
    constexpr StencilAxis w = kStencil.axes[2];
    return d.is_covering(tap / w.taps / h.taps) && h.is_covering(tap / w.taps % h.taps) &&
           w.is_covering(tap % w.taps);
  }

  template <int kCount>
  void add_to_bias(const Sum<T> (&values)[kCount]) {
    constexpr Stencil s = kStencil;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[s.block_taps() * s.channels + i % s.channels] += values[i];
    }
  }

  int block_of(int lane) const {
    constexpr Stencil s = kStencil;
    return s.tap_blocks() > 1
               ? work_.block.tap_block * work_.arguments.threads.tap_blocks.value + lane
               : 0;
  }

  static Point first_tap(int tap_block) {
    constexpr Stencil s = kStencil;
    Point tap;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      tap.at[a] = (a > 0 ? tap_block % s.axes[a].tap_blocks() : tap_block) * s.axes[a].taps;
      tap_block /= s.axes[a].tap_blocks();
    }
    return tap;
  }

  void write_partial(const Pointers& pointers, const Place& owner, int index, Sum<T> sum) const {
    constexpr Stencil s = kStencil;
    const StencilArguments& arguments = work_.arguments;
    const int channel = work_.first_channel + owner.channel * s.channels + index % s.channels;
    if (channel >= arguments.channels) return;
    const Long weights = Long{arguments.channels} * s.taps();
    const bool has_bias = s.backward ? s.sums_source : arguments.problem.epilogue.bias;
    Sum<T>* const partials = static_cast<Sum<T>*>(pointers.workspace) +
                             work_.block.tile * (weights + (has_bias ? arguments.channels : 0));
    const int tap_block = block_of(owner.tap_block);
    int in_block = index / s.channels;
    if (in_block == s.block_taps()) {
      if (has_bias && tap_block == 0) partials[weights + channel] = sum;
      return;
    }
    Point tap = first_tap(tap_block);
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      tap.at[a] += in_block % s.axes[a].taps;
      in_block /= s.axes[a].taps;
      if (tap.at[a] >= s.axes[a].kernel) return;
      if (s.reversed) tap.at[a] = s.axes[a].kernel - 1 - tap.at[a];
    }
    partials[Long{channel} * s.taps() +
             (tap.at[0] * s.axes[1].kernel + tap.at[1]) * s.axes[2].kernel + tap.at[2]] = sum;
  }

  const Work& work_;
  Prologue<T, kStencil.channels> prologue_;
  Sum<T> sums_[kStencil.sums()] = {};
};

}  // namespace faltung::gpu::kernels
