// A block's jobs: copying their runs to and from shared memory, and finding a tile in those.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/grouped_planes/config.hpp"

namespace faltung::gpu::kernels {

/// Where a tile lies in a tensor's runs.
struct TilePlace {
  int bytes;   ///< To its first position in the first channel.
  int column;  ///< Of that position in its row.
};

/// Blocks with neighbouring indices read neighbouring memory.
template <class T, GroupedConfig kConfig>
class GroupJobs {
 public:
  struct Job {
    int sample;
    int band;
  };

  explicit GroupJobs(const GroupedArguments& arguments)
      : split(blockIdx.x), group(arguments.groups.divmod(split)), arguments_(arguments) {}

  int split;
  int group;

  /// Starts copying the first jobs. `load(job, stage)` starts the copies of one.
  template <class Load>
  void start(const Load& load) const {
#pragma unroll 1
    for (int stage = 0; stage < kConfig.stages; ++stage)
      fetch(split + stage * arguments_.splits, stage, load);
  }

  /// Calls `multiply(job, stage)` once a job has arrived, and `finish(job)` once all warps have.
  template <class Load, class Multiply, class Finish>
  void run(const Load& load, const Multiply& multiply, const Finish& finish) const {
    int stage = 0;
#pragma unroll 1
    for (int index = split; index < arguments_.jobs; index += arguments_.splits) {
      await_groups_of_copies<kConfig.stages - 1>();
      __syncthreads();
      multiply(job_at(index), stage_at(stage));
      __syncthreads();
      fetch(index + kConfig.stages * arguments_.splits, stage, load);
      finish(job_at(index));
      stage = stage + 1 == kConfig.stages ? 0 : stage + 1;
    }
  }

  /// What lies outside a plane or the batch becomes zero.
  template <RunAccess kAccess>
  void load(const PlaneRuns& runs, const void* tensor, const Job& job, char* to) const {
    for_each_access<kAccess>(runs, static_cast<const T*>(tensor), job,
                             [&](int bytes, const T* place, bool inside) {
                               copy_or_clear<kAccess.vector * sizeof(T)>(to + bytes, place, inside);
                             });
  }

  void store(const char* from, const Job& job, void* tensor) const {
    for_each_access<kConfig.target>(
        arguments_.target, static_cast<T*>(tensor), job, [&](int bytes, T* place, bool inside) {
          const auto pack =
              Pack<T, kConfig.target.vector>::load(reinterpret_cast<const T*>(from + bytes));
          if (inside) pack.store(place);
        });
  }

  /// The warp takes kTiles tiles at a time, of which this lane has the `own` one. It calls
  /// `visit(place in the source, place in the target, exists)`. Past the end, the last stands in.
  template <int kTiles, class Visit>
  void for_each_tile(const Job& job, int own, const Visit& visit) const {
    constexpr GroupedConfig g = kConfig;
    const int tiles = arguments_.samples * arguments_.strips.value * arguments_.across.value;
#pragma unroll 1
    for (int first = sharer() * kTiles; first < tiles; first += g.sharers * kTiles) {
      int sample = min(first + own, tiles - 1);
      const int across = arguments_.across.divmod(sample);
      const int strip = arguments_.strips.divmod(sample);
      const auto place = [&](const PlaneRuns& runs, const RunAccess& access, int rows,
                             int columns) {
        const int at = job.band * runs.step - run_start(runs, access, job) +
                       strip * rows * runs.width + across * columns;
        return TilePlace{sample * access.channels * runs.pitch + at * static_cast<int>(sizeof(T)),
                         (job.band * arguments_.band_tiles + across) * columns};
      };
      visit(place(arguments_.source, g.source, g.rows.step(), g.columns.step()),
            place(arguments_.target, g.target, g.rows.extent, g.columns.extent),
            first + own < tiles);
    }
  }

  static int role() { return threadIdx.x / 32 % kConfig.roles; }
  static int sharer() { return threadIdx.x / 32 / kConfig.roles; }

 private:
  Job job_at(int index) const {
    const int band = arguments_.bands.divmod(index);
    return {index * arguments_.samples, band};
  }

