// Storing a consumer's sums. A lane has two rows of each matrix, which are channels, and two
// adjacent columns of every eight. Both layouts go through shared memory, to leave in whole lines.
#pragma once

#include "backends/gpu/families/gemm_wgmma/block_tiles.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"
#include "backends/gpu/families/norm/layer_sums.cuh"

namespace faltung::gpu::kernels {

template <WgmmaConfig kConfig>
using WgmmaSums = float[kConfig.pipeline.matrices][kConfig.columns / 2];

template <WgmmaConfig kConfig>
inline constexpr bool kHasInputs = kConfig.accumulate || kFusion.residual || kFusion.primal;

/// For a lane's rows.
template <class T, WgmmaConfig kConfig>
using LanePrologue = SummingPrologue<T, 2 * kConfig.pipeline.matrices>;

/// This lane's i-th row, from the consumer's first on.
inline int lane_row(int i) {
  return i / 2 * kWarpgroupRows + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
}

template <WgmmaConfig kConfig>
char* staging_of(int consumer) {
  return tiles() + kConfig.results_start() + consumer * kConfig.consumer_bytes();
}

/// Channels-last. The results are transposed into a box, which the TMA takes from there. The
/// epilogue's inputs, or the primal, arrive in the same box, while the products are formed.
template <class T, WgmmaConfig kConfig>
class BoxStore {
 public:
  /// One thread calls this, and a barrier for the whole block follows.
  static void prepare() {
    for (int i = 0; i < kConfig.pipeline.consumers; ++i) start_barrier(input_barrier(i), 1);
  }

  BoxStore(const BlockTiles<T, kConfig>& block, int consumer)
      : block_(block), consumer_(consumer) {}

  /// The whole warpgroup calls these three in turn, or leaves out the last. `origin` has the
  /// consumer's first channel.
  void start(const Origin& origin) const {
    if (!kHasInputs<kConfig> || !is_leader()) return;
    await_stored_boxes();
    arrive_expecting(input_barrier(consumer_), kMatrices * kBox.box_bytes());
    for_each_box(origin, [&](char* box, const Origin& at) {
      load_box(box, block_.arguments.input_map, at, input_barrier(consumer_));
    });
  }

  void acquire() {
    if constexpr (kHasInputs<kConfig>) {
      await_phase(input_barrier(consumer_), parity_);
      parity_ ^= 1;
    } else {
      if (is_leader()) await_stored_boxes();
      await_warpgroup(consumer_);
    }
  }

  void store(const Origin& origin, const WgmmaSums<kConfig>& sums,
             LanePrologue<T, kConfig>& prologue) const {
    constexpr LineTile box = kBox;
    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    char* const row = staging_of<kConfig>(consumer_) + box.offset(thread % 32 / 16 * 8 + thread % 8,
                                                                  thread / 32 * 2 + thread / 8 % 2);
    unsigned inside = 0;  // A bit for each column, from the lane's first on.
#pragma unroll
    for (int column = 0; column < kConfig.columns; column += 16) {
      if (kFusion.primal && kFusion.affine && column % 32 == 0)
        inside = lanes_with(block_.has_cell(origin, column + thread % 32)) >> thread % 4 * 2;
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        char* const place = row + m * box.bytes() + column * box.line_bytes;
        unsigned words[4] = {};
        if constexpr (kHasInputs<kConfig>) load_matrices<4, true>(words, place);
#pragma unroll
        for (int i = 0; i < 4 && column + i / 2 * 8 < kConfig.columns; ++i) {
          float pair[2] = {sums[m][column / 2 + 2 * i], sums[m][column / 2 + 2 * i + 1]};
          const float inputs[2] = {T::low(words[i]), T::high(words[i])};
#pragma unroll
          for (int e = 0; kHasInputs<kConfig> && e < 2; ++e) {
            const bool counts = (inside >> (column % 32 + i / 2 * 8 + e) & 1) != 0;
            pair[e] = kFusion.primal ? prologue.take_back(2 * m + i % 2, inputs[e], pair[e], counts)
                                     : pair[e] + inputs[e];
          }
          words[i] = block_.epilogue().template result<2>(pair).words[0];
        }
        store_matrices<true>(place, words);
      }
    }
    // Hazard: the TMA reads what ordinary stores wrote.
    fence_proxy_async();
    await_warpgroup(consumer_);
    if (!is_leader()) return;
    for_each_box(origin, [&](char* from, const Origin& at) {
      const WgmmaArguments& arguments = block_.arguments;
      const int rows = block_.target_start() + arguments.bundle.target_channels - at.channel;
      if (!kConfig.grouped || rows >= kWarpgroupRows) {
        store_box(from, arguments.target_map, at);
      } else if (rows > 0) {
        store_box(from, arguments.edge_map, at);
      }
    });
  }

  /// After this and a barrier, the warpgroup may write over what it has stored.
  void await_writes() const {
    if (is_leader()) await_written_boxes();
  }

  /// Shared memory must outlast the copies.
  void finish() const {
    if (is_leader()) await_stored_boxes();
  }

 private:
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr LineTile kBox = kConfig.results();

  static bool is_leader() { return threadIdx.x % kWarpgroupThreads == 0; }
  /// These lie after the second ring's own.
  static Barrier* input_barrier(int consumer) {
    return reinterpret_cast<Barrier*>(shared_memory()) + kBarriersPerRing + 2 * kMaxStages +
           consumer;
  }

