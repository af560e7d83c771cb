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
    constexpr int kArrivals = kSource.arrivals();
    if (threadIdx.x != 0) return;
    if constexpr (kSource.route == RowRoute::tma) prefetch_map(arguments_.source_map);
    prefetch_map(arguments_.target_map);
    // One more thread brings y, and one lane of each warp releases a stage.
    State::prepare(kArrivals + 1, 4 * kConfig.pipeline.consumers);
  }

  void produce(int /*producer*/) const {
    const DeviceProblem& p = arguments_.problem;
    const auto channels = static_cast<int>(p.in_channels);
    const RowLoader<T, kSource, kConfig.pipeline.held_words> loader(
        pointers_.x, arguments_.source, arguments_.source_map, (group_ + 1) * channels);
    unsigned index = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits) {
      const State state(index++);
      const Origin box = box_of(k_tile);
      Origin met{box.sample, group_ * channels + first_channel_};
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        met.at[a] = box.at[a] * static_cast<int>(p.axes[a].stride) +
                    first_tap_[a] * static_cast<int>(p.axes[a].dilation) -
                    static_cast<int>(p.axes[a].pad);
      }
      met.at[2] -= kConfig.lead;
      const auto origin_of = [&](int row) {
        Origin origin = met;
        origin.at[1] += row * arguments_.row_gap;
        return origin;
      };
      state.producer_acquire();
      if (threadIdx.x % kWarpgroupThreads == kWarpgroupThreads - 32) load_target(state, box);
      await_warp();
      loader.fill(stage_of(state) + kTargetBytes, kSource.rows, origin_of, state.full());
    }
    launch_dependents();
  }

  void consume(int /*consumer*/) const {
    const Role role(threadIdx.x / 32);
    const int start = kTargetBytes + (role.channel + threadIdx.x % 32 / 4) * kSource.channel_pitch +
                      role.row * kConfig.row_dilation * kSource.row_pitch +
                      role.tap * kConfig.dilation * static_cast<int>(sizeof(T)) +
                      threadIdx.x % 4 * 4 * kConfig.stride;
    Sums sums = {};
    unsigned index = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits) {
      const State state(index++);
      state.consumer_wait();
#pragma unroll
      for (int step = 0; step < kConfig.steps; ++step) {
        multiply(stage_of(state) + start,
                 tiles_in_chunks() + state.stage() * (kStageBytes / kChunkBytes), step, sums);
      }
      await_products(sums);
      if (threadIdx.x % 32 == 0) state.consumer_release();
    }
    write_partials(sums);
  }

 private:
  static constexpr RowTile kSource = kConfig.source;
  static constexpr int kTaps = kConfig.pipeline.matrices;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kTargetBytes = kConfig.target_bytes();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  static constexpr int kLineBytes = kConfig.line_bytes;
  using State = PipelineState<kConfig.pipeline.stages>;
  using Sums = float[kTaps][kConfig.columns / 2];
  using Window =
      RowWindow<T, kSource,
                kConfig.lead + (kPerWord - 1) * kConfig.stride + (kTaps - 1) * kConfig.dilation + 1>;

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

  static char* stage_of(const State& state) { return tiles() + state.stage() * kStageBytes; }

  Origin box_of(int k_tile) const {
    Origin box{.channel = group_ * static_cast<int>(arguments_.problem.out_channels) + first_filter_};
    box.at[2] = arguments_.boxes[2].divmod(k_tile) * kConfig.width;
    box.at[1] = arguments_.boxes[1].divmod(k_tile) * kConfig.height;
    box.at[0] = arguments_.boxes[0].divmod(k_tile);
    box.sample = k_tile;
    return box;
  }

  void load_target(const State& state, const Origin& box) const {
    constexpr int kLine = kLineBytes / sizeof(T);
    arrive_expecting(state.full(), kTargetBytes);
#pragma unroll 1
    for (unsigned line = 0; line < kConfig.lines; ++line) {
      const unsigned first = line * kLine;
      const int column = kConfig.flat ? box.at[1] * kConfig.width + first
                                      : box.at[2] + first % kConfig.width;
      const int row = kConfig.flat ? 0 : box.at[1] + first / kConfig.width;
      const int at[5] = {column, row, box.at[0], box.channel, box.sample};
      load_box(stage_of(state) + line * kConfig.columns * kLineBytes, arguments_.target_map, at,
               state.full());
    }
  }

  /// The bytes from a lane's first window to the one for its terms in this chunk of the box.
  static int window_of(int chunk) {
    constexpr int kColumnBytes = kConfig.stride * sizeof(T);
    constexpr int kRowBytes = kConfig.row_stride * kSource.row_pitch;
    constexpr int kElements = kChunkBytes / sizeof(T);
    const int column = chunk * kElements % kConfig.width;
    const bool wraps = column + kElements > kConfig.width &&
                       column + static_cast<int>(threadIdx.x % 4) * kPerWord >= kConfig.width;
    return chunk * kElements / kConfig.width * kRowBytes + column * kColumnBytes +
           (wraps ? kRowBytes - kConfig.width * kColumnBytes : 0);
  }

  /// `source` is the lane's first window, and `target` is in chunks. A group of products runs while
  /// the operands of the next are made.
  static void multiply(const char* source, int target, int step, Sums& sums) {
    constexpr int kAtOnce = kConfig.taps_at_once;
    constexpr int kLineSteps = kLineBytes / kStepBytes;
    const int step_start =
        step / kLineSteps * kConfig.columns * kLineBytes + step % kLineSteps * kStepBytes;
    Window windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      windows[i] = Window(source + i % 2 * 8 * kSource.channel_pitch + window_of(2 * step + i / 2));
#pragma unroll
    for (int first = 0; first < kTaps; first += kAtOnce) {
      unsigned operands[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce && first + i / 4 < kTaps; ++i) {
        const int place = kConfig.lead + (first + i / 4) * kConfig.dilation;
        Window& own = windows[i % 4];
        const bool is_word = kPerWord == 1 || (kConfig.stride == 1 && place % 2 == 0);
        operands[i / 4][i % 4] =
            is_word ? own.word(place) : own.pair(place, own, place + kConfig.stride);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i < kTaps; ++i) {
        add_product(sums[first + i], operands[i],
                    describe_lines<kLineBytes>(target + step_start / kChunkBytes,
                                               kGroupLines * kLineBytes));
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }

  /// By filter, tap and channel.
  void write_partials(const Sums& sums) const {
    const DeviceProblem& p = arguments_.problem;
    const unsigned thread = fresh_thread_index();
    const Role role(thread / 32);
    const auto channels = static_cast<int>(p.in_channels);
    const auto row_size = static_cast<int>(p.taps()) * channels;
    const int first_tap = first_tap_[2] + role.tap;
    const auto row = static_cast<int>(first_tap_[0] * p.axes[1].kernel + first_tap_[1] + role.row);
    const int filter = first_filter_ + thread % 4 * 2;
    float* const first = static_cast<float*>(pointers_.workspace) + split_ * p.weights() +
                         (group_ * p.out_channels + filter) * row_size +
                         (row * p.axes[2].kernel + first_tap) * channels;
#pragma unroll
    for (int half = 0; half < 2 * kTaps; ++half) {
      const int tap = half / 2;
      const int channel = first_channel_ + role.channel + thread % 32 / 4 + half % 2 * 8;
      const bool exists = role.exists && channel < channels && first_tap + tap < p.axes[2].kernel;
      const int filters = exists ? static_cast<int>(p.out_channels) - filter : 0;
      float* const to = first + tap * channels + channel;
#pragma unroll
      for (int i = 0; i < kConfig.columns / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < filters)
          *advance(to, 4 * column, row_size) = sums[tap][i / 2 * 4 + half % 2 * 2 + i % 2];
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
