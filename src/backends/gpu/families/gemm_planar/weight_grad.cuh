// The weight pass. A block keeps some channels of x and some taps as its rows, and some filters as
// its columns. It sums over the boxes of its split, and leaves its partial sums in the workspace.
//
// The terms of a step are two chunks of y as they lie, and may run on into the box's next row. Each
// lane picks the elements of x that its own terms meet.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_planar/row_loader.cuh"
#include "backends/gpu/families/gemm_planar/row_window.cuh"

namespace faltung::gpu::kernels {

template <class T, PlanarGradConfig kConfig>
class PlanarWeightGrad {
 public:
  /// Blocks with neighbouring indices read the same boxes at about the same time.
  PlanarWeightGrad(const Pointers& pointers, const PlanarGradArguments& arguments)
      : pointers_(pointers), arguments_(arguments), split_(blockIdx.x) {
    first_tap_[2] = arguments.parts[2].divmod(split_) * kConfig.parts * kTaps;
    first_tap_[1] = arguments.parts[1].divmod(split_) * kConfig.filter_rows;
    first_tap_[0] = arguments.parts[0].divmod(split_);
    first_channel_ = arguments.channel_blocks.divmod(split_) * kSource.channels;
    first_filter_ = arguments.column_blocks.divmod(split_) * kConfig.columns;
    group_ = arguments.groups.divmod(split_);
  }

  void prepare() const {
    if constexpr (kConfig.bias) {
      auto* const ones = reinterpret_cast<unsigned*>(tiles());
      if (threadIdx.x < kTileAlignment / 4) ones[threadIdx.x] = T::kOnes;
    }
    if (threadIdx.x != 0) return;
    if constexpr (kSource.route == RowRoute::rows) prefetch_map(arguments_.source_map);
    prefetch_map(arguments_.target_map);
    // One lane of each warp commits or releases a stage.
    State::prepare(4, 4 * kConfig.pipeline.consumers);
  }

  void produce(int /*producer*/) const {
    // The last threads bring y.
    const int line = kWarpgroupThreads - 1 - order_index();
    unsigned index = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits) {
      const State state(index++);
      const Origin box = box_of(k_tile);
      const auto order = order_for(met_by(box));
      state.producer_acquire();
      const int bytes = (line < kConfig.lines ? load_target(state, box, line) : 0) +
                        order.issue(stage_of(state) + kTargetBytes, 0, state.full());
      commit_orders(state.full(), bytes);
    }
    launch_dependents();
  }

