// The weight pass. A block keeps some filters as its rows and some k-tiles of the forward pass as
// its columns, and sums over the positions of its jobs. The taps of a part are panels of one
// product, which lie a few lines apart in the same box. It leaves its partial sums in the
// workspace: of a bundle's product, only the blocks on the diagonal.
#pragma once

#include "backends/gpu/device/pipeline.cuh"
#include "backends/gpu/families/gemm_wgmma/amender.cuh"
#include "backends/gpu/families/gemm_wgmma/ptx.cuh"

namespace faltung::gpu::kernels {

template <class T, WgmmaGradConfig kConfig>
class WgmmaWeightGrad {
 public:
  /// Blocks with neighbouring indices read the same boxes at about the same time.
  WgmmaWeightGrad(const Pointers& pointers, const WgmmaGradArguments& arguments)
      : pointers_(pointers), arguments_(arguments), split_(blockIdx.x) {
    first_k_tile_ = arguments.column_blocks.divmod(split_) * kConfig.k_tiles;
    int row_block = arguments.row_blocks.divmod(split_);
    if constexpr (kConfig.grouped) {
      bundle_ = row_block;
      row_block = arguments.bundle.row_blocks.divmod(bundle_);
    }
    first_row_ = bundle_ * arguments.bundle.target_channels +
                 row_block * kConfig.row_matrices() * kWarpgroupRows;
  }

  void prepare() const {
    constexpr WgmmaGradConfig g = kConfig;
    if (threadIdx.x == 0) {
      prefetch_map(arguments_.source_map);
      prefetch_map(arguments_.target_map);
      if constexpr (kSource.amended) Landed::prepare(1, 1);
      // One lane of each warp releases a stage.
      State::prepare(kSource.amended ? 32 * kAmendingWarps : 1, 4 * g.pipeline.consumers);
    }
    // The lines that round a box up to whole steps are never written again.
    if (2 * kGroupLines * kSteps > g.windows.cells.count()) set(tiles(), kOnesStart, 0);
    if constexpr (g.bias) set(tiles() + kOnesStart, kTileAlignment, T::kOnes);
  }

  void produce(int /*producer*/) const {
    const int thread = threadIdx.x % kWarpgroupThreads;
    if (same_in_warp(thread / 32) < 4 - kAmendingWarps) {
      if (thread == 0) copy_boxes();
    } else if constexpr (kSource.amended) {
      amend_boxes();
    }
    launch_dependents();
  }

  void consume(int consumer) const {
    constexpr WgmmaGradConfig g = kConfig;
    const int first_matrix = g.shares_panels ? 0 : consumer * kMatrices;
    const int first_panel = g.shares_panels ? consumer * kPanels : 0;
    const int panel_start = same_in_warp(g.panel_start(first_panel) / kChunkBytes);
    const bool sums_bias = g.bias && first_k_tile_ == 0 && first_panel == 0;
    float sums[kMatrices][kColumns / 2] = {};
    float bias_sums[kMatrices][4] = {};

    unsigned index = 0;
#pragma unroll 1
    for (int job = split_; job < arguments_.jobs; job += arguments_.splits, ++index) {
      const State state(index);
      const int stage = tiles_in_chunks() + state.stage() * (kStageBytes / kChunkBytes);
      const int rows = stage + first_matrix * (kMatrixBytes / kChunkBytes);
      state.consumer_wait();
      // With the first step issued, the products of the stage before are awaited.
      multiply<0, 1>(rows, stage + panel_start, sums);
      wgmma_wait<1>();
      if (index > 0 && threadIdx.x % 32 == 0) State(index - 1).consumer_release();
      multiply<1, kSteps>(rows, stage + panel_start, sums);
      if constexpr (g.bias) {
        if (sums_bias) add_rows(rows, bias_sums);
      }
    }
    await_products(sums);
    if constexpr (g.bias) await_products(bias_sums);

    const unsigned thread = fresh_thread_index() % unsigned{kWarpgroupThreads};
    const int row = first_row_ + first_matrix * kWarpgroupRows + thread / 32 * 16 + thread % 32 / 4;
    write_partials(row, first_panel, thread % 4 * 2, sums);
    if (sums_bias && thread % 4 == 0) write_bias_partials(row, bias_sums);
  }

