// A block's steps, and the shares that its warps and threads have in each.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/grouped_pixels/config.hpp"

namespace faltung::gpu::kernels {

template <class T, GroupedPixelsConfig kConfig>
T* source_of(const Pointers& pointers) {
  return static_cast<T*>(kConfig.reversed ? pointers.y : pointers.x);
}

template <class T, GroupedPixelsConfig kConfig>
T* target_of(const Pointers& pointers) {
  if constexpr (!kConfig.reversed) return static_cast<T*>(pointers.y);
  return static_cast<T*>(kConfig.has_gradient() ? pointers.dx : pointers.x);
}

/// One slice of the source in one job.
struct PixelStep {
  Origin job;  ///< In the target.
  int slice;   ///< Counted from the job's first.
};

/// Blocks with neighbouring indices have the slabs of one box, and then the boxes next to it.
template <GroupedPixelsConfig kConfig>
class PixelSteps {
 public:
  explicit PixelSteps(const GroupedPixelsArguments& arguments)
      : split(blockIdx.x), arguments_(arguments) {
    slab = arguments.slabs.divmod(split);
    count = ((arguments.jobs - 1 - split) / arguments.splits + 1) * arguments.steps.value;
  }

  int split;
  int slab;
  int count;

  bool starts_job(int index) const {
    return kConfig.axes[0].kernel == 1 || arguments_.steps.divmod(index) == 0;
  }

  PixelStep at(int index) const {
    constexpr GroupedPixelsConfig c = kConfig;
    PixelStep step{.job = {.channel = slab * c.target().chunks * kOctet}};
    if constexpr (c.axes[0].kernel > 1) step.slice = arguments_.steps.divmod(index);
    int job = split + index * arguments_.splits;
    step.job.at[2] = arguments_.boxes[2].divmod(job) * c.axes[2].box;
    step.job.at[1] = arguments_.boxes[1].divmod(job) * c.axes[1].box;
    step.job.at[0] = arguments_.boxes[0].divmod(job) * arguments_.walk;
    step.job.sample = job;
    return step;
  }

  Origin source_origin(const PixelStep& step) const {
    constexpr GroupedPixelsConfig c = kConfig;
    Origin origin{step.job.sample, slab * c.source().chunks * kOctet};
#pragma unroll
    for (int a = 0; a < 3; ++a)
      origin.at[a] = step.job.at[a] * c.axes[a].stride + arguments_.start[a];
    origin.at[0] += step.slice;
    return origin;
  }

  /// Of the target's slice that meets the step's source at this tap of the depth. It lies outside
  /// the tensor unless the job has it.
  Origin target_origin(const PixelStep& step, int tap) const {
    Origin origin = step.job;
    origin.at[0] = within(step.slice - tap, arguments_.walk) ? origin.at[0] + step.slice - tap : -1;
    return origin;
  }

  static char* source_box(unsigned step) {
    constexpr int kBytes = kConfig.stage_bytes();
    return shared_memory() + step % kConfig.stages * kBytes;
  }
  static char* factor_box(unsigned step) {
    constexpr int kStart = kConfig.source().bytes();
    return source_box(step) + kStart;
  }
  static char* results_box(unsigned step) {
    constexpr int kStart = kConfig.results_start();
    constexpr int kBytes = kConfig.target().bytes();
    return shared_memory() + kStart + step % 2 * kBytes;
  }

 private:
  const GroupedPixelsArguments& arguments_;
};

/// A thread's share of a box.
template <GroupedPixelsConfig kConfig, PixelBox kBox>
struct BoxShare {
  static constexpr BoxThreads kThreads = kConfig.threads_of(kBox);

  unsigned thread = fresh_thread_index();
  int channel = thread % kThreads.vectors * kConfig.vector;
  int first_column = thread / kThreads.vectors % kThreads.columns;
  int first_row = thread / kThreads.vectors / kThreads.columns;

  /// Calls `visit(index, rows on, columns on, offset in shared memory)`, from the thread's first
  /// pixel.
  template <class Visit>
  void for_each_pixel(const Visit& visit) const {
    constexpr PixelBox box = kBox;
    constexpr BoxThreads step = kThreads;
    constexpr int kRounds = (box.rows - 1) / step.rows + 1;
    if (step.count() < kConfig.threads() && thread >= step.count()) return;
    const int first = (first_row * box.columns + first_column) * box.pitch() + 2 * channel;
#pragma unroll
    for (int column = 0; column < box.columns; column += step.columns) {
      if (column + step.columns > box.columns && first_column >= box.columns - column) break;
#pragma unroll
      for (int row = 0; row < box.rows; row += step.rows) {
        if (row + step.rows > box.rows && first_row >= box.rows - row) break;
        visit(column / step.columns * kRounds + row / step.rows, row, column,
              box.place(first + (row * box.columns + column) * box.pitch()));
      }
    }
  }
};

/// A warp's place among those of its block, if its bundle's teams have so many parts.
template <GroupedPixelsConfig kConfig, unsigned kParts>
struct PixelWarp {
  static constexpr unsigned kTeams = kConfig.warps / kParts;

  unsigned lane = threadIdx.x % 32;
  unsigned part = threadIdx.x / 32 % kParts;
  unsigned team = threadIdx.x / 32 / kParts % kTeams;
  unsigned bundle = threadIdx.x / 32 / kParts / kTeams;

  /// In the box, from one in the warp's i-th tile.
  int position(int i, int in_tile) const {
    return static_cast<int>(team) * kTilePositions + in_tile + i * int{kTeams} * kTilePositions;
  }
  /// The bundle's first channel in the slab.
  int source_start() const { return bundle * kConfig.source_octets() * kOctet; }
  int target_start() const { return bundle * kConfig.target_octets() * kOctet; }
};

}  // namespace faltung::gpu::kernels