  void consume(int consumer) const {
    const Role role(threadIdx.x / 32);
    const int row = role.row * kConfig.row_dilation;
    const int column = role.tap * kConfig.dilation + threadIdx.x % 4 * kPerWord * kConfig.stride;
    const int start = kTargetBytes + (role.channel + threadIdx.x % 32 / 4) * pitches().channel +
                      row * pitches().row + column * static_cast<int>(sizeof(T));
    const bool sums_bias = (first_channel_ | first_tap_[0] | first_tap_[1] | first_tap_[2]) == 0 &&
                           bias_row(consumer, 0) < kConfig.columns;
    Sums sums = {};
    BiasSums bias_sums = {};
    unsigned index = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits) {
      const State state(index++);
      KTile k{stage_of(state) + start, tiles_in_chunks() + stage_start(state) / kChunkBytes};
      if constexpr (kSource.route == RowRoute::runs) {
        const TensorRef& ref = arguments_.source;
        const Origin met = met_by(box_of(k_tile));
        k.source += skew_of_plane<T>(ref, met) + (offset_in_plane<T>(ref, met) & kChunkBytes - 1);
        k.row =
            within(met.at[0], ref.extent[0]) ? met.at[1] + row * kConfig.row_gap : ref.extent[1];
        k.column = met.at[2] + column;
      }
      state.consumer_wait();
#pragma unroll
      for (int step = 0; step < kConfig.steps; ++step) multiply(k, step, sums);
      if constexpr (kConfig.bias) {
        if (sums_bias) add_rows(k.target, consumer, bias_sums);
        await_products(bias_sums);
      }
      await_products(sums);
      if (threadIdx.x % 32 == 0) state.consumer_release();
    }
    write_partials(sums);
    if (kConfig.bias && sums_bias) write_bias_partials(consumer, bias_sums);
  }

 private:
  static constexpr RowTile kSource = kConfig.source;
  static constexpr int kTaps = kConfig.pipeline.matrices;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kChunk = 4 * kPerWord;
  static constexpr int kTargetBytes = kConfig.target_bytes();
  static constexpr int kLineBytes = kConfig.line_bytes;
  using State = PipelineState<kConfig.pipeline.stages>;
  using Sums = float[kTaps][kConfig.columns / 2];
  using BiasSums = float[kConfig.bias_matrices()][4];
  using Window = RowWindow<T, kSource,
                           kConfig.lead + (kPerWord - 1) * kConfig.stride +
                               (kTaps - 1) * kConfig.dilation + 1>;

  /// From the block's first. A warp that has none repeats the first warp's, and stores nothing.
  struct Role {
    bool exists;
    int channel, row, tap;

    explicit Role(unsigned warp) {
      constexpr unsigned kRoles = kConfig.roles();
      exists = warp < kRoles;
      const Coord at = Coord::of(exists ? warp : 0, 1, kConfig.filter_rows, kConfig.parts);
      channel = at.sample * PlanarGradConfig::kWarpChannels;
      row = at.at[1];
      tap = at.at[2] * kTaps;
    }
  };

  /// As a lane sees it.
  struct KTile {
    const char* source;  ///< Its window for the box's first chunk.
    int target;          ///< In chunks.
    int row, column;  ///< Where that window starts in x. With no slice there, all rows lie outside.
  };

  /// From that window to the one for another chunk, in the source's rows and columns.
  struct Shift {
    int rows, columns;
  };

  Pitches pitches() const {
    constexpr RowTile tile = kSource;
    return tile.with(arguments_.pitches).pitches;
  }
  unsigned stage_start(const State& state) const {
    constexpr PlanarGradConfig g = kConfig;
    return g.stages_start() + state.stage() * g.stage_bytes(arguments_.pitches);
  }
  char* stage_of(const State& state) const { return tiles() + stage_start(state); }

  Origin box_of(int k_tile) const {
    Origin box{.channel =
                   group_ * static_cast<int>(arguments_.problem.out_channels) + first_filter_};
    box.at[2] = arguments_.boxes[2].divmod(k_tile) * kConfig.width;
    box.at[1] = arguments_.boxes[1].divmod(k_tile) * kConfig.height;
    box.at[0] = arguments_.boxes[0].divmod(k_tile);
    box.sample = k_tile;
    return box;
  }

  /// Where the box's first window starts in x.
  Origin met_by(const Origin& box) const {
    const DeviceProblem& p = arguments_.problem;
    Origin met{box.sample, group_ * static_cast<int>(p.in_channels) + first_channel_};
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      met.at[a] = box.at[a] * static_cast<int>(p.axes[a].stride) +
                  first_tap_[a] * static_cast<int>(p.axes[a].dilation) -
                  static_cast<int>(p.axes[a].pad);
    }
    met.at[2] -= kConfig.lead;
    return met;
  }

  /// What this thread of the producer brings of x.
  auto order_for(Origin met) const {
    const int index = order_index();
    if constexpr (kSource.route == RowRoute::rows) {
      met.at[1] += index * kConfig.row_gap;
      return RowOrder<kSource>(arguments_.source_map, met, index, index < kSource.rows);
    } else {
      const int begin = offset_in_plane<T>(arguments_.source, met);
      const int channels = static_cast<int>(arguments_.problem.in_channels) - first_channel_;
      return RunOrder<T>(arguments_.pitches, pointers_.x, arguments_.source, met, begin,
                         begin + arguments_.window_bytes, index, min(channels, kSource.channels));
    }
  }

  /// One line for each filter. Returns the bytes that it has asked for.
  int load_target(const State& state, const Origin& box, unsigned line) const {
    constexpr int kBytes = kConfig.columns * kLineBytes;
    const unsigned first = line * (kLineBytes / sizeof(T));
    const int column =
        kConfig.flat ? box.at[1] * kConfig.width + first : box.at[2] + first % kConfig.width;
    const int row = kConfig.flat ? 0 : box.at[1] + first / kConfig.width;
    const int at[5] = {column, row, box.at[0], box.channel, box.sample};
    load_box(stage_of(state) + line * kBytes, arguments_.target_map, at, state.full());
    return kBytes;
  }

  /// A chunk may end in the next row of the box.
  static bool wraps(int chunk) { return chunk * kChunk % kConfig.width + kChunk > kConfig.width; }

  static Shift shift_of(int chunk) {
    const int column = chunk * kChunk % kConfig.width;
    const bool is_in_next =
        wraps(chunk) && column + static_cast<int>(threadIdx.x % 4) * kPerWord >= kConfig.width;
    return {(chunk * kChunk / kConfig.width + (is_in_next ? 1 : 0)) * kConfig.row_stride,
            (column - (is_in_next ? kConfig.width : 0)) * kConfig.stride};
  }

  /// Which bits to keep of the word that a lane's terms in a chunk meet at one place.
  unsigned mask_of(const KTile& k, int chunk, int place) const {
    constexpr RowTile tile = kSource;
    constexpr int kLastPart = (kConfig.parts - 1) * kTaps * kConfig.dilation;
    const int* const extent = arguments_.source.extent;
    const Shift shift = shift_of(chunk);
    unsigned mask = ~0U;
#pragma unroll
    for (int e = 0; e < kPerWord; ++e) {
      const int own = place + e * kConfig.stride;
      const int first = chunk * kChunk % kConfig.width * kConfig.stride + own;
      const int last = first + 3 * kPerWord * kConfig.stride + kLastPart;
      if (tile.column_edges.reach(wraps(chunk) ? own : first, last) &&
          !within(k.column + shift.columns + own, extent[2])) {
        mask &= kPerWord == 1 ? 0 : 0xffff0000 >> 16 * e;
      }
    }
    const int first_row = chunk * kChunk / kConfig.width * kConfig.row_stride;
    const int last_row = first_row + (wraps(chunk) ? kConfig.row_stride : 0) +
                         (kConfig.filter_rows - 1) * kConfig.row_dilation;
    const bool has_row = !tile.row_edges.reach(first_row, last_row) ||
                         within(k.row + shift.rows * kConfig.row_gap, extent[1]);
    return has_row ? mask : 0;
  }

  /// One step of y, from a filter on. `target` is in chunks.
  static WgmmaOperand target_at(int target, int step, int filter) {
    constexpr int kLineSteps = kLineBytes / kStepBytes;
    const int line = step / kLineSteps * kConfig.columns + filter;
    return describe_lines<kLineBytes>(
        target + line * (kLineBytes / kChunkBytes) + step % kLineSteps * 2,
        kGroupLines * kLineBytes);
  }

  /// A group of products runs while the operands of the next are made.
  void multiply(const KTile& k, int step, Sums& sums) const {
    constexpr int kAtOnce = kConfig.taps_at_once;
    Window windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Shift shift = shift_of(2 * step + i / 2);
      windows[i] = Window(k.source + i % 2 * 8 * pitches().channel + shift.rows * pitches().row +
                          shift.columns * static_cast<int>(sizeof(T)));
    }