  template <class Visit>
  void for_each_box(Origin origin, const Visit& visit) const {
    constexpr int kBytes = kBox.bytes();
#pragma unroll
    for (int m = 0; m < kMatrices; ++m, origin.channel += kWarpgroupRows) {
      visit(staging_of<kConfig>(consumer_) + m * kBytes, origin);
    }
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
  unsigned parity_ = 0;
};

/// Channels-first. Each warp passes its 16 rows through a strip of its own, which drops the columns
/// that lie in the halo. Its lanes then take neighbouring vectors of a few rows at a time.
template <class T, WgmmaConfig kConfig>
class StripStore {
 public:
  static void prepare() {}

  StripStore(const BlockTiles<T, kConfig>& block, int consumer)
      : block_(block), consumer_(consumer) {}

  void start(const Origin& /*origin*/) const {}
  void acquire() const {}
  void await_writes() const {}
  void finish() const {}

  void store(Origin origin, const WgmmaSums<kConfig>& sums,
             LanePrologue<T, kConfig>& /*none*/) const {
    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    const unsigned lane = thread % 32;
    Staged* const strip =
        reinterpret_cast<Staged*>(staging_of<kConfig>(consumer_)) + thread / 32 * kRows * kPitch;
    origin.channel += thread / 32 * kRows;
#pragma unroll
    for (int m = 0; m < kConfig.pipeline.matrices; ++m, origin.channel += kWarpgroupRows) {
#pragma unroll
      for (int first = 0; first < kCells; first += kStrip) {
        await_warp();
        fill_strip(first, sums[m], strip + lane / 4 * kPitch, lane % 4 * 2);
        await_warp();
#pragma unroll
        for (int start = 0; start < kStrip; start += kLanes * kVector) {
          if (first + start >= kCells) continue;
          const int cell = start + lane % kLanes * kVector;
          store_rows(origin, lane / kLanes, first + cell, strip + lane / kLanes * kPitch + cell);
        }
      }
    }
  }

 private:
  /// Sums that still lack their inputs are not rounded yet.
  using Staged = Select<kHasInputs<kConfig>, float, T>;
  static_assert(sizeof(Staged) == kConfig.staged_bytes);

  static constexpr int kRows = 16;
  static constexpr int kStrip = WgmmaConfig::kStrip;
  static constexpr int kPitch = kConfig.strip_pitch() / sizeof(Staged);
  static constexpr int kVector = kConfig.result_vector;

  /// So many lanes share a row, and so the warp stores so many rows at once.
  static constexpr int kLanes = kVector > 1 ? kStrip / kVector : 32;
  static constexpr int kRowsAtOnce = 32 / kLanes;
  static constexpr int kCells = kConfig.windows.cells.count();

  /// With the cells from `first` on. The lane's first column is `own`, and `row` its upper row.
  void fill_strip(int first, const float (&sums)[kConfig.columns / 2], Staged* row, int own) const {
    constexpr Windows w = kConfig.windows;
    constexpr int kCount = kConfig.stages_pairs() ? 2 : 1;
    const int end = first + kStrip < kCells ? first + kStrip : kCells;
#pragma unroll
    for (int i = 0; i < kConfig.columns / 4; i += kCount) {
      const int group = i / 2 * kGroupLines;
      if (group + kGroupLines <= w.cell_line(first) || group > w.cell_line(end - 1)) continue;
      // Most groups are adjacent cells of the strip, whose places are known here.
      const int start = w.cell_at(group);
      const bool is_plain = start >= first && start + 7 < end && w.cell_at(group + 7) == start + 7;
      const int cell = is_plain ? start + own + i % 2 : w.cell_at(group + own + i % 2);
      if (!is_plain && !within(cell - first, end - first)) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        staged<kCount>(&sums[i / 2 * 4 + half * 2 + i % 2])
            .store(row + 8 * half * kPitch + cell - first);
      }
    }
  }

  template <int kCount>
  Pack<Staged, kCount> staged(const float* sums) const {
    if constexpr (kHasInputs<kConfig>) {
      return Pack<float, kCount>::of(sums);
    } else {
      return block_.epilogue().template result<kCount>(sums);
    }
  }

  /// The lane's vector in each of its rows, which start at `row`.
  void store_rows(Origin origin, int row, unsigned index, const Staged* staged) const {
    const TensorRef& ref = block_.arguments.target;
    const bool inside = block_.move_to_cell(origin, index);
    origin.channel += row;
    const int rows = inside ? block_.target_end() - origin.channel : 0;
    T* to = block_.target() + ref.strides.at(origin.sample, origin.channel, origin.at);
    const T* from = block_.epilogue().input_for(to);
    const auto row_bytes = static_cast<int>(ref.strides.channel * sizeof(T));

    // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
    constexpr int kBatch = kVector > 2 ? 4 : 8;
#pragma unroll
    for (int start = 0; start < kRows; start += kBatch * kRowsAtOnce) {
      Pack<T, kVector> results[kBatch] = {};
#pragma unroll
      for (int i = 0; kHasInputs<kConfig> && i < kBatch; ++i) {
        if (start + i * kRowsAtOnce < rows) results[i] = Pack<T, kVector>::load(from);
        from = advance(from, kRowsAtOnce, row_bytes);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto own = Pack<Staged, kVector>::load(staged + (start + i * kRowsAtOnce) * kPitch);
        results[i] = finished(own, results[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * kRowsAtOnce < rows) results[i].store(to);
        to = advance(to, kRowsAtOnce, row_bytes);
      }
    }
  }

  Pack<T, kVector> finished(const Pack<Staged, kVector>& staged,
                            const Pack<T, kVector>& inputs) const {
    if constexpr (kHasInputs<kConfig>) {
      float sums[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) sums[v] = staged[v] + inputs[v];
      return block_.epilogue().template result<kVector>(sums);
    } else {
      return staged;
    }
  }

  const BlockTiles<T, kConfig>& block_;
  int consumer_;
};

}  // namespace faltung::gpu::kernels
