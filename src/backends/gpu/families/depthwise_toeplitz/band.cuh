// The banded matrices of the forward and data passes, and their tables in shared memory.
#pragma once

#include "backends/gpu/families/depthwise_toeplitz/fragment.cuh"
#include "backends/gpu/families/depthwise_toeplitz/lines.cuh"

namespace faltung::gpu::kernels {

/// What a lane holds of the matrix of one pair of the filter's rows.
template <class T, ToeplitzConfig kConfig>
struct Band {
  using Block = Fragment<T, 2>;
  static constexpr int kChunks = kConfig.chunks;
  static constexpr int kOffsets = kConfig.offsets();
  static constexpr int kWindow = kConfig.window();
  static constexpr int kPerWord = 4 / sizeof(T);

  /// Entry i of a pair's table is what a lane holds of a block, if it starts on diagonal i - kLead.
  static constexpr int kLead = kChunkColumns - 1;
  static Block* table(int channel, int pair) {
    constexpr ToeplitzConfig b = kConfig;
    return reinterpret_cast<Block*>(reinterpret_cast<T*>(shared_memory()) + b.tables_start()) +
           (channel * b.axes[0].kernel * b.filter_pairs() + pair) * b.table_size();
  }
  static int diagonal(int lane, int i) {
    constexpr int kBlock = kConfig.block();
    return lane % 4 * kPerWord - lane / 4 + i * kBlock;
  }

  /// The block that starts on a diagonal. Pairs count on through the filter's depth. `bits(tap)`
  /// gives a weight, and is asked for real taps only.
  template <class Bits>
  static Block block_at(unsigned pair, int diagonal, const Bits& bits) {
    constexpr ToeplitzConfig b = kConfig;
    constexpr unsigned kDilation = b.axes[2].dilation;
    unsigned words[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const int half = i / kPerWord;
      const unsigned row = b.is_halved() ? 0 : pair % b.filter_pairs() * 2 + half;
      const unsigned column =
          diagonal + i % kPerWord - b.diagonal(0) + (b.is_halved() ? half * b.half_columns() : 0);
      const bool has_row = row < b.axes[1].kernel;
      const bool has_column = column % kDilation == 0 && column / kDilation < b.axes[2].kernel;
      const unsigned tap[] = {pair / b.filter_pairs(), has_row ? row : 0,
                              has_column ? column / kDilation : 0};
      const unsigned weight = bits(tap);
      words[half] |= (has_row && has_column ? weight : 0) << (i % kPerWord * 16);
    }
    Block block(words);
    if constexpr (sizeof(T) == 4) block.keep_infinities(words);
    return block;
  }

  /// A channel's warps fill its tables. False if this thread has met a weight that is not finite.
  static bool write_tables(const ToeplitzWarp<kConfig>& warp, const T* w, const Strides& strides) {
    constexpr ToeplitzConfig b = kConfig;
    float check = 0;
    const auto bits = [&](const unsigned (&tap)[3]) -> unsigned {
      const auto weight = Pack<T, 1>::load(w + strides.at(0, 0, tap));
      check += 0 * weight[0];
      return __builtin_bit_cast(Select<sizeof(T) == 2, unsigned short, unsigned>, weight);
    };
#pragma unroll 1
    for (int entry = warp.lane; entry < b.table_size(); entry += 32) {
#pragma unroll 4
      for (int pair = warp.tile; pair < b.axes[0].kernel * b.filter_pairs(); pair += b.tile_warps)
        table(warp.channel, pair)[entry] = block_at(pair, entry - kLead, bits);
    }
    return check == 0;
  }

  /// Loads a block of the source, for which lane l gives the start of line l % 16 in row l / 16 of
  /// the pair.
  static void load_source(unsigned (&words)[4], const T* row, int block) {
    constexpr int kPitch = kConfig.block() * kConfig.spread();
    load_matrices<4, false>(words, row + block * kPitch);
  }

  Band(const ToeplitzWarp<kConfig>& warp, int pair) {
    const Block* const first = table(warp.channel, pair) + kLead + diagonal(warp.lane, 0);
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) {
      // In f32 the bands of all a line's rows would not fit the registers.
      if constexpr (sizeof(T) == 4) {
        blocks[i] = load_afresh(first + diagonal(0, i));
      } else {
        blocks[i] = first[diagonal(0, i)];
      }
    }
  }

  /// Adds the products with one pair of source rows, of which `source(block)` gives the fragments.
  template <class Source>
  void multiply(float (&sums)[kChunks][4], const Source& source) const {
    add_chain<T>(sums, [&](float (&chain)[kChunks][4]) {
      constexpr ToeplitzConfig b = kConfig;
#pragma unroll
      for (int met = 0; met < kWindow; ++met) {
        const Fragment<T, 4> left = source(met);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const int i = met - b.met(chunk, 0);
          if (i >= 0 && i < kOffsets) add_product(chain[chunk], left, blocks[i]);
        }
      }
    });
  }

  Block blocks[kOffsets];
};

}  // namespace faltung::gpu::kernels
