// Causal depthwise filters in 16 bits, on tensor cores. Up to some dozens of taps they are bound by
// memory.
//
// A block has some channels, and goes through a stretch of tiles. While it works on one, the next
// is on its way into registers. Each warp works on channels of its own:
//
//   forward    y = activation(band * x + bias)
//   backward   dz = dy * slope(band * x + bias),  dx = reversed band * dz,  dw += x * dz
//
// A tile needs nothing from the one before. Since dx needs the dz that follow it, backward tiles
// overlap, and so do the windows of x. The L2 cache serves what is read twice.
#pragma once

#include "backends/gpu/families/causal/bands_products.cuh"
#include "backends/gpu/families/causal/bands_tiles.cuh"

namespace faltung::gpu::kernels {

template <class T, CausalBandsConfig kConfig>
class CausalBands {
 public:
  CausalBands(const Pointers& pointers, const CausalArguments& arguments)
      : pointers_(pointers), arguments_(arguments) {}

  void run() {
    CausalTile next(pointers_, arguments_, kConfig.advance(), part_);
    fetch(next);
    for_each_channel([&](int i, int channel) { prepare(i, channel); });
    for (bool has_next = true; has_next;) {
      const CausalTile tile = next;
      if constexpr (kReadsX) x_.stash();
      if constexpr (!kConfig.forward) dy_.stash();
      await_planes();
      has_next = next.step();
      if (has_next) fetch(next);
      const bool has_edges = may_have_edges(tile);
      for_each_channel([&](int i, int channel) {
        if (has_edges) load_edges(tile, channel);
        kConfig.forward ? forward(i, channel) : backward(tile, i, channel);
        if (kWrites && has_edges) result_.store_edges(tile, channel);
      });
      await_planes();
      if constexpr (kWrites) result_.store(tile);
    }
    if constexpr (kConfig.weight) {
      for_each_channel([&](int i, int channel) { write_partial_sums(i, channel); });
    }
  }

 private:
  static constexpr bool kIsFused = kConfig.activation != ActivationKind::none;
  static constexpr bool kReadsX = kConfig.forward || kIsFused || kConfig.weight;
  static constexpr bool kWrites = kConfig.forward || kConfig.data;
  static constexpr int kPositions = kConfig.positions();
  static constexpr int kLead = kConfig.lead();
  static constexpr int kReach = 8 * kConfig.halo;
  using Area = CausalBandsConfig::Area;

  static int lane() { return threadIdx.x % 32; }
  static char* area(Area which, int channel) {
    return shared_memory() + kConfig.offset_of(channel) + kConfig.start_of(which);
  }
  static float* totals(int channel) {
    return reinterpret_cast<float*>(area(Area::totals, channel));
  }
  static Band<T, kConfig> band(Area which, int channel) {
    return Band<T, kConfig>(area(which, channel));
  }

  /// Only a channels-last tensor takes a plane from one warp to another.
  static void await_planes() { kConfig.transposes() ? __syncthreads() : await_warp(); }

  int pad() const { return arguments_.taps - 1; }
  const T* windows(int channel) const { return x_.plane(channel) + kLead - kReach; }
  CausalFormula<T> formula(int sample, int channel) const {
    return {pointers_, arguments_, sample, first_channel_ + channel};
  }

  /// Over the warp's channels, with their numbers in the warp and in the block.
  template <class Visit>
  void for_each_channel(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kConfig.channels_per_warp; ++i) {
      const int channel = warp_ * kConfig.channels_per_warp + i;
      if (first_channel_ + channel < arguments_.channels) visit(i, channel);
    }
  }

  void fetch(const CausalTile& tile) {
    if constexpr (kReadsX) x_.fetch(tile);
    if constexpr (!kConfig.forward) dy_.fetch(tile);
  }

  void prepare(int i, int channel) {
    const auto weight_at_lag = [&](int lag) {
      return within(lag, arguments_.taps) ? formula(0, channel).weight(pad() - lag) : 0;
    };
    if constexpr (kConfig.forward || kIsFused) {
      band(Area::band, channel).fill([&](int offset) { return weight_at_lag(kReach - offset); });
      bias_[i] = epilogue_.bias(first_channel_ + channel);
    }
    if constexpr (kConfig.data) {
      band(Area::reversed_band, channel).fill(weight_at_lag);
      clear(dy_.plane(channel), kPositions, kPositions + kLead);
    }
    if constexpr (kConfig.weight) {
      for (int tap = lane(); tap <= arguments_.taps; tap += 32) totals(channel)[tap] = 0;
    }
  }

  /// The warp zeroes an even range of places.
  static void clear(T* plane, int begin, int end) {
#pragma unroll 1
    for (int place = begin + 2 * lane(); place < end; place += 64)
      Pack<T, 2>().store(plane + place);
  }

