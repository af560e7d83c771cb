// Working out a row of sixteen lines again, after one of their sums was found not to be finite.
//
// The band's zeros turn a non-finite element into NaN outside its window. Three more products, on
// the same tensor cores, tell what each sum should be:
//
//   count     the non-finite elements in its window
//   balance   +1 or -1 for each infinite product there, by its sign
//   finite    the sum with every non-finite element taken as zero
//
// With a count of zero the finite sum is right. If the balance equals the count, all non-finite
// products are one infinity. Otherwise the sum is NaN.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/band.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzRepair {
  using Line = kernels::Line<T, kConfig>;
  using Band = kernels::Band<T, kConfig>;
  static constexpr int kChunks = kConfig.chunks;
  using Sums = float[kChunks][4];

 public:
  ToeplitzRepair(const ToeplitzWarp<kConfig>& warp, const Line& line) : warp_(warp), line_(line) {}

  /// A whole warp calls this.
  void run(int row, float bias, Sums& sums) {
    Sums counts;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll 1
    for (int product = kCount; product <= kFinite; ++product) {
      if (product != kBalance || any_in_warp(infinite_ != 0)) multiply(product, row, sums);
      if (product == kFinite) break;
      bool clean = false;
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        float& sum = sums[i / 4][i % 4];
        float& count = counts[i / 4][i % 4];
        if (product == kCount) count = sum;
        const float verdict = __uint_as_float(fabsf(sum) == count ? 0x7f800000 : 0x7fffffff);
        sum = product == kCount ? 0 : kScale * bias + (count == 0 ? 0 : sum * verdict);
        clean |= count == 0;
      }
      if (product == kBalance && !any_in_warp(clean)) break;
    }
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) sums[i / 4][i % 4] /= kScale;
  }

 private:
  enum Product { kCount, kBalance, kFinite };
  /// The head of the largest f32 is infinite, so the finite sum is that of the halves.
  static constexpr float kScale = sizeof(T) == 4 ? 0.5F : 1;

  // These work on all elements of a word. A flag is an element's sign bit; shifted down by one, it
  // is the number 2 in every format, which serves as the unit of the count and the balance.
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr unsigned kEach = sizeof(T) == 2 ? 0x10001 : 1;
  static constexpr unsigned kSign = 1U << (kBits - 1);
  static constexpr unsigned kSigns = kSign * kEach;
  static constexpr unsigned infinity() {
    if constexpr (sizeof(T) == 2) return T::kFormat == Format::bf16 ? 0x7f80 : 0x7c00;
    return 0x7f800000;
  }
  static unsigned at_least(unsigned word, unsigned magnitude) {
    return ((word & ~kSigns) + (kSign - magnitude) * kEach) & kSigns;
  }
  static unsigned signed_unit(unsigned word, unsigned flags) { return flags >> 1 | (word & flags); }

  void multiply(int product, int row, Sums& sums) {
    constexpr ToeplitzConfig b = kConfig;
#pragma unroll 1
    for (int pair = 0; pair < b.axes[0].kernel * b.filter_pairs(); ++pair) {
      const int tap_d = pair / b.filter_pairs();
      const int own_row = 2 * (row + pair % b.filter_pairs()) + warp_.lane / kMatrixLines;
      if (!any_in_warp(line_.meets(tap_d, own_row))) continue;
      const T* const source = line_.source(tap_d, own_row);
      band_for(product, pair).multiply(sums, [&](int block) {
        unsigned words[4];
        Band::load_source(words, source, block);
        restate(product, words);
        return Fragment<T, 4>(words);
      });
    }
  }

  void restate(int product, unsigned (&words)[4]) {
    const auto infinite = [](unsigned word) {
      return at_least(word, infinity()) ^ at_least(word, infinity() + 1);
    };
    if (product == kCount) {
#pragma unroll
      for (unsigned& word : words) {
        infinite_ |= infinite(word);
        word = at_least(word, infinity()) >> 1;
      }
    } else if (product == kBalance) {
#pragma unroll
      for (unsigned& word : words) word = signed_unit(word, infinite(word));
    } else {
#pragma unroll
      for (unsigned& word : words) {
        word &= ~((at_least(word, infinity()) >> (kBits - 1)) * (2 * kSign - 1));
        if (sizeof(T) == 4) word = __builtin_bit_cast(unsigned, kScale* __uint_as_float(word));
      }
    }
  }

  Band band_for(int product, int pair) const {
    Band band(warp_, pair);
    if (product == kFinite) return band;
#pragma unroll
    for (int i = 0; i < Band::kOffsets; ++i) {
      auto& block = band.blocks[i];
      const unsigned signs[] = {signed_unit(block.words[0], at_least(block.words[0], 1)),
                                signed_unit(block.words[1], at_least(block.words[1], 1))};
      block = product == kBalance
                  ? typename Band::Block(signs)
                  : Band::block_at(pair, Band::diagonal(warp_.lane, i),
                                   [](const unsigned (&)[3]) { return kSign >> 1; });
    }
    return band;
  }

  const ToeplitzWarp<kConfig>& warp_;
  const Line& line_;
  unsigned infinite_ = 0;  ///< Not zero once this lane has seen an infinity.
};

}  // namespace faltung::gpu::kernels