 private:
  using State = PipelineState<kConfig.pipeline.stages>;
  using Landed = Landing<kConfig.pipeline.stages>;
  static constexpr LineTile kSource = kConfig.windows.source;
  static constexpr int kAmendingWarps = WgmmaGradConfig::kAmendingWarps;
  static constexpr int kMatrices = kConfig.pipeline.matrices;
  static constexpr int kColumns = kConfig.columns();
  static constexpr int kPanels = kConfig.panels();
  static constexpr int kPanelColumns = kColumns / kPanels;
  static constexpr int kSteps = kConfig.steps();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  static constexpr int kMatrixBytes = kConfig.target.bytes();
  static constexpr int kOnesStart = kConfig.pipeline.stages * kStageBytes;
  static constexpr int kRowGroupBytes = kGroupLines * kLongestLine;
  // Panels overlap, which memcheck does not know, so it cannot check what a product reads.
  static_assert(kConfig.panel_start(kConfig.k_tiles* kConfig.windows.part.count() - 1) +
                    kConfig.group_start(2 * kSteps - 1) + kGroupLines * kSource.line_bytes <=
                kStageBytes);

  static char* stage_of(const State& state) { return tiles() + state.stage() * kStageBytes; }

  /// The whole block does this.
  static void set(char* start, int bytes, unsigned word) {
    for (int i = threadIdx.x * kChunkBytes; i < bytes; i += blockDim.x * kChunkBytes) {
      Pack<unsigned, 4>{word, word, word, word}.store(reinterpret_cast<unsigned*>(start + i));
    }
  }

  /// The filter at which the block's bundle ends.
  int bundle_end() const {
    const DeviceProblem& p = arguments_.problem;
    const auto own = static_cast<int>(p.out_channels);
    if constexpr (!kConfig.grouped) return own;
    return min((bundle_ + 1) * arguments_.bundle.target_channels, static_cast<int>(p.groups) * own);
  }

  Origin first_cell(int job) const {
    constexpr Extents cells = kConfig.windows.cells;
    Origin origin{};
#pragma unroll
    for (int a = 2; a >= 0; --a) origin.at[a] = arguments_.boxes[a].divmod(job) * cells.axes[a];
    origin.sample = job * cells.samples;
    return origin;
  }

  /// A k-tile's first channel in the bundle, and its first tap along each axis.
  Origin first_weight(int k_tile) const {
    constexpr Extents part = kConfig.windows.part;
    Origin first{.channel = arguments_.channel_blocks.divmod(k_tile) * kPanelColumns};
#pragma unroll
    for (int a = 2; a >= 0; --a) first.at[a] = arguments_.parts[a].divmod(k_tile) * part.axes[a];
    return first;
  }

  /// Calls `visit(whether it is of x, origin, start in the stage, index)` for each box of each job,
  /// and then `finish(index)` for the job. The index counts the block's jobs.
  template <class Visit, class Finish>
  void for_each_box(const Visit& visit, const Finish& finish) const {
    constexpr WgmmaGradConfig g = kConfig;
    const DeviceProblem& p = arguments_.problem;
    unsigned index = 0;
#pragma unroll 1
    for (int job = split_; job < arguments_.jobs; job += arguments_.splits, ++index) {
      Origin cell = first_cell(job);
#pragma unroll 1
      for (int m = 0; m < g.row_matrices(); ++m) {
        cell.channel = first_row_ + m * kWarpgroupRows;
        visit(false, cell, m * kMatrixBytes, index);
      }
#pragma unroll 1
      for (int i = 0; i < g.k_tiles; ++i) {
        // Past the last k-tile, that one stands in.
        Origin origin = first_weight(min(first_k_tile_ + i, arguments_.k_tiles - 1));
        origin.sample = cell.sample;
        origin.channel += bundle_ * arguments_.bundle.source_channels;
#pragma unroll
        for (int a = 0; a < 3; ++a) {
          origin.at[a] = cell.at[a] * static_cast<int>(p.axes[a].stride) +
                         origin.at[a] * g.windows.dilation[a] - static_cast<int>(p.axes[a].pad);
        }
        visit(true, origin, g.source_start(i), index);
      }
      finish(index);
    }
  }

  /// One thread gives the TMA its orders.
  void copy_boxes() const {
    constexpr int kBytes =
        kConfig.row_matrices() * kConfig.target.box_bytes() + kConfig.k_tiles * kSource.box_bytes();
    for_each_box(
        [&](bool of_x, const Origin& origin, int start, unsigned index) {
          const State state(index);
          Barrier* const landed = kSource.amended ? Landed(index).full() : state.full();
          if (start == 0) state.producer_acquire(), arrive_expecting(landed, kBytes);
          load_box(stage_of(state) + start, of_x ? arguments_.source_map : arguments_.target_map,
                   origin, landed);
        },
        [](unsigned /*index*/) {});
  }