#pragma unroll
    for (int first = 0; first < kTaps; first += kAtOnce) {
      unsigned operands[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce && first + i / 4 < kTaps; ++i) {
        const int place = kConfig.lead + (first + i / 4) * kConfig.dilation;
        Window& own = windows[i % 4];
        operands[i / 4][i % 4] =
            (kPerWord == 1 ? own.element(place) : own.pair(place, own, place + kConfig.stride)) &
            mask_of(k, 2 * step + i % 4 / 2, place);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kTaps; ++i) {
        add_product(sums[first + i], operands[i], target_at(k.target, step, 0));
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }

  /// The first filter of a consumer's matrix for the bias.
  static int bias_row(int consumer, int matrix) {
    return (consumer + matrix * kConfig.pipeline.consumers) * kWarpgroupRows;
  }

  /// A matrix that lies past the last filter repeats the first.
  static void add_rows(int target, int consumer, BiasSums& sums) {
    constexpr int kMatrices = kConfig.bias_matrices();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kConfig.steps * kMatrices; ++i) {
      const int row = bias_row(consumer, i % kMatrices);
      add_product(sums[i % kMatrices],
                  target_at(target, i / kMatrices, row < kConfig.columns ? row : 0),
                  describe_lines<kLongestLine>(tiles_in_chunks(), 0));
    }
    wgmma_commit();
  }

  float* partials() const {
    return static_cast<float*>(pointers_.workspace) + split_ * arguments_.split_size;
  }

  void write_bias_partials(int consumer, const BiasSums& sums) const {
    const DeviceProblem& p = arguments_.problem;
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int half = 0; half < 2 * kConfig.bias_matrices(); ++half) {
      const int row =
          bias_row(consumer, half / 2) + thread / 32 * 16 + thread % 32 / 4 + half % 2 * 8;
      if (thread % 4 != 0 || row >= kConfig.columns || first_filter_ + row >= p.out_channels)
        continue;
      partials()[p.weights() + group_ * p.out_channels + first_filter_ + row] =
          sums[half / 2][half % 2 * 2];
    }
  }

  /// By filter, tap and channel. Lanes trade sums first, so that each stores two adjacent channels.
  void write_partials(const Sums& sums) const {
    const DeviceProblem& p = arguments_.problem;
    const unsigned thread = fresh_thread_index();
    const Role role(thread / 32);
    const auto channels = static_cast<int>(p.in_channels);
    const auto row_size = static_cast<int>(p.taps()) * channels;
    const int first_tap = first_tap_[2] + role.tap;
    const auto row = static_cast<int>(first_tap_[0] * p.axes[1].kernel + first_tap_[1] + role.row);
    const int filter = first_filter_ + thread % 4 * 2;
    float* const first = partials() + (group_ * p.out_channels + filter) * row_size +
                         (row * p.axes[2].kernel + first_tap) * channels;
    const bool is_odd = thread / 4 % 2 != 0;
    const int channel = first_channel_ + role.channel + thread % 32 / 4 + (is_odd ? 7 : 0);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const bool exists = role.exists && channel < channels && first_tap + tap < p.axes[2].kernel;
      const int filters = exists ? static_cast<int>(p.out_channels) - filter : 0;
      float* to = first + tap * channels + channel;
#pragma unroll
      for (int i = 0; i < kConfig.columns / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        const float upper = sums[tap][i / 2 * 4 + i % 2];
        const float lower = sums[tap][i / 2 * 4 + i % 2 + 2];
        const float got = shuffle_xor(is_odd ? upper : lower, 4);
        const float pair[2] = {is_odd ? got : upper, is_odd ? lower : got};
        store_if(to, pair, column < filters);
        to = advance(to, i % 2 == 0 ? 4 : 7 * 4, row_size);
      }
    }
  }

  const Pointers& pointers_;
  const PlanarGradArguments& arguments_;
  int split_;
  int first_tap_[3];
  /// These two count within the group.
  int first_channel_;
  int first_filter_;
  int group_;
};

template <class T, PlanarGradConfig kConfig>
void planar_weight_grad(const Pointers& pointers, const PlanarGradArguments& arguments) {
  run_warpgroups<kConfig.pipeline>(PlanarWeightGrad<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
