// What a warp works out for one channel of a tile, on tensor cores.
//
// A plane is read as a matrix of 16 rows, each `row` chunks of eight positions after the one above.
// The rows run on into each other by the `halo` chunks that a window reaches:
//
//   row 0   | 0  1  2 | 3  4          row = 3, halo = 2
//   row 1   | 3  4  5 | 6  7
//
// A chunk of results is then `halo` + 1 chunks of its row times a band of the weights. An odd `row`
// puts the rows in different banks.
//
// The band's zeros would make NaN of any non-finite value beside a window. So a warp that finds NaN
// among its sums works that channel of the tile out again, one product at a time.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/causal/config.hpp"

namespace faltung::gpu::kernels {

template <int kCount>
bool warp_has_nan(const float (&sums)[kCount][4]) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const float* const pair = sums[i / 2] + i % 2 * 2;
    found |= pair[0] != pair[0] | pair[1] != pair[1];
  }
  return any_in_warp(found);
}

/// Loads chunks 2 `pair` and the next, if kChunks include that, of all 16 rows of a plane: the
/// upper rows of a chunk, and then the lower.
template <int kRow, int kChunks, bool kTransposed, class T>
void load_chunks(const T* plane, int pair, unsigned* words) {
  const int lane = threadIdx.x % 32;
  const T* const row = plane + (lane % 16 * kRow + lane / 16 + 2 * pair) * 8;
  if (2 * pair + 1 < kChunks) return load_matrices<4, kTransposed>(words, row);
  load_matrices<2, kTransposed>(words, row);
}

/// The weights by their offset in a window of 8 `halo` + 1 positions. Word 8 + i of the table has
/// those at offsets i and i + 1.
template <class T, CausalBandsConfig kConfig>
class Band {
 public:
  explicit Band(char* table) : table_(reinterpret_cast<Pack<T, 2>*>(table)) {}

  template <class WeightAt>
  void fill(const WeightAt& weight_at) const {
    for (int i = threadIdx.x % 32; i < kConfig.band_words(); i += 32) {
      const float pair[] = {weight_at(i - 8), weight_at(i - 7)};
      table_[i] = Pack<T, 2>::of(pair);
    }
  }

  /// Calls `finish(place, sums)` for all of the tile, with an array of one sum or of two adjacent
  /// ones. Each is `initial` plus weight i times `plane[place + i]`, for i in `offsets(place)`.
  template <class Offsets, class Finish>
  void apply(const T* plane, float initial, const Offsets& offsets, const Finish& finish) const {
    const int lane = threadIdx.x % 32;
    float sums[kRow][4];
    multiply(plane, initial, sums);
    if (!warp_has_nan(sums)) {
#pragma unroll
      for (int i = 0; i < 2 * kRow; ++i) {
        const float pair[] = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
        finish(((lane / 4 + i % 2 * 8) * kRow + i / 2) * 8 + lane % 4 * 2, pair);
      }
      return;
    }
#pragma unroll 1
    for (int place = lane; place < kConfig.positions(); place += 32) {
      const auto [begin, end] = offsets(place);
      float sum[] = {initial};
#pragma unroll 1
      for (int i = begin; i < end && sum[0] == sum[0]; ++i) {
        sum[0] += table_[8 + i][0] * read(plane + place + i);
      }
      finish(place, sum);
    }
  }

 private:
  static constexpr int kRow = kConfig.row;
  static constexpr int kHalo = kConfig.halo;

