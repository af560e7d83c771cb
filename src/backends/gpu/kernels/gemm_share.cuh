// Which part of an implicit GEMM a block has, and where its jobs and stages lie in the tensors.
#pragma once

#include "panel.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm>
class Share {
 public:
  /// Blocks with neighbouring indices read the same boxes at about the same time.
  Share(const Pointers& pointers, const GemmArguments& arguments, int index)
      : pointers(pointers), arguments(arguments) {
    column_block_ = arguments.column_blocks.peel(index);
    bundle_ = arguments.bundles.peel(index);
    split_ = index;
  }

  const Pointers& pointers;
  const GemmArguments& arguments;

  /// Among those of all bundles.
  int column_block() const { return bundle_ * arguments.column_blocks.value + column_block_; }
  int jobs() const { return (arguments.jobs - split_ - 1) / arguments.splits + 1; }
  int batch() const { return static_cast<int>(arguments.geometry.batch); }
  T* target() const { return static_cast<T*>(kGemm.reversed ? pointers.x : pointers.y); }

  int first_target_channel() const {
    return bundle_ * arguments.bundle * arguments.target_channels +
           column_block_ * kGemm.columns.channels;
  }
  /// How many of the block's channels exist.
  int target_channels() const {
    constexpr int kChannels = kGemm.columns.channels;
    return min(groups() * arguments.target_channels - column_block_ * kChannels, kChannels);
  }

  /// Of the block's i-th job.
  Corner target_corner(int i) const {
    constexpr Gemm g = kGemm;
    Corner corner = first_cell(i);
    corner.channel = first_target_channel();
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      corner.at[a] = corner.at[a] * g.period[a] - arguments.axes[a].shift;
    }
    return corner;
  }

  template <class Await>
  void fill_source(int i, int stage, char* panel, const Await& await_room) const {
    constexpr Gemm g = kGemm;
    const int channel = arguments.plane_blocks.peel(stage) * g.source.planes * g.source.width;
    Corner corner = first_cell(i);
    corner.channel = bundle_ * arguments.bundle * arguments.source_channels + channel;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const int part = arguments.parts[a].peel(stage) * g.part[a] * g.dilation[a];
      const int start = corner.at[a] * g.source.axes[a].period + part;
      corner.at[a] = (a == 2 ? (start - g.lead) * g.source.fold : start) - arguments.axes[a].pad;
    }
    PanelFiller<T, kGemm.source, g.crew.held_words>(g.reversed ? pointers.y : pointers.x,
                                                    arguments.source, batch(), corner,
                                                    groups() * arguments.source_channels - channel)
        .fill(panel, await_room);
  }

 private:
  int groups() const {
    return min(static_cast<int>(arguments.geometry.groups) - bundle_ * arguments.bundle,
               arguments.bundle);
  }

  Corner first_cell(int i) const {
    constexpr Gemm g = kGemm;
    int job = split_ + i * arguments.splits;
    Corner corner{};
#pragma unroll
    for (int a = 2; a >= 0; --a) corner.at[a] = arguments.boxes[a].peel(job) * g.box[a];
    corner.sample = job * g.samples;
    return corner;
  }

  int column_block_;
  int bundle_;
  int split_;
};

}  // namespace faltung::gpu::kernels
