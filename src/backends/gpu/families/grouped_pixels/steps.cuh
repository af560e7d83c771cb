// A block's steps, and moving their boxes between global and shared memory.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/grouped_pixels/config.hpp"

namespace faltung::gpu::kernels {

/// Keeps the compiler from working out all addresses ahead of the loop, and holding them.
inline int afresh(int offset) {
  asm volatile("" : "+r"(offset));
  return offset;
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

 private:
  const GroupedPixelsArguments& arguments_;
};

/// A thread's share of a box.
template <GroupedPixelsConfig kConfig, PixelBox kBox>
struct BoxShare {
  static constexpr int kVector = kConfig.vector;
  static constexpr BoxThreads kThreads = kConfig.threads_of(kBox);

  unsigned thread = fresh_thread_index();
  int channel = thread % kThreads.vectors * kVector;
  int first_column = thread / kThreads.vectors % kThreads.columns;
  int first_row = thread / kThreads.vectors / kThreads.columns;

  bool is_idle() const { return kThreads.count() < kConfig.threads() && thread >= kThreads.count(); }

  /// Calls `visit(rows on, columns on, offset in shared memory)`, from the thread's first pixel.
  template <class Visit>
  void for_each_pixel(const Visit& visit) const {
    constexpr PixelBox box = kBox;
    constexpr BoxThreads step = kThreads;
    if (is_idle()) return;
    const int first = (first_row * box.columns + first_column) * box.pitch() + 2 * channel;
#pragma unroll
    for (int column = 0; column < box.columns; column += step.columns) {
      if (column + step.columns > box.columns && first_column >= box.columns - column) break;
#pragma unroll
      for (int row = 0; row < box.rows; row += step.rows) {
        if (row + step.rows > box.rows && first_row >= box.rows - row) break;
        visit(row, column, box.place(first + (row * box.columns + column) * box.pitch()));
      }
    }
  }

  /// Calls `visit(place in the tensor, offset in shared memory, whether the tensor has it)`.
  template <class T, class Visit>
  void for_each_vector(T* data, const PixelTensor& tensor, const Origin& origin,
                       const Visit& visit) const {
    const int own_channel = origin.channel + channel;
    const int own_row = origin.at[1] + first_row;
    const int own_column = origin.at[2] + first_column;
    const bool exists = own_channel < tensor.channels && within(origin.at[0], tensor.extent[0]);
    const int rows = exists ? tensor.extent[1] : 0;
    T* const sample = data + origin.sample * tensor.sample_stride;
    const unsigned first = own_channel + tensor.offset(origin.at[0], own_row, own_column);
    for_each_pixel([&](int row, int column, int offset) {
      visit(advance(sample, first + tensor.offset(0, row, column), sizeof(T)), offset,
            within(own_row + row, rows) & within(own_column + column, tensor.extent[2]));
    });
  }

  /// Starts the copies. What lies outside the tensor becomes zero.
  template <class T>
  void load(char* box, const T* data, const PixelTensor& tensor, const Origin& origin) const {
    for_each_vector(data, tensor, origin, [&](const T* from, int to, bool inside) {
      copy_or_clear<kVector * sizeof(T)>(box + to, from, inside);
    });
  }

  template <class T>
  void store(const char* box, T* data, const PixelTensor& tensor, const Origin& origin) const {
    for_each_vector(data, tensor, origin, [&](T* to, int from, bool inside) {
      store_if(to, Pack<T, kVector>::load(reinterpret_cast<const T*>(box + from)).words, inside);
    });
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
