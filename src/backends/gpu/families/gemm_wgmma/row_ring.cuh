// A ring of stages through which the boxes of a channels-first tensor come. The TMA copies each row
// of a box as it lies, from an aligned column on. Warps then transpose the rows into a LineTile,
// and never wait for global memory.
//
//   row 0, channel 0   [w-8..w-1] [w0..w7] [w8..w15]
//   row 0, channel 1   [w-8..w-1] [w0..w7] [w8..w15]
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"

namespace faltung::gpu::kernels {

/// Its stages lie kStart bytes into the tiles, and kWarps whole warps transpose.
template <class T, int kStages, int kStart, int kStageBytes, int kWarps>
class RowRing {
 public:
  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare() { State::prepare(1, 32 * kWarps); }

  /// One thread starts copying the box with this index.
  template <LineTile kTile>
  static void load(unsigned index, const TensorMap& map, const Origin& origin) {
    constexpr LineTile t = kTile;
    const State state(index);
    state.producer_acquire();
    arrive_expecting(state.full(), t.rows_bytes());
#pragma unroll 1
    for (int row = 0; row < t.rows(); ++row) {
      const Coord first = t.box.coord(row * t.box.axes[2]);
      const int at[5] = {origin.at[2] - t.lead, origin.at[1] + static_cast<int>(first.at[1]),
                         origin.at[0] + static_cast<int>(first.at[0]), origin.channel,
                         origin.sample + static_cast<int>(first.sample)};
      load_box(rows_of(state) + row * t.row_bytes(), map, at, state.full());
    }
  }

  /// `thread` counts among the warps that transpose.
  template <LineTile kTile>
  static void transpose(unsigned index, char* tile, unsigned thread) {
    const State state(index);
    state.consumer_wait();
    if constexpr (sizeof(T) == 2) {
      transpose_matrices<kTile>(rows_of(state), tile, thread);
    } else {
      transpose_words<kTile>(rows_of(state), tile, thread);
    }
    // Hazard: wgmma reads what these stores wrote, and the TMA overwrites some of it.
    fence_proxy_async();
    state.consumer_release();
  }

 private:
  using State = PipelineState<(kStages > 0 ? kStages : 1), 2>;

  static char* rows_of(const State& state) {
    return tiles() + kStart + state.stage() * kStageBytes;
  }

  /// A warp moves a vector of 32 channels in two instructions, and has a few of those under way.
  /// The columns that lie beside the box must go somewhere, and go back to where the vector was.
  template <LineTile kTile>
  static void transpose_matrices(char* rows, char* tile, unsigned thread) {
    constexpr LineTile t = kTile;
    constexpr int kHalves = t.line_bytes / sizeof(T) / 32;
    constexpr int kBatch = 4 / kHalves;
    constexpr unsigned kVectors = t.vectors().count();
    constexpr unsigned kAlong = t.vectors().axes[2];
    constexpr int kPitch = t.row_chunks() * kChunkBytes;
    const unsigned lane = thread % 32;
    const unsigned warp = same_in_warp(thread / 32);
    const auto exists = [&](unsigned round) {
      return (round + 1) * kWarps <= kVectors || round * kWarps + warp < kVectors;
    };
#pragma unroll
    for (unsigned first = 0; first * kWarps < kVectors; first += kBatch) {
      unsigned words[kBatch * kHalves][4];
      char* places[kBatch * kHalves];
#pragma unroll
      for (int i = 0; i < kBatch * kHalves; ++i) {
        if (!exists(first + i / kHalves)) break;
        const unsigned vector = (first + i / kHalves) * kWarps + warp;
        const unsigned row = vector / kAlong;
        const int column = vector % kAlong * 8 + lane % 8 - t.lead;
        char* const from = rows + row * t.row_bytes() + vector % kAlong * kChunkBytes +
                           (i % kHalves * 32 + lane) * kPitch;
        const unsigned to = t.offset(row * t.box.axes[2] + column, lane / 8) ^ i % kHalves * 64;
        const bool is_whole = t.lead == 0 && t.box.axes[2] % 8 == 0;
        places[i] = is_whole || within(column, t.box.axes[2]) ? tile + to : from;
        load_matrices<4, true>(words[i], from);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kHalves; ++i) {
        if (!exists(first + i / kHalves)) break;
        store_matrices<false>(places[i], words[i]);
      }
    }
  }

  /// A thread gathers and rounds one line at a time.
  template <LineTile kTile>
  static void transpose_words(const char* rows, char* tile, unsigned thread) {
    constexpr LineTile t = kTile;
    constexpr int kChunks = t.line_bytes / kChunkBytes;
    constexpr unsigned kWidth = t.box.axes[2];
#pragma unroll 1
    for (unsigned line = thread; line < t.box.count(); line += 32 * kWarps) {
      const float* const first =
          reinterpret_cast<const float*>(rows + line / kWidth * t.row_bytes()) + line % kWidth +
          t.lead;
      Pack<unsigned, 4> chunks[kChunks];
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        chunks[i / 4].words[i % 4] = round_to_tf32(first[i * t.row_chunks() * t.vector]);
      }
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        chunks[i].store(reinterpret_cast<unsigned*>(tile + (t.offset(line, 0) ^ i * kChunkBytes)));
      }
    }
  }
};

}  // namespace faltung::gpu::kernels