  char* stage_at(int stage) const { return shared_memory() + stage * arguments_.stage_bytes; }

  /// Past the last job, the group of copies is empty.
  template <class Load>
  void fetch(int index, int stage, const Load& load) const {
    if (index < arguments_.jobs) load(job_at(index), stage_at(stage));
    end_group_of_copies();
  }

  static int run_start(const PlaneRuns& runs, const RunAccess& access, const Job& job) {
    return (job.band * runs.step + runs.first) & -access.vector;
  }

  /// Calls `visit(bytes into the runs, place in the tensor, inside)` for this thread's vectors.
  template <RunAccess kAccess, class Element, class Visit>
  void for_each_access(const PlaneRuns& runs, Element* tensor, const Job& job,
                       const Visit& visit) const {
    constexpr RunAccess access = kAccess;
    constexpr int kBytes = access.vector * sizeof(T);
    const int start = run_start(runs, access, job);
    const int samples = static_cast<int>(arguments_.problem.batch) - job.sample;
    Element* const first = advance(tensor + job.sample * runs.sample_stride + start,
                                   group * access.channels, runs.channel_bytes);
    // Four channels share the work of taking an index apart.
    constexpr unsigned kQuads = access.channels / kQuad;
    const int count = arguments_.samples * kQuads * runs.vectors.value;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kConfig.threads()) {
      int quad = i;
      const int vector = runs.vectors.divmod(quad);
      const int sample = quad / kQuads;
      const bool inside = sample < samples && within(start + vector * access.vector, runs.plane);
      Element* const place = advance(advance(advance(first, sample, runs.sample_bytes),
                                             quad % kQuads * kQuad, runs.channel_bytes),
                                     vector, kBytes);
      const int bytes = quad * kQuad * runs.pitch + vector * kBytes;
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        visit(bytes + c * runs.pitch, c == 0 ? place : advance(place, c, runs.channel_bytes),
              inside);
    }
  }

  const GroupedArguments& arguments_;
};

/// The columns from kFirst to kLast of one row of one channel, as tensor cores take them. Those
/// beyond the ends of the row are zero.
template <class T, int kPack, int kFirst, int kLast>
class TileRow {
 public:
  TileRow() = default;

  /// `row` points to column zero, which is `column` in a row of that `width`.
  TileRow(const char* row, int column, int width) {
#pragma unroll
    for (int at = kStart; at <= kLast; at += kPack) {
      const auto pack = Pack<T, kPack>::load(reinterpret_cast<const T*>(row) + at);
      const bool inside = within(column + at, width);
#pragma unroll
      for (int i = 0; i < kPack / kPerWord; ++i) {
        unsigned& word = words_[(at - kStart) / kPerWord + i];
        if constexpr (sizeof(T) == 4) {
          word = round_to_tf32(pack.words[i]);
        } else {
          word = pack.words[i];
        }
        word = inside ? word : 0;
      }
    }
  }

  /// An element of f32.
  unsigned operator[](int at) const { return words_[(at - kStart) / kPerWord]; }

  /// A word of two 16-bit elements.
  static unsigned pair(const TileRow& low, int low_at, const TileRow& high, int high_at) {
    const int low_half = (low_at - kStart) % kPerWord;
    const int high_half = (high_at - kStart) % kPerWord;
    if (&low == &high && low_half == 0 && high_half == 1 && high_at == low_at + 1)
      return low[low_at];
    // 0x5410 takes the low half of both words. Adding 0x22 or 0x2200 takes a high half instead.
    return __byte_perm(low[low_at], high[high_at], 0x5410 + low_half * 0x22 + high_half * 0x2200);
  }

 private:
  static constexpr int kStart = kFirst & -kPack;
  static constexpr int kPerWord = Pack<T, kPack>::kPerWord;

  unsigned words_[((kLast - kStart) / kPack + 1) * kPack / kPerWord] = {};
};

template <class T, GroupedConfig kConfig>
using SourceRow = TileRow<T, kConfig.source.pack, kConfig.columns.first(), kConfig.columns.last()>;

}  // namespace faltung::gpu::kernels
