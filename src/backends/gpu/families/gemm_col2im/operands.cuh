// The operands of the col2im kernel's products. The order of the terms is free, so a lane has a
// chunk of adjacent channels on both sides, and that serves two steps of the tensor cores.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/families/gemm_col2im/config.hpp"

namespace faltung::gpu::kernels {

/// What a column of the product stands for.
template <Col2imConfig kConfig>
struct Col2imColumn {
  int channel;
  int tap[2];  ///< Along the last two axes.

  explicit Col2imColumn(unsigned index) {
    constexpr Col2imConfig c = kConfig;
    channel = index % c.channels;
    tap[0] = index / c.channels / c.axes[2].taps();
    tap[1] = index / c.channels % c.axes[2].taps();
  }

  bool exists() const { return tap[0] < kConfig.axes[1].kernel && tap[1] < kConfig.axes[2].kernel; }
};

/// The right operands lie at the start of shared memory: by slab, tap of the first axis, octet of
/// columns and lane.
template <class T, Col2imConfig kConfig>
struct Col2imWeights {
  using Chunk = Pack<unsigned, 4>;

  /// A barrier must follow.
  static void stage(const Pointers& pointers, const Col2imArguments& arguments) {
    constexpr Col2imConfig c = kConfig;
    constexpr int kElements = kChunkBytes / sizeof(T);
#pragma unroll 4
    for (int i = threadIdx.x; i < c.weight_chunks(); i += c.threads()) {
      const auto [slab, at] = Coord::of(i, c.axes[0].kernel, c.octets(), 32);
      const Col2imColumn<kConfig> column(at[1] * 8 + at[2] / 4);
      const int term = (4 * slab + at[2] % 4) * kElements;
      const int tap[3] = {static_cast<int>(at[0]), column.tap[0], column.tap[1]};
      const T* weight = static_cast<const T*>(pointers.w) + arguments.w_first +
                        arguments.w.at(term, column.channel, tap);
      const int terms = column.exists() ? arguments.source_channels - term : 0;
      float values[kElements];
#pragma unroll
      for (int e = 0; e < kElements; ++e, weight += arguments.w.outer) {
        values[e] = e < terms ? read(weight) : 0;
        if constexpr (sizeof(T) == 4) values[e] = __uint_as_float(round_to_tf32(values[e]));
      }
      Pack<T, kElements>::of(values).store(reinterpret_cast<T*>(shared_memory()) + i * kElements);
    }
  }

  static Chunk load(int slab, int tap, int octet) {
    constexpr Col2imConfig c = kConfig;
    const int chunk =
        ((slab * c.axes[0].kernel + tap) * c.octets() + octet) * 32 + threadIdx.x % 32;
    return Chunk::load(reinterpret_cast<const unsigned*>(shared_memory()) + 4 * chunk);
  }
};

/// A lane's run of positions in one slice of the source. It goes from global memory straight into
/// the left operands.
template <class T, Col2imConfig kConfig>
class Col2imRun {
 public:
  /// `box` is the first position of the block's box.
  Col2imRun(const Pointers& pointers, const Col2imArguments& arguments, const Origin& box)
      : strides_(arguments.source.strides) {
    constexpr Col2imConfig c = kConfig;
    const unsigned index = threadIdx.x / 4 * c.run();
    const int row = index / c.axes[2].box;
    const int column = index % c.axes[2].box;
    const int channel = threadIdx.x % 4 * kElements;
    const int at[3] = {0, box.at[1] + row, box.at[2] + column};
    first_ = static_cast<const T*>(c.reversed ? pointers.y : pointers.x) +
             strides_.at(box.sample, channel, at);
    const int* const extent = arguments.source.extent;
    positions_ = row < c.axes[1].box && at[1] < extent[1] ? extent[2] - at[2] : 0;
    channels_ = arguments.source_channels - channel;
  }

  bool has(int position) const { return position < positions_; }

  /// What the source lacks stays zero.
  void load(int slice) {
    const auto line_bytes =
        static_cast<int>((kChannelsLast ? strides_.spatial[2] : strides_.channel) * sizeof(T));
    const T* line = first_ + slice * strides_.spatial[0];
    int line_index = 0;
#pragma unroll
    for (int i = 0; i < kConfig.slabs * kAccesses; ++i) {
      const int slab = kChannelsLast ? i % kConfig.slabs : i / kAccesses;
      const int own = kChannelsLast ? i / kConfig.slabs : i % kAccesses;
      const int position = kChannelsLast ? own : own * kVector % kRun;
      const int channel = slab * 4 * kElements + (kChannelsLast ? 0 : own * kVector / kRun);
      if (const int next = kChannelsLast ? position : channel; next != line_index) {
        line = advance(line, next - line_index, line_bytes);
        line_index = next;
      }
      if (has(position) && (slab + 1 < kConfig.slabs || channel < channels_))
        held_[slab * kAccesses + own] = Access::load(line + (kChannelsLast ? channel : position));
    }
  }

  /// The run's positions 2 * matrix and the next are the lane's two rows of that matrix.
  void operand(int slab, int matrix, int step, unsigned (&words)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = word(slab, 2 * matrix + i % 2, 2 * step + i / 2);
  }

 private:
  static constexpr int kElements = kChunkBytes / sizeof(T);
  static constexpr int kRun = kConfig.run();
  static constexpr bool kChannelsLast = kConfig.vector == 0;
  static constexpr int kVector = kChannelsLast ? kElements : kConfig.vector;
  static constexpr int kAccesses = kRun * kElements / kVector;  ///< For each slab.
  using Access = Pack<T, kVector>;

  /// The i-th word of a position's chunk.
  unsigned word(int slab, int position, int i) const {
    const auto holding = [&](int channel) {
      const int index = kChannelsLast ? position * kElements + channel : channel * kRun + position;
      return held_[slab * kAccesses + index / kVector].words[index % kVector / Access::kPerWord];
    };
    if constexpr (sizeof(T) == 4) {
      return round_to_tf32(holding(i));
    } else if constexpr (kChannelsLast) {
      return holding(2 * i);
    } else {
      return __byte_perm(holding(2 * i), holding(2 * i + 1), position % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  const Strides& strides_;
  const T* first_;
  int positions_;  ///< That the source has from the run's first on.
  int channels_;   ///< The same from the lane's first channel on.
  Access held_[kConfig.slabs * kAccesses] = {};
};

}  // namespace faltung::gpu::kernels
