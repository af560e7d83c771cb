// What a thread of a depthwise kernel does before, for and after each of its tiles. The kernels
// differ only in where the tiles' images lie.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/depthwise_stencil/thread_tile.cuh"
#include "backends/gpu/families/norm/layer_sums.cuh"

namespace faltung::gpu::kernels {

/// A thread's or a block's place in its WorkGrid.
struct Place {
  int channel;
  int tap_block;
  int tile;
};

/// A thread's part of the work. Neighbouring threads take what is adjacent in memory: channels if
/// kChannelsFastest, else tiles.
template <Stencil kStencil, bool kChannelsFastest>
struct ThreadWork {
  const StencilArguments& arguments;
  Place thread;
  Place block;
  int first_channel;  ///< The block's first channel.
  int channel;        ///< The thread's first channel.
  int slice;
  int slice_split;
  bool active;  ///< Blocks are rounded up to whole warps, and channels to whole blocks.

  explicit ThreadWork(const StencilArguments& arguments) : arguments(arguments) {
    const WorkGrid& layout = arguments.threads;
    int rest = threadIdx.x;
    if constexpr (kChannelsFastest) {
      thread.channel = layout.channels.divmod(rest);
      thread.tile = layout.tiles.divmod(rest);
      thread.tap_block = layout.tap_blocks.divmod(rest);
    } else {
      thread.tile = layout.tiles.divmod(rest);
      thread.tap_block = layout.tap_blocks.divmod(rest);
      thread.channel = layout.channels.divmod(rest);
    }
    block.tile = blockIdx.x;
    block.tap_block = arguments.grid.tap_blocks.divmod(block.tile);
    block.channel = arguments.grid.channels.divmod(block.tile);
    slice = block.tile;
    slice_split = arguments.slice_splits.divmod(slice);
    first_channel = block.channel * layout.channels.value * kStencil.channels;
    channel = first_channel + thread.channel * kStencil.channels;
    active = rest == 0 && channel < arguments.channels;
  }

  int thread_at(const Place& place) const {
    const WorkGrid& layout = arguments.threads;
    if constexpr (kChannelsFastest) {
      return (place.tap_block * layout.tiles.value + place.tile) * layout.channels.value +
             place.channel;
    } else {
      return (place.channel * layout.tap_blocks.value + place.tap_block) * layout.tiles.value +
             place.tile;
    }
  }
  /// The target channels of the block.
  int channels() const {
    return min(arguments.threads.channels.value * kStencil.channels,
               arguments.channels - first_channel);
  }
  int first_job() const { return slice * arguments.jobs + slice_split * arguments.jobs_per_split; }
  int end_job() const {
    return min(first_job() + arguments.jobs_per_split, (slice + 1) * arguments.jobs);
  }
  /// The thread's first channel of x.
  int x_channel() const {
    constexpr Stencil s = kStencil;
    return s.reversed ? channel : s.source_channel(channel);
  }
  /// Of the tile at this position in the whole target.
  Ends ends_at(const Point& position) const {
    constexpr Stencil s = kStencil;
    Ends ends;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      ends.first[a] = position.at[a] == 0;
      ends.last[a] = position.at[a] + s.axes[a].outputs == arguments.target.extent[a];
    }
    return ends;
  }
};

/// The tensor that has a pass's tiles.
template <class T, Stencil kStencil>
T* target_of(const Pointers& pointers) {
  return static_cast<T*>(kStencil.backward   ? pointers.dx
                         : kStencil.reversed ? pointers.x
                                             : pointers.y);
}

/// The forward and data passes. The block's weights lie at the start of shared memory.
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

/// The weight pass. A thread keeps the sums of one tap block over all its tiles, and the thread
/// block then writes its split's partial sums (see SplitKArguments).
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
    constexpr Stencil s = kStencil;
    constexpr int kSums = s.sums();
    launch_dependents();
    auto* const exchange = reinterpret_cast<Sum<T>*>(shared_memory());
    const int pitch = blockDim.x + 1;
#pragma unroll
    for (int first = 0; first < kSums; first += kExchangedSums) {
      const int count = kSums - first < kExchangedSums ? kSums - first : kExchangedSums;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < count; ++i) exchange[i * pitch + threadIdx.x] = sums_[first + i];
      __syncthreads();

      const WorkGrid& layout = work_.arguments.threads;
      const int stride = work_.thread_at({.tile = 1});
#pragma unroll 1
      for (int job = threadIdx.x; job < count * layout.channels.value * layout.tap_blocks.value;
           job += blockDim.x) {
        Place owner{.tap_block = job / count};
        owner.channel = layout.channels.divmod(owner.tap_block);
        const Sum<T>* const shares = exchange + job % count * pitch + work_.thread_at(owner);
        Sum<T> sum = 0;
#pragma unroll 8
        for (int i = 0; i < layout.tiles.value; ++i) sum += shares[i * stride];
        write_partial(pointers, owner, first + job % count, sum);
      }
    }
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

/// Both gradients at once, with all taps in one block. A weight and an element of y give to dx
/// where that element and x give to the weight's gradient. So the data pass's products serve for
/// both, given a tile of x, and y is read once.
template <class T, Stencil kStencil, bool kChannelsFastest>
class StencilBackward {
 public:
  static constexpr bool kReadsTiles = true;
  static constexpr bool kWritesTarget = true;

  /// A barrier must follow.
  StencilBackward(const Pointers& pointers,
                  const ThreadWork<kStencil, kChannelsFastest>& thread_work)
      : data_(pointers, thread_work), weight_(pointers, thread_work) {}

  /// A block that has one must not let `work`'s dx stand. It restarts before it works directly.
  bool has_non_finite_weight() const { return data_.has_non_finite_weight(); }
  void restart(const Pointers& pointers) { data_.restart(pointers); }
  void work_directly(const Pointers& pointers, int sample, const Point& position) {
    data_.work_directly(pointers, sample, position);
  }

  /// The target may be x's own place.
  template <class Source, class Primal, class Target>
  void work(const Source& source, const Point& origin, const Primal& x, const Target& target,
            const Point& position, const Ends& ends) {
    Tile<T, kStencil> tile{};
    typename Tile<T, kStencil>::Packs primal;
    tile.fetch(primal, x, position);
    tile.combine(primal, x, position, [&](int channel, Sum<T> element, Sum<T>, bool exists) {
      const Sum<T> value = data_.prologue()(channel, element);
      return exists || !kFusion.affine ? value : 0;
    });
    data_.work(source, origin, target, position, ends, primal,
               [&](int output, int tap, Sum<T> element) {
                 weight_.add(tap, tile.values[output], element);
               });
  }

  void finish(const Pointers& pointers) const {
    data_.finish(pointers);
    weight_.finish(pointers);
  }

 private:
  StencilForward<T, kStencil, kChannelsFastest> data_;
  StencilWeightGrad<T, kStencil, kChannelsFastest> weight_;
};

/// Takes a tile's index apart, and returns its position. The rest of the index is left in `tile`.
template <Stencil kStencil>
Point tile_position(int& tile, const FastDivmod (&tiles)[3], int rank) {
  constexpr Stencil s = kStencil;
  Point position{};
#pragma unroll
  for (int a = 2; a >= 3 - rank; --a) position.at[a] = s.axes[a].position(tiles[a].divmod(tile));
  return position;
}

}  // namespace faltung::gpu::kernels