  void amend_boxes() const {
    for_each_box(
        [&](bool of_x, const Origin& origin, int start, unsigned index) {
          if (!of_x) return;
          const unsigned thread =
              fresh_thread_index() % unsigned{kWarpgroupThreads} - 32 * (4 - kAmendingWarps);
          Amender<T, kSource, kAmendingWarps, false>(pointers_, arguments_.problem,
                                                     arguments_.source, origin, thread)
              .amend(stage_of(State(index)) + start, [&] { Landed(index).consumer_wait(); });
        },
        [](unsigned index) { State(index).template producer_commit<false>(); });
  }

  // The addresses of these three are in chunks.
  static WgmmaOperand rows_at(int rows, int matrix, int step) {
    return describe_lines<kLongestLine>(
        rows + (matrix * kMatrixBytes + 2 * step * kRowGroupBytes) / kChunkBytes, kRowGroupBytes);
  }

  template <int kFirst, int kEnd>
  static void multiply(int rows, int panel, float (&sums)[kMatrices][kColumns / 2]) {
    constexpr WgmmaGradConfig g = kConfig;
    constexpr int kPanelBytes = kPanels > 1 ? g.panel_start(1) - g.panel_start(0) : kChunkBytes;
    wgmma_fence();
#pragma unroll
    for (int step = kFirst; step < kEnd; ++step) {
      const int start = g.group_start(2 * step);
      const WgmmaOperand columns = describe_lines<kSource.line_bytes>(
          panel + start / kChunkBytes, g.group_start(2 * step + 1) - start, kPanelBytes);
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) add_product(sums[m], rows_at(rows, m, step), columns);
    }
    wgmma_commit();
  }

  static void add_rows(int rows, float (&sums)[kMatrices][4]) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kMatrices; ++i) {
      add_product(sums[i % kMatrices], rows_at(rows, i % kMatrices, i / kMatrices),
                  describe_lines<kLongestLine>(tiles_in_chunks() + kOnesStart / kChunkBytes, 0));
    }
    wgmma_commit();
  }

  float* partials() const {
    return static_cast<float*>(pointers_.workspace) + split_ * arguments_.split_size;
  }

  void write_partials(int row, int first_panel, int column,
                      const float (&sums)[kMatrices][kColumns / 2]) const {
    constexpr Extents part = kConfig.windows.part;
    const DeviceProblem& p = arguments_.problem;
    const auto channels = static_cast<int>(p.in_channels);
    const auto row_size = static_cast<int>(p.taps()) * channels;
    int skipped[2 * kMatrices] = {};  // The bundle's channels before those of each row's group.
#pragma unroll
    for (int half = 0; kConfig.grouped && half < 2 * kMatrices; ++half) {
      const int filter = row + half / 2 * kWarpgroupRows + half % 2 * 8;
      skipped[half] = filter / static_cast<int>(p.out_channels) * channels -
                      bundle_ * arguments_.bundle.source_channels;
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int k_tile = first_k_tile_ + (first_panel + panel) / part.count();
      const Origin first = first_weight(k_tile);
      const Coord in_part = part.coord((first_panel + panel) % part.count());
      bool exists = k_tile < arguments_.k_tiles;
      int tap = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const int at = first.at[a] + in_part.at[a];
        exists &= at < p.axes[a].kernel;
        tap = tap * static_cast<int>(p.axes[a].kernel) + at;
      }
#pragma unroll
      for (int half = 0; half < 2 * kMatrices; ++half) {
        const int filter = row + half / 2 * kWarpgroupRows + half % 2 * 8;
        const int start = first.channel - skipped[half];
        const int left = exists && filter < bundle_end() ? channels - start : 0;
        float* const to = partials() + filter * row_size + tap * channels + start + column;
#pragma unroll
        for (int i = 0; i < kPanelColumns; i += 8) {
          const float* const pair = &sums[half / 2][(panel * kPanelColumns + i) / 2 + half % 2 * 2];
          if (kConfig.grouped && start + i + column < 0) continue;
          if (i + column < left) Pack<float, 2>::of(pair).store(to + i);
        }
      }
    }
  }

  void write_bias_partials(int row, const float (&sums)[kMatrices][4]) const {
    const DeviceProblem& p = arguments_.problem;
#pragma unroll
    for (int half = 0; half < 2 * kMatrices; ++half) {
      const int filter = row + half / 2 * kWarpgroupRows + half % 2 * 8;
      if (filter < bundle_end()) partials()[p.weights() + filter] = sums[half / 2][half % 2 * 2];
    }
  }

  const Pointers& pointers_;
  const WgmmaGradArguments& arguments_;
  int split_;
  int bundle_ = 0;
  int first_k_tile_;
  int first_row_;
};

template <class T, WgmmaGradConfig kConfig>
void wgmma_weight_grad(const Pointers& pointers, const WgmmaGradArguments& arguments) {
  run_warpgroups<kConfig.pipeline>(WgmmaWeightGrad<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
