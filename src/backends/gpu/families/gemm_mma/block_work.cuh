// Which part of an implicit GEMM a block has, and where its jobs and k-tiles lie in the tensors.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/gemm_mma/tile_loader.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig>
class BlockWork {
 public:
  /// Blocks with neighbouring indices read the same boxes at about the same time.
  BlockWork(const Pointers& pointers, const GemmArguments& arguments, int index)
      : pointers(pointers), arguments(arguments) {
    column_block_ = arguments.column_blocks.divmod(index);
    bundle_ = arguments.bundles.divmod(index);
    split_ = index;
  }

  const Pointers& pointers;
  const GemmArguments& arguments;

  /// The index of the block's columns among those of all bundles.
  int column_block() const { return bundle_ * arguments.column_blocks.value + column_block_; }
  int jobs() const { return (arguments.jobs - split_ - 1) / arguments.splits + 1; }
  int batch() const { return static_cast<int>(arguments.problem.batch); }
  T* target() const { return static_cast<T*>(kConfig.reversed ? pointers.x : pointers.y); }
  Epilogue<T> epilogue() const {
    return {pointers, arguments.problem.epilogue, kConfig.accumulate};
  }

  int first_target_channel() const {
    return bundle_ * arguments.bundle * arguments.target_channels +
           column_block_ * kConfig.columns.channels;
  }
  /// How many of the block's channels exist.
  int target_channels() const {
    constexpr int kChannels = kConfig.columns.channels;
    return min(groups() * arguments.target_channels - column_block_ * kChannels, kChannels);
  }

  /// Where the block's i-th job starts in the target.
  Origin target_origin(int i) const {
    constexpr GemmConfig g = kConfig;
    Origin origin = first_cell(i);
    origin.channel = first_target_channel();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      origin.at[a] = origin.at[a] * g.period[a] - arguments.axes[a].shift;
    }
    return origin;
  }

  template <class Await>
  void fill_source(int i, int k_tile, char* tile, const Await& producer_acquire) const {
    constexpr GemmConfig g = kConfig;
    const int channel = arguments.plane_blocks.divmod(k_tile) * g.source.planes * g.source.width;
    Origin origin = first_cell(i);
    origin.channel = bundle_ * arguments.bundle * arguments.source_channels + channel;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const int part = arguments.parts[a].divmod(k_tile) * g.part[a] * g.dilation[a];
      const int start = origin.at[a] * g.source.axes[a].period + part;
      origin.at[a] = (a == 2 ? (start - g.lead) * g.source.fold : start) - arguments.axes[a].pad;
    }
    TileLoader<T, kConfig.source, g.pipeline.held_words, kHasBorders>(
        g.reversed ? pointers.y : pointers.x, arguments.source, batch(), origin,
        groups() * arguments.source_channels - channel)
        .fill(tile, producer_acquire);
  }

 private:
  int groups() const {
    return min(static_cast<int>(arguments.problem.groups) - bundle_ * arguments.bundle,
               arguments.bundle);
  }

  Origin first_cell(int i) const {
    constexpr GemmConfig g = kConfig;
    int job = split_ + i * arguments.splits;
    Origin origin{};
#pragma unroll
    for (int a = 2; a >= 0; --a) origin.at[a] = arguments.boxes[a].divmod(job) * g.box[a];
    origin.sample = job * g.samples;
    return origin;
  }

  int column_block_;
  int bundle_;
  int split_;
};

}  // namespace faltung::gpu::kernels
