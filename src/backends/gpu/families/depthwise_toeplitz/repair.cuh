// Working out sixteen rows of the banded product again, after a NaN was found among their sums.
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

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/depthwise_toeplitz/rows.cuh"

namespace faltung::gpu::kernels {

template <class T, ToeplitzConfig kConfig>
class ToeplitzRepair {
 public:
  ToeplitzRepair(const ToeplitzWarp<kConfig>& warp, int first_row)
      : warp_(warp), first_row_(first_row) {}

  /// A whole warp calls this. It writes the rows to the target box.
  void run(const Epilogue<T>& epilogue, float bias) {
    Sums sums = {};
    Sums counts;
#pragma unroll 1
    for (int product = kCount; product <= kFinite; ++product) {
      if (product != kBalance || any_in_warp(infinite_ != 0)) multiply(product, sums);
      if (product == kFinite) break;
      bool clean = false;
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        float& sum = sums[i / 4][i % 4];
        float& count = counts[i / 4][i % 4];
        if (product == kCount) count = sum;
        const float verdict = __uint_as_float(fabsf(sum) == count ? 0x7f800000 : 0x7fffffff);
        sum = product == kCount || count == 0 ? 0 : sum * verdict;
        clean |= count == 0;
      }
      if (product == kBalance && !any_in_warp(clean)) break;
    }
    store(sums, epilogue, bias);
  }

 private:
  using Row = MatrixRow<T, kConfig>;
  using Band = kernels::Band<T, kConfig>;
  static constexpr int kChunks = kConfig.chunks;
  using Sums = float[kChunks][4];
  enum Product { kCount, kBalance, kFinite };

  // These work on both halves of a word. A flag is a half's sign bit; shifted down by one, it is
  // the number 2 in both formats, which serves as the unit of the count and the balance.
  static constexpr unsigned kSigns = 0x80008000;
  static constexpr unsigned kInfinity = T::kFormat == Format::bf16 ? 0x7f80 : 0x7c00;
  static unsigned at_least(unsigned word, unsigned magnitude) {
    return ((word & ~kSigns) + (0x8000 - magnitude) * 0x10001) & kSigns;
  }
  static unsigned signed_unit(unsigned word, unsigned flags) { return flags >> 1 | (word & flags); }

  void multiply(int product, Sums& sums) {
    constexpr ToeplitzConfig b = kConfig;
    const Row row(warp_.channel, first_row_ + warp_.lane % kMatrixRows);
#pragma unroll 1
    for (int r = 0; r < b.filter_rows(); ++r) {
      const int tap_d = r / b.axes[1].kernel;
      const int tap_h = r % b.axes[1].kernel;
      if (!any_in_warp(row.meets(tap_d, tap_h))) continue;
      Band band(warp_, r);
      unsigned window[2 * Band::kWindow];
      load_chunks<Band::kWindow, false>(window, row.source(tap_d, tap_h), warp_.lane);
      if (product == kCount) {
        to_counts(window, band);
      } else if (product == kBalance) {
        to_signs(window, band);
      } else {
#pragma unroll
        for (unsigned& word : window) word &= ~((at_least(word, kInfinity) >> 15) * 0xffff);
      }
      band.multiply(sums, window);
    }
  }

  void to_counts(unsigned (&window)[2 * Band::kWindow], Band& band) {
#pragma unroll
    for (unsigned& word : window) {
      const unsigned flags = at_least(word, kInfinity);
      infinite_ |= flags ^ at_least(word, kInfinity + 1);
      word = flags >> 1;
    }
#pragma unroll
    for (int i = 0; i < Band::kOffsets; ++i) {
      const int diagonal = Band::diagonal(warp_.lane, i);
      band.words[i] = (Band::tap_on(diagonal) < 0 ? 0 : 0x4000) |
                      (Band::tap_on(diagonal + 1) < 0 ? 0 : 0x40000000);
    }
  }

  static void to_signs(unsigned (&window)[2 * Band::kWindow], Band& band) {
#pragma unroll
    for (unsigned& word : window) {
      word = signed_unit(word, at_least(word, kInfinity) ^ at_least(word, kInfinity + 1));
    }
#pragma unroll
    for (unsigned& word : band.words) word = signed_unit(word, at_least(word, 1));
  }

  void store(const Sums& sums, const Epilogue<T>& epilogue, float bias) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(warp_.channel, first_row_ + 8 * half + warp_.lane / 4);
      if (!row.exists()) continue;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        T* const place = row.target() + chunk * kChunkColumns + warp_.lane % 4 * 2;
        float pair[2] = {sums[chunk][2 * half] + bias, sums[chunk][2 * half + 1] + bias};
        epilogue.template store<2>(place, pair);
      }
    }
  }

  const ToeplitzWarp<kConfig>& warp_;
  int first_row_;
  unsigned infinite_ = 0;  ///< Not zero once this lane has seen an infinity.
};

}  // namespace faltung::gpu::kernels
