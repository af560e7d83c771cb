// The weight pass of a channels-first layer whose rows are as long in x as in y, at stride one. If
// positions count through the planes of all samples, a tap is then a constant shift along x. Both
// tensors are copied into shared memory as they lie, and nothing is transposed, so TF32 works too.
//
// The columns of a product are filters, and its terms are positions. Its rows come through
// registers, so they can start anywhere: each warp has 16 channels of x, at a few neighbouring
// taps. It clears what those meet beyond the ends of a row or a plane.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/device/swizzled_tile.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"

namespace faltung::gpu::kernels {

template <class T, FlatGradConfig kConfig>
class FlatWeightGrad {
 public:
  /// Blocks with neighbouring indices read the same positions at about the same time.
  FlatWeightGrad(const Pointers& pointers, const FlatGradArguments& arguments)
      : pointers_(pointers), arguments_(arguments), split_(blockIdx.x) {
    first_role_ = arguments.row_blocks.divmod(split_) * kConfig.warps();
    first_filter_ = arguments.column_blocks.divmod(split_) * kConfig.columns;
  }

  void prepare() const {}

  void produce(int /*producer*/) const {
    unsigned count = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits) {
      const State state(count++);
      state.producer_acquire();
      load_tile<kRight, kConfig.y_bytes / 2>(right_of(state), static_cast<const bf16*>(pointers_.y),
                                             arguments_.y, first_filter_, k_tile * kRight.length);
#pragma unroll 1
      for (int warp = threadIdx.x / 32 % 4; warp < kConfig.warps(); warp += 4)
        load_lines(left_of(state, warp), role_of(warp), k_tile);
      if constexpr (kIsWide) {
        end_group_of_copies();
        await_groups_of_copies<kLag>();
        if (count > kLag) commit_rounded(count - 1 - kLag);
      } else {
        state.template producer_commit<true>();
      }
    }
    if constexpr (kIsWide) {
      await_copies();
#pragma unroll 1
      for (unsigned i = count - min(count, kLag); i < count; ++i) commit_rounded(i);
    }
    launch_dependents();
  }

  void consume(int /*consumer*/) const {
    const int warp = same_in_warp(threadIdx.x / 32);
    const Role role = role_of(warp);
    const int lead = role.shift & (kVector - kPerWord);
    Sums sums = {};
    unsigned count = 0;
#pragma unroll 1
    for (int k_tile = split_; k_tile < arguments_.k_tiles; k_tile += arguments_.splits, ++count) {
      const State state(count);
#pragma unroll
      for (int strip = 0; strip < kConfig.strips; ++strip) {
        const Masks masks(arguments_, role, (k_tile * kConfig.strips + strip) * kStripPositions);
        if (strip == 0) state.consumer_wait(), fence_proxy_async();
        const unsigned lane = fresh_thread_index() % 32U;
        const char* const left = left_of(state, warp) + lane / 4 * kPitch + lane % 4 * 4 +
                                 (lead + strip * kStripPositions) * sizeof(T);
        const Descriptor right =
            kCores.describe(right_of(state) + strip * kConfig.columns * SwizzledTile::kLineBytes);
#pragma unroll
        for (int step = 0; step < kStrip / 16; ++step) multiply(left, right, masks, step, sums);
      }
      await_products(sums);
      state.consumer_release();
    }
    write_partials(sums);
  }

 private:
  using State = PipelineState<kConfig.pipeline.stages>;

  static constexpr bool kIsWide = sizeof(T) == 4;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kStripPositions = 32 * kPerWord;
  static constexpr int kVector = kConfig.x_bytes / sizeof(T);
  static constexpr int kTaps = kConfig.pipeline.matrices;
  static constexpr int kLines = FlatGradConfig::kWarpLines;
  static constexpr int kPitch = kConfig.x_pitch();
  /// In f32, the k-tiles that are on their way while the producer rounds an earlier one.
  static constexpr unsigned kLag = kConfig.pipeline.stages - 2;
  static constexpr SwizzledTile kRight = kConfig.y_tile();
  static constexpr CoreMatrices kCores{
      .along = kChunkBytes, .across = SwizzledTile::kAlignment, .swizzled = true};

  using Sums = float[kTaps][kConfig.columns / 2];

  struct Role {
    int channel;  ///< The first, or past the last if the warp has no role.
    int tap[3];
    int met[3];  ///< By the first tap, from a position of y on.
    int shift;   ///< The same in positions, without the depth.
  };

  /// For one strip, which of a lane's positions meet x at each tap.
  class Masks {
   public:
    /// Each lane of the warp looks at one word of the strip.
    Masks(const FlatGradArguments& arguments, const Role& role, int first) {
      const unsigned lane = fresh_thread_index() % 32U;
      int position = first + lane * kPerWord;
      const bool exists = position < arguments.positions;
      const int column = arguments.width.divmod(position) + role.met[2];
      const int row = arguments.height.divmod(position) + role.met[1];
      const bool has_row = exists && within(row, arguments.height.value);
#pragma unroll
      for (int i = 0; i < kTaps * kPerWord; ++i) {
        const int met = column + i / kPerWord * kConfig.dilation + i % kPerWord;
        bits_[i / kPerWord][i % kPerWord] =
            lanes_with(has_row && within(met, arguments.width.value)) << (3 - lane % 4);
      }
    }

    /// What to keep of the lane's word in this chunk of the strip.
    unsigned of(int tap, int chunk) const {
      const auto top = [&](int e) { return bits_[tap][e] << (chunk % 2 == 0 ? 4 : 0); };
      return spread_signs(top(0), top(kPerWord - 1), chunk / 2);
    }