  /// False for most tiles, which are then spared a closer look.
  bool may_have_edges(const CausalTile& tile) const {
    const bool has_start = tile.segment.start > tile.first - kLead;
    if (arguments_.has_history && has_start) return true;
    if (kConfig.x_last && kConfig.result_last && (kConfig.forward || kConfig.dy_last)) return false;
    return !arguments_.whole_runs || has_start || tile.segment.end < tile.first + kPositions;
  }

  void load_edges(const CausalTile& tile, int channel) const {
    const CausalFormula<T> tensors = formula(tile.sample, channel);
    if constexpr (kReadsX) {
      x_.load_edges(tile, channel, arguments_.has_history ? pad() : 0,
                    [&](int position) { return tensors.input(tile.segment, position); });
    }
    if constexpr (!kConfig.forward) {
      dy_.load_edges(tile, channel, 0, [&](int position) { return tensors.dy(position); });
    }
  }

  /// Gives `finish` the activation's inputs.
  template <class Finish>
  void filter(int i, int channel, const Finish& finish) const {
    const auto offsets = [&](int) { return Span{kReach - pad(), kReach + 1}; };
    band(Area::band, channel).apply(windows(channel), bias_[i], offsets, finish);
  }

  void forward(int i, int channel) const {
    filter(i, channel, [&]<int N>(int place, const float (&z)[N]) {
      epilogue_.template result<N>(z).store(result_.plane(channel) + place);
    });
  }

  void backward(const CausalTile& tile, int i, int channel) {
    T* const dz = dy_.plane(channel);
    if constexpr (kIsFused) {
      const auto slope = static_cast<float>(arguments_.epilogue.slope);
      filter(i, channel, [&]<int N>(int place, const float (&z)[N]) {
        const auto dy = Pack<T, N>::load(dz + place);
        float each[N];
#pragma unroll
        for (int j = 0; j < N; ++j)
          each[j] = activation_gradient<kConfig.activation>(z[j], dy[j], slope);
        Pack<T, N>::of(each).store(dz + place);
      });
      await_warp();
    }
    if constexpr (kConfig.data) {
      const int inside = tile.segment.end - tile.first;
      band(Area::reversed_band, channel)
          .apply(
              dz, 0, [&](int place) { return Span{0, min(arguments_.taps, inside - place)}; },
              [&]<int N>(int place, const float (&dx)[N]) {
                Pack<T, N>::of(dx).store(result_.plane(channel) + place);
              });
    }
    if constexpr (kConfig.weight) {
      // The dz from the handover on count in another tile's sums.
      await_warp();
      clear(dz, tile.handover() - tile.first, kPositions);
      await_warp();
      const Span own = tile.own();
      tap_sums_[i].add(windows(channel), dz, own.begin - tile.first, own.end - tile.first,
                       arguments_.taps, totals(channel));
    }
  }

  void write_partial_sums(int i, int channel) const {
    tap_sums_[i].collect(arguments_.taps, totals(channel));
    float* const partials = static_cast<float*>(pointers_.workspace) + first_channel_ + channel;
    for (int tap = lane(); tap <= arguments_.taps; tap += 32) {
      partials[(Long{part_} * (arguments_.taps + 1) + tap) * arguments_.channels] =
          totals(channel)[tap];
    }
  }

  template <bool kChannelsLast, Area kArea, int kBefore, int kCount>
  using Mover = TileMover<T, kConfig, kChannelsLast, kConfig.start_of(kArea), kBefore, kCount>;

  const Pointers& pointers_;
  const CausalArguments& arguments_;
  const Epilogue<T> epilogue_{pointers_, arguments_.epilogue, /*accumulate=*/false};
  const int blocks_across_ = (arguments_.channels - 1) / kConfig.channels() + 1;
  const int first_channel_ = blockIdx.x % blocks_across_ * kConfig.channels();
  const int warp_ = same_in_warp(threadIdx.x / 32);
  const int part_ = blockIdx.x / blocks_across_;
  Mover<kConfig.x_last, Area::x, kLead, kLead + kPositions> x_{pointers_.x, arguments_.x,
                                                               arguments_, first_channel_, warp_};
  Mover<kConfig.dy_last, Area::dz, 0, kPositions> dy_{pointers_.y, arguments_.y, arguments_,
                                                      first_channel_, warp_};
  Mover<kConfig.result_last, Area::result, 0, kConfig.advance()> result_{
      kConfig.forward ? pointers_.y
      : kIsFused      ? pointers_.dx
                      : pointers_.x,
      kConfig.forward ? arguments_.y : arguments_.dx, arguments_, first_channel_, warp_};
  float bias_[kConfig.channels_per_warp];
  TapSums<T, kConfig> tap_sums_[kConfig.channels_per_warp];
};

template <class T, CausalBandsConfig kConfig>
void causal_bands(const Pointers& pointers, const CausalArguments& arguments) {
  if constexpr (kConfig.weight) launch_dependents();
  CausalBands<T, kConfig>(pointers, arguments).run();
}

}  // namespace faltung::gpu::kernels
