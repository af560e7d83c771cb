// The worker for y or dx. A slice of the source meets one slice of the target for each tap of the
// depth, so a warp keeps the sums of that many, and each step completes the oldest.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/grouped_pixels/steps.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedPixelsConfig kConfig>
class PixelProduct {
 public:
  /// The whole block calls this.
  PixelProduct(const Pointers& pointers, const GroupedPixelsArguments& arguments,
               const PixelSteps<kConfig>& steps)
      : pointers_(pointers), arguments_(arguments), steps_(steps) {
    constexpr GroupedPixelsConfig c = kConfig;
    stage_weights();
    __syncthreads();
    pick_weights();
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int channel = steps.slab * c.target().chunks * kOctet + first_channel(i / 2) +
                          warp_.lane % 4 * 2 + i % 2;
      bias_[i / 2][i % 2] = epilogue().bias(channel, channel < arguments.target.channels);
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      positions_[i] =
          c.position_offset(warp_.position(i, warp_.lane % 16)) + 2 * warp_.source_start();
    }
  }

  /// Leaves the results in their box.
  void multiply(int step) {
    constexpr GroupedPixelsConfig c = kConfig;
    const char* const source = steps_.source_box(step);
    const int lane = afresh(warp_.lane) & 31;
    const int half = lane / 16;
    for_each_sum([&](int tile, int octet, int i) {
#pragma unroll
      for (int d = kDepth - 1; d > 0; --d) sums_[tile][d][octet][i] = sums_[tile][d - 1][octet][i];
      sums_[tile][0][octet][i] = bias_[octet][i % 2];
    });
#pragma unroll
    for (int term = 0; term < kTerms; term += 2) {
      const int offset =
          c.term_offset(term) + half * (c.term_offset(term + 1) - c.term_offset(term));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const char* const row = source + c.source().place(positions_[tile] + offset);
        if (term + 1 < kTerms) {
          add_terms<2>(row, tile, term);
        } else {
          add_terms<1>(row, tile, term);
        }
      }
    }

    for_each_sum([&](int tile, int octet, int i) {
      const float* const pair = sums_[tile][kDepth - 1][octet] + i;
      if (i % 2 != 0) return;
      if constexpr (kConfig.is_diagonal())
        has_doubts_ |= (pair[0] != pair[0]) | (pair[1] != pair[1]);
      const int offset = warp_.position(tile, lane / 4 + 4 * i) * c.target().pitch() +
                         2 * first_channel(0) + lane % 4 * 4 + octet * kChunkBytes;
      epilogue().template result<2>(pair).store(
          reinterpret_cast<T*>(steps_.results_box(step) + c.target().place(offset)));
    });
  }

  /// Whether some result of this thread may be a NaN that the formula lacks. The zeros beside a
  /// diagonal meet other groups' channels, and those beyond the ends of y meet the weights.
  bool has_doubts() const { return has_doubts_; }

 private:
  static constexpr int kDepth = kConfig.axes[0].kernel;
  static constexpr int kTiles = kConfig.product_tiles();
  static constexpr int kOctets = kConfig.product_octets();
  static constexpr int kTerms = kConfig.terms();

  static unsigned short* staged_weights() {
    return reinterpret_cast<unsigned short*>(PixelSteps<kConfig>::results_box(0));
  }

  Epilogue<T> epilogue() const { return {pointers_, arguments_.problem.epilogue, false}; }
  /// Of one of the warp's octets, in the slab.
  int first_channel(int octet) const {
    return warp_.target_start() + (warp_.part * kOctets + octet) * kOctet;
  }

  template <class Visit>
  static void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles * kOctets; ++i) visit(i / 4 / kOctets, i / 4 % kOctets, i % 4);
  }

  /// Copies the slab's weights as they lie, with zeros after the last filter.
  void stage_weights() {
    constexpr int kCount = kConfig.filters() * kConfig.filter_size();
    constexpr int kThreads = kConfig.threads();
    const int first = steps_.slab * kCount;
    const auto* const w = static_cast<const unsigned short*>(pointers_.w) + first;
    const int count = min(static_cast<int>(arguments_.problem.weights()) - first, kCount);
#pragma unroll
    for (int start = 0; start < kCount; start += kThreads) {
      const int i = start + threadIdx.x;
      const unsigned short bits = i < count ? w[i] : 0;
      if (i < kCount) staged_weights()[i] = bits;
      if constexpr (kConfig.reversed) has_doubts_ |= !is_finite(T::low(bits));
    }
  }

  /// A lane's word has two neighbouring channels of the source, for one of the target.
  void pick_weights() {
    constexpr GroupedPixelsConfig c = kConfig;
    const unsigned row = warp_.lane % 4 * 2;
    const unsigned column = warp_.lane / 4;
#pragma unroll
    for (int i = 0; i < kDepth * kOctets * kTerms; ++i) {
      const int term = i % kTerms;
      const int octet = i / kTerms % kOctets;
      const int depth = i / kTerms / kOctets;
      unsigned word = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // From the lane's first weight, each of its others is a constant away.
        const int tap = depth * c.slice_taps() + term / c.source_octets();
        const int away =
            c.weight_at(term % c.source_octets() * kOctet, octet * kOctet, tap, c.weights_last) -
            c.weight_at(0, 0, 0, c.weights_last);
        const int first = c.weight_at(warp_.source_start() + row + half, first_channel(0) + column,
                                      0, c.weights_last);
        const bool in_group = (row + half) / c.source_width == column / c.source_width;
        word |= (in_group ? staged_weights()[first + away] : 0U) << 16 * half;
      }
      weights_[depth][octet][term] = word;
    }
  }

  template <int kCount>
  void add_terms(const char* row, int tile, int term) {
    unsigned words[2 * kCount];
    load_matrices<2 * kCount, false>(words, row);
#pragma unroll
    for (int i = 0; i < kDepth * kOctets; ++i) {
      multiply_add<kCount, T::kFormat>(sums_[tile][i / kOctets][i % kOctets], words,
                                       weights_[i / kOctets][i % kOctets] + term);
    }
  }

  const Pointers& pointers_;
  const GroupedPixelsArguments& arguments_;
  const PixelSteps<kConfig>& steps_;
  PixelWarp<kConfig, kConfig.product_parts> warp_;
  unsigned weights_[kDepth][kOctets][kTerms];
  float bias_[kOctets][2];
  int positions_[kTiles];  ///< Of the rows that this lane points ldmatrix to.
  float sums_[kTiles][kDepth][kOctets][4] = {};
  bool has_doubts_ = false;
};

}  // namespace faltung::gpu::kernels