   private:
    unsigned bits_[kTaps][kPerWord];  ///< Bit 4 * chunk + 3 is the lane's own.
  };

  static char* right_of(const State& state) {
    constexpr int kBytes = kConfig.stage_bytes();
    return tiles() + state.stage() * kBytes;
  }
  static char* left_of(const State& state, int warp) {
    constexpr int kStart = kRight.bytes();
    return right_of(state) + kStart + warp * kLines * kPitch;
  }

  Role role_of(int warp) const {
    const DeviceProblem& p = arguments_.problem;
    int index = first_role_ + warp;
    const bool exists = index < arguments_.roles;
    Role role;
    role.tap[2] = arguments_.row_parts.divmod(index) * kTaps;
    role.tap[1] = arguments_.filter_height.divmod(index);
    role.channel = arguments_.channel_blocks.divmod(index) * kLines;
    role.tap[0] = exists ? index : 0;
    if (!exists) role.channel = static_cast<int>(p.in_channels);
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      role.met[a] =
          role.tap[a] * static_cast<int>(p.axes[a].dilation) - static_cast<int>(p.axes[a].pad);
    }
    role.shift = role.met[1] * arguments_.width.value + role.met[2];
    return role;
  }

  /// A warp starts copying a role's lines. Beyond the ends of the depth they are zero.
  void load_lines(char* to, const Role& role, int k_tile) const {
    const DeviceProblem& p = arguments_.problem;
    const auto line_bytes = static_cast<int>(p.x.channel * sizeof(T));
    const T* const first = advance(static_cast<const T*>(pointers_.x), role.channel, line_bytes);
    const int start = k_tile * kConfig.strips * kStripPositions + (role.shift & -kVector);
    const int slices = role.met[0] * arguments_.height.value * arguments_.width.value;
#pragma unroll 1
    for (int access = threadIdx.x % 32; access < kConfig.x_accesses; access += 32) {
      const int position = start + access * kVector;
      int sample = max(position, 0);
      const int at = arguments_.y_plane.divmod(sample) + slices;
      const bool inside = within(position, arguments_.positions) && within(at, arguments_.x_plane);
      const int lines = inside ? static_cast<int>(p.in_channels) - role.channel : 0;
      const T* const column = first + sample * p.x.outer + at;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        copy_or_clear<kConfig.x_bytes>(to + i * kPitch + access * kConfig.x_bytes,
                                       advance(column, i, line_bytes), i < lines);
      }
    }
  }

  static void commit_rounded(unsigned index) {
    const State state(index);
    round_tile<kRight, kConfig.y_bytes / 2>(right_of(state));
    // Hazard: wgmma reads what ordinary stores wrote.
    fence_proxy_async();
    state.template producer_commit<false>();
  }

  /// `left` is the lane's first word in the strip. A group of products runs while the operands of
  /// the next are made.
  static void multiply(const char* left, Descriptor right, const Masks& masks, int step,
                       Sums& sums) {
    constexpr int kFirst = kConfig.starts_odd ? 1 : 0;
    constexpr int kWords = (kFirst + (kTaps - 1) * kConfig.dilation + 2 * kPerWord - 1) / kPerWord;
    // Neighbouring taps share words, and those that no tap meets are not loaded.
    unsigned met[4][kWords];
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i) {
      const char* const chunk = left + i % 2 * 8 * kPitch + (2 * step + i % 4 / 2) * kChunkBytes;
      met[i % 4][i / 4] = reinterpret_cast<const unsigned*>(chunk)[i / 4];
    }
    constexpr int kAtOnce = kConfig.taps_at_once;
#pragma unroll
    for (int first = 0; first < kTaps; first += kAtOnce) {
      unsigned words[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const int tap = first + i / 4;
        const int element = kFirst + tap * kConfig.dilation;
        const unsigned* const own = &met[i % 4][element / kPerWord];
        unsigned word = element % kPerWord == 0 ? own[0] : __byte_perm(own[0], own[1], 0x5432);
        if constexpr (kIsWide) word = round_to_tf32(__uint_as_float(word));
        words[i / 4][i % 4] = word & masks.of(tap, 2 * step + i % 4 / 2);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        MmaMainloop<T, kConfig.pipeline, kConfig.columns, kCores>::template wgmma_step<0>(
            sums[first + i], words[i], right + 2 * step);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }

  /// By filter, tap and channel.
  void write_partials(const Sums& sums) const {
    const DeviceProblem& p = arguments_.problem;
    const unsigned thread = fresh_thread_index();
    const Role role = role_of(thread / 32);
    const auto channels = static_cast<int>(p.in_channels);
    const auto row_size = static_cast<int>(p.taps()) * channels;
    const auto first_tap = static_cast<int>(
        (role.tap[0] * p.axes[1].kernel + role.tap[1]) * p.axes[2].kernel + role.tap[2]);
    const int filter = first_filter_ + thread % 4 * 2;
    float* const first = static_cast<float*>(pointers_.workspace) + split_ * p.weights() +
                         filter * row_size + first_tap * channels;
#pragma unroll
    for (int half = 0; half < 2 * kTaps; ++half) {
      const int tap = half / 2;
      const int channel = role.channel + thread % 32 / 4 + half % 2 * 8;
      const bool exists = channel < channels && role.tap[2] + tap < p.axes[2].kernel;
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
  const FlatGradArguments& arguments_;
  int split_;
  int first_role_;
  int first_filter_;
};

template <class T, FlatGradConfig kConfig>
void wgmma_flat_grad(const Pointers& pointers, const FlatGradArguments& arguments) {
  run_pipeline<kConfig.pipeline>(FlatWeightGrad<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
