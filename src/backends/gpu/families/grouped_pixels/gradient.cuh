// The worker for dw and db. A slice of the source meets one slice of the factor for each tap of the
// depth, so a warp keeps that many in its registers. The block leaves one split's partial sums in
// the workspace: of a bundle's product, only those within a group.
#pragma once

#include "backends/gpu/families/grouped_pixels/steps.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedPixelsConfig kConfig>
class PixelGradient {
 public:
  PixelGradient(const Pointers& pointers, const GroupedPixelsArguments& arguments,
                const PixelSteps<kConfig>& steps)
      : pointers_(pointers), arguments_(arguments), steps_(steps) {
    constexpr GroupedPixelsConfig c = kConfig;
    const unsigned lane = warp_.lane;
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      positions_[i] = c.position_offset(warp_.position(i, lane / 16 * 8 + lane % 8));
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      terms_[i] = c.term_offset(term_of(i, lane / 8 % 2)) + 2 * warp_.source_start();
    clear_last_tiles();
  }

  void multiply(int step) {
    constexpr GroupedPixelsConfig c = kConfig;
    const char* const source = steps_.source_box(step);
    const char* const factor = steps_.factor_box(step);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      load_factor(factor, tile);
      const int position = afresh(positions_[tile]);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        unsigned words[4];
        load_matrices<4, true>(words, source + c.source().place(position + terms_[pair]));
#pragma unroll
        for (int i = 0; i < kDepth * kOctets; ++i) {
          multiply_add<2, T::kFormat>(sums_[pair][i / kOctets][i % kOctets], words,
                                      factors_[tile][i / kOctets] + i % kOctets * 2);
        }
      }
    }
    if constexpr (c.sums_bias) add_to_bias(step, c.reversed ? source : factor);
  }

  /// The whole block calls this, once it needs its shared memory no more.
  void leave_partials() const {
    constexpr int kCount = kConfig.filters() * kConfig.filter_size();
    const DeviceProblem& p = arguments_.problem;
    const auto weights = static_cast<int>(p.weights());
    const int biases = kConfig.sums_bias ? static_cast<int>(p.groups * p.out_channels) : 0;
    float* const partials =
        static_cast<float*>(pointers_.workspace) + Long{steps_.split} * (weights + biases);

#pragma unroll 1
    for (unsigned team = 0; team < Warp::kTeams; ++team) {
      if (team == warp_.team) add_to_board(/*is_first=*/team == 0);
      __syncthreads();
    }
    const int first = steps_.slab * kCount;
    // A split's start is aligned if the sums lie in runs.
    constexpr int kRun = kConfig.sums_last() ? 4 : 1;
    for (int i = kRun * threadIdx.x; i < min(weights - first, kCount);
         i += kRun * kConfig.threads())
      Pack<float, kRun>::load(board() + i).store(partials + first + i);
    if constexpr (kConfig.sums_bias) leave_bias(partials + weights, biases);
  }

 private:
  using Warp = PixelWarp<kConfig, kConfig.gradient_parts>;
  using BiasShare = BoxShare<kConfig, kConfig.reversed ? kConfig.source() : kConfig.target()>;
  static constexpr int kDepth = kConfig.axes[0].kernel;
  static constexpr int kTiles = kConfig.gradient_tiles();
  static constexpr int kPairs = kConfig.gradient_pairs();
  static constexpr int kOctets = kConfig.target_octets();
  static constexpr int kVector = kConfig.vector;

  static float* board() { return reinterpret_cast<float*>(shared_memory()); }
  unsigned term_of(int pair, unsigned half) const {
    return 2 * (warp_.part * kPairs + pair) + half;
  }

  /// No copy writes to the pixels that round a box up to whole tiles.
  static void clear_last_tiles() {
    constexpr GroupedPixelsConfig c = kConfig;
    constexpr int kFirst = c.target().rows * c.target().columns * c.target().pitch();
    constexpr int kEnd = c.target().pixels * c.target().pitch();
    for (int stage = 0; stage < c.stages; ++stage) {
      char* const factor = PixelSteps<kConfig>::factor_box(stage);
      for (int i = kFirst + 4 * threadIdx.x; i < kEnd; i += 4 * c.threads())
        *reinterpret_cast<unsigned*>(factor + c.target().place(i)) = 0;
    }
  }

  void load_factor(const char* factor, int tile) {
    constexpr PixelBox box = kConfig.target();
    auto& slices = factors_[tile];
#pragma unroll
    for (int i = 2 * kOctets * (kDepth - 1) - 1; i >= 0; --i)
      slices[i / 2 / kOctets + 1][i % (2 * kOctets)] = slices[i / 2 / kOctets][i % (2 * kOctets)];
    const int first = afresh(factor_) + tile * int{Warp::kTeams} * kTilePositions * box.pitch();
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const char* const row = factor + box.place(first + octet * kChunkBytes);
      if (octet + 1 < kOctets) {
        load_matrices<4, true>(slices[0] + 2 * octet, row);
      } else {
        load_matrices<2, true>(slices[0] + 2 * octet, row);
      }
    }
  }

  /// A box of y that has a halo counts only at the job's own positions.
  void add_to_bias(int step, const char* y) {
    constexpr GroupedPixelsConfig c = kConfig;
    const int (&start)[3] = arguments_.start;
    if (c.reversed && !within(steps_.at(step).slice + start[0], arguments_.walk)) return;
    const BiasShare share;
    share.for_each_pixel([&](int /*index*/, int row, int column, int offset) {
      if (c.reversed && c.slice_taps() > 1 &&
          !(within(share.first_row + row + start[1], c.axes[1].box) &&
            within(share.first_column + column + start[2], c.axes[2].box))) {
        return;
      }
      const auto pack = Pack<T, kVector>::load(reinterpret_cast<const T*>(y + offset));
#pragma unroll
      for (int i = 0; i < kVector; ++i) bias_[i] += pack[i];
    });
  }

  /// A lane has one channel of each of a pair's terms, and two of each octet of the factor.
  void add_to_board(bool is_first) const {
    constexpr GroupedPixelsConfig c = kConfig;
    const unsigned row = warp_.lane / 4;
#pragma unroll
    for (int half = 0; half < 2 * kPairs; ++half) {
      const unsigned term = term_of(half / 2, half % 2);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const unsigned column = warp_.lane % 4 * 2 + e;
        if (term >= c.terms() || row / c.source_width != column / c.source_width) continue;
        const int first =
            c.weight_at(warp_.source_start() + term % c.source_octets() * kOctet + row,
                        warp_.target_start() + column, term / c.source_octets(), c.sums_last());
#pragma unroll
        for (int i = 0; i < kDepth * kOctets; ++i) {
          const int away =
              c.weight_at(0, i % kOctets * kOctet, i / kOctets * c.slice_taps(), c.sums_last()) -
              c.weight_at(0, 0, 0, c.sums_last());
          const float sum = sums_[half / 2][i / kOctets][i % kOctets][half % 2 * 2 + e];
          float& total = board()[first + away];
          total = is_first ? sum : total + sum;
        }
      }
    }
  }

  void leave_bias(float* partials, int biases) const {
    constexpr int kFilters = kConfig.filters();
    constexpr int kPixels = BiasShare::kThreads.rows * BiasShare::kThreads.columns;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) board()[threadIdx.x * kVector + i] = bias_[i];
    __syncthreads();
    const int first = steps_.slab * kFilters;
    for (int i = threadIdx.x; i < min(biases - first, kFilters); i += kConfig.threads()) {
      float sum = 0;
      for (int pixel = 0; pixel < kPixels; ++pixel) sum += board()[pixel * kFilters + i];
      partials[first + i] = sum;
    }
  }

  const Pointers& pointers_;
  const GroupedPixelsArguments& arguments_;
  const PixelSteps<kConfig>& steps_;
  Warp warp_;
  /// Of the rows that this lane points ldmatrix to.
  int positions_[kTiles];
  int terms_[kPairs];
  int factor_ = warp_.position(0, warp_.lane % 16) * kConfig.target().pitch() +
                2 * warp_.target_start() + warp_.lane / 16 * kChunkBytes;
  unsigned factors_[kTiles][kDepth][2 * kOctets] = {};
  float sums_[kPairs][kDepth][kOctets][4] = {};
  float bias_[kVector] = {};
};

}  // namespace faltung::gpu::kernels