  void multiply(const T* plane, float initial, float (&sums)[kRow][4]) const {
    const int lane = threadIdx.x % 32;
    unsigned band[kHalo + 1];
#pragma unroll
    for (int i = 0; i <= kHalo; ++i) band[i] = table_[8 + 8 * i + lane % 4 * 2 - lane / 4].words[0];
#pragma unroll
    for (int i = 0; i < 4 * kRow; ++i) sums[i / 4][i % 4] = initial;
#pragma unroll
    for (int pair = 0; 2 * pair < kRow + kHalo; ++pair) {
      unsigned chunks[4];
      load_chunks<kRow, kRow + kHalo, false>(plane, pair, chunks);
#pragma unroll
      for (int n = 0; n < kRow; ++n) {
        const int i = 2 * pair - n;
        if (i == -1) multiply_add<1, T::kFormat>(sums[n], chunks + 2, band);
        if (i >= 0 && i < kHalo) multiply_add<2, T::kFormat>(sums[n], chunks, band + i);
        if (i == kHalo) multiply_add<1, T::kFormat>(sums[n], chunks, band + kHalo);
      }
    }
  }

  Pack<T, 2>* table_;
};

/// One channel's sums of dw and db. Summed over the rows, a chunk of dz times a chunk of x gives
/// 8x8 products, and each diagonal of them belongs to one tap. A chunk of ones after x's gives db.
template <class T, CausalBandsConfig kConfig>
class TapSums {
 public:
  /// `x` starts `halo` chunks before `dz`, which is zero outside the places from `begin` to `end`.
  /// `totals` has a sum for each tap and one for db, in shared memory.
  void add(const T* x, const T* dz, int begin, int end, int taps, float* totals) {
    float products[kPairs][4] = {};
    multiply(x, dz, products);
    if (!warp_has_nan(products)) {
#pragma unroll
      for (int i = 0; i < 2 * (kHalo + 2); ++i) sums_[i / 2][i % 2] += products[i / 4][i % 4];
      return;
    }
#pragma unroll 1
    for (int tap = threadIdx.x % 32; tap <= taps; tap += 32) {
      const T* const met = x + 8 * kHalo + 1 - taps + tap;
      float sum = totals[tap];
#pragma unroll 1
      for (int place = begin; place < end && sum == sum; ++place) {
        sum += read(dz + place) * (tap < taps ? read(met + place) : 1);
      }
      totals[tap] = sum;
    }
  }

  /// Adds the diagonals to the totals, a column at a time.
  void collect(int taps, float* totals) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int column = 0; column < 8; ++column) {
      await_warp();
      if (lane % 4 != column / 2) continue;
      const auto sum = [&](int chunk) {
        return column % 2 == 0 ? sums_[chunk][0] : sums_[chunk][1];
      };
#pragma unroll
      for (int chunk = 0; chunk <= kHalo; ++chunk) {
        const int tap = taps - 1 - 8 * (kHalo - chunk) + lane / 4 - column;
        if (within(tap, taps)) totals[tap] += sum(chunk);
      }
      if (lane < 4) totals[taps] += sum(kHalo + 1);
    }
    await_warp();
  }

 private:
  static constexpr int kRow = kConfig.row;
  static constexpr int kHalo = kConfig.halo;
  static constexpr int kPairs = (kHalo + 3) / 2;

  static void multiply(const T* x, const T* dz, float (&products)[kPairs][4]) {
    const auto load = []<int kWords>(const T* plane, unsigned (&words)[kWords]) {
#pragma unroll
      for (int pair = 0; 4 * pair < kWords; ++pair) {
        load_chunks<kRow, kWords / 2, true>(plane, pair, words + 4 * pair);
      }
    };
    unsigned gradients[2 * kRow];
    unsigned inputs[2 * (kRow + kHalo)];
    load(dz, gradients);
    load(x, inputs);
#pragma unroll
    for (int i = 0; i < kRow * kPairs; ++i) {
      const int n = i / kPairs;
      unsigned chunks[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int chunk = i % kPairs * 2 + word % 2;
        chunks[word] = chunk > kHalo ? T::kOnes : inputs[2 * (n + chunk) + word / 2];
      }
      multiply_add<2, T::kFormat>(products[i % kPairs], chunks, gradients + 2 * n);
    }
  }

  float sums_[kHalo + 2][2] = {};
};

}  // namespace faltung::gpu::kernels
