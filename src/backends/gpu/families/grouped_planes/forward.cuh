// The forward and data passes. The rows of a product are the two columns of eight tiles, its
// columns are an octet of the target's channels, and its terms are the source's channels at one
// tap. Lane t of a quad has the channels t and t + 4 of each octet, on both sides.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/grouped_planes/jobs.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedConfig kConfig>
class GroupedForward {
 public:
  GroupedForward(const Pointers& pointers, const GroupedArguments& arguments)
      : pointers_(pointers), arguments_(arguments), jobs_(arguments) {}

  void run() {
    constexpr int kChannels = kConfig.target.channels;
    const auto load = [&](const Job& job, char* stage) {
      jobs_.template load<kConfig.source>(arguments_.source, kReversed ? pointers_.y : pointers_.x,
                                          job, stage);
    };
    jobs_.start(load);
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int channel = own_channel(i);
      bias_[i] = epilogue().bias(jobs_.group * kChannels + channel, channel < kChannels);
    }
    // A weight that is not finite must not meet the zeros beyond the ends of y.
    const bool are_finite = stage_weights();
    if (__syncthreads_or(kReversed && !are_finite) && kReversed) {
      await_copies();
      return data_pass_directly<T>(pointers_, arguments_.problem, jobs_.group * kChannels,
                                   kChannels, jobs_.split, arguments_.splits);
    }
    take_weights();

    jobs_.run(
        load,
        [&](const Job& job, const char* stage) {
          jobs_.template for_each_tile<8>(
              job, threadIdx.x % 32 / kQuad,
              [&](const TilePlace& source, const TilePlace& target, bool exists) {
                Sums sums;
                multiply(stage, source, sums);
                if (exists) stage_results(sums, target);
              });
        },
        [&](const Job& job) {
          jobs_.store(staging(), job, kReversed ? pointers_.x : pointers_.y);
        });
  }

 private:
  using Jobs = GroupJobs<T, kConfig>;
  using Job = typename Jobs::Job;
  using Row = SourceRow<T, kConfig>;

  static constexpr bool kReversed = kConfig.rows.reversed;
  static constexpr int kOctets = kConfig.octets;
  static constexpr int kTaps = kConfig.taps();
  static constexpr int kWeightsInFlight = 49;
  static constexpr int kPhases = kConfig.columns.period();
  static constexpr int kQuads = kConfig.source.channels / kQuad;
  static constexpr int kChunkQuads = kChunkBytes / sizeof(T) / kQuad;
  static constexpr int kChunks = (kQuads + kChunkQuads - 1) / kChunkQuads;
  /// A tile's columns `phase` and `phase + kPhases` are the rows of one product.
  using Sums = float[kConfig.rows.extent][kPhases][kOctets][4];

  Epilogue<T> epilogue() const {
    return {pointers_, arguments_.problem.epilogue, /*accumulate=*/false};
  }
  /// The results pass through here, and before them the weights.
  char* staging() const { return shared_memory() + arguments_.target_start; }
  /// The lane's i-th channel of the target.
  static int own_channel(int i) {
    return Jobs::role() * kOctets * kOctet + i * kQuad + threadIdx.x % kQuad;
  }

  /// A warp finds each of its operands in adjacent elements.
  T* staged_weight(unsigned tap, unsigned source, unsigned target) const {
    constexpr int kTargets = kConfig.roles * kOctets * kOctet;
    return reinterpret_cast<T*>(staging()) +
           ((tap * kQuads + source / kQuad) * kTargets + target) * kQuad + source % kQuad;
  }

  /// A thread takes all taps of a few pairs of channels. False if one of those is not finite.
  bool stage_weights() const {
    constexpr GroupedConfig g = kConfig;
    constexpr unsigned kInputs = kReversed ? g.target.channels : g.source.channels;
    constexpr unsigned kPairs = g.source.channels * g.target.channels;
    constexpr int kRounds = (kPairs - 1) / g.threads() + 1;
    constexpr int kBatch = (kRounds - 1) / ((kRounds * kTaps - 1) / kWeightsInFlight + 1) + 1;
    const Strides& strides = arguments_.problem.w;
    const T* const first =
        static_cast<const T*>(pointers_.w) + jobs_.group * Long{kPairs / kInputs} * strides.outer;
    bool are_finite = true;
#pragma unroll 1
    for (unsigned start = threadIdx.x; start < kPairs; start += kBatch * g.threads()) {
      // Hazard: no load can move ahead of a store, so a batch of loads is started by hand.
      Pack<T, 1> weights[kBatch][kTaps];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned pair = min(start + i * g.threads(), kPairs - 1);
        const T* const taps =
            first + pair / kInputs * strides.outer + pair % kInputs * strides.channel;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          const int at[3] = {0, tap / g.columns.kernel, tap % g.columns.kernel};
          weights[i][tap] = Pack<T, 1>::load(taps + strides.at(0, 0, at));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned pair = start + i * g.threads();
        if (pair >= kPairs) break;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          are_finite &= is_finite(weights[i][tap][0]);
          weights[i][tap].store(kReversed ? staged_weight(tap, pair / kInputs, pair % kInputs)
                                          : staged_weight(tap, pair % kInputs, pair / kInputs));
        }
      }
    }
    return are_finite;
  }

  /// What a column beyond the target's channels gets is never stored.
  void take_weights() {
    const unsigned lane = threadIdx.x % 32;
    const unsigned column = lane / kQuad;
    const unsigned first = Jobs::role() * kOctets * kOctet + column / 2 + column % 2 * kQuad;
#pragma unroll
    for (int i = 0; i < kTaps * kOctets * kChunks; ++i) {
      const int tap = i / kChunks / kOctets;
      const int octet = i / kChunks % kOctets;
      const int quad = i % kChunks * kChunkQuads;
      const T* const low = staged_weight(tap, quad * kQuad, first + octet * kOctet) + lane % kQuad;
      unsigned& word = weights_[tap][octet][i % kChunks];
      if constexpr (sizeof(T) == 4) {
        word = round_to_tf32(*low);
      } else {
        const T* const high = low + (staged_weight(0, kQuad, 0) - staged_weight(0, 0, 0));
        word = low->bits | (quad + 1 < kQuads ? high->bits << 16 : 0);
      }
    }
  }

  void multiply(const char* stage, const TilePlace& place, Sums& sums) const {
    constexpr GroupedConfig g = kConfig;
#pragma unroll
    for (int i = 0; i < g.rows.extent * kPhases * kOctets * 4; ++i) {
      const int octet = i / 4 % kOctets;
      sums[i / 4 / kOctets / kPhases][i / 4 / kOctets % kPhases][octet][i % 4] =
          bias_[2 * octet + i % 2];
    }
    const char* const first = stage + place.bytes + threadIdx.x % kQuad * arguments_.source.pitch;
    multiply_from<0>(first, place.column, sums);
  }

  /// Each step takes two chunks of channels, and the last perhaps one. A row of the source is
  /// loaded once for all the rows of the tile that meet it.
  template <int kChunk>
  void multiply_from(const char* first, int column, Sums& sums) const {
    constexpr GroupedConfig g = kConfig;
    constexpr int kStep = kChunk + 1 < kChunks ? 2 : 1;
    const PlaneRuns& runs = arguments_.source;
#pragma unroll
    for (int row = g.rows.first(); row <= g.rows.last(); ++row) {
      Row quads[kStep * kChunkQuads];
#pragma unroll
      for (int i = 0; i < kStep * kChunkQuads; ++i) {
        const int quad = kChunk * kChunkQuads + i;
        if (quad >= kQuads) continue;
        quads[i] =
            Row(first + quad * kQuad * runs.pitch + row * runs.width * static_cast<int>(sizeof(T)),
                column, runs.width);
      }
#pragma unroll
      for (int i = 0; i < kPhases * g.columns.kernel; ++i) {
        const int phase = i % kPhases;
        const int across = i / kPhases;
        if (!g.columns.meets(phase, across)) continue;
        unsigned left[2 * kStep];
#pragma unroll
        for (int word = 0; word < 2 * kStep; ++word) {
          const int at = g.columns.source(phase + word % 2 * kPhases, across);
          const Row* const chunk = &quads[word / 2 * kChunkQuads];
          if constexpr (sizeof(T) == 4) {
            left[word] = (*chunk)[at];
          } else {
            left[word] = Row::pair(chunk[0], at, chunk[1], at);
          }
        }
#pragma unroll
        for (int j = 0; j < g.rows.extent * g.rows.kernel; ++j) {
          const int own = j / g.rows.kernel;
          const int down = j % g.rows.kernel;
          if (!g.rows.meets(own, down) || g.rows.source(own, down) != row) continue;
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            multiply_add<kStep, kFormatOf<T>>(
                sums[own][phase][octet], left,
                &weights_[down * g.columns.kernel + across][octet][kChunk]);
          }
        }
      }
    }
    if constexpr (kChunk + kStep < kChunks) multiply_from<kChunk + kStep>(first, column, sums);
  }

  void stage_results(const Sums& sums, const TilePlace& place) const {
    constexpr GroupedConfig g = kConfig;
    constexpr int kPack = g.target.pack;
    const PlaneRuns& runs = arguments_.target;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      constexpr bool kAreAll = g.roles * kOctets * kOctet == g.target.channels;
      if (i * kQuad >= g.target.channels || (!kAreAll && own_channel(i) >= g.target.channels))
        continue;
      T* const first = reinterpret_cast<T*>(staging() + place.bytes + own_channel(i) * runs.pitch);
#pragma unroll
      for (int start = 0; start < g.columns.extent; start += kPack) {
        // A tile's first column is always inside.
        if (start > 0 && place.column + start >= runs.width) continue;
#pragma unroll
        for (int row = 0; row < g.rows.extent; ++row) {
          float values[kPack];
#pragma unroll
          for (int at = start; at < start + kPack; ++at)
            values[at - start] = sums[row][at % kPhases][i / 2][at / kPhases * 2 + i % 2];
          epilogue().template result<kPack>(values).store(first + row * runs.width + start);
        }
      }
    }
  }

  const Pointers& pointers_;
  const GroupedArguments& arguments_;
  Jobs jobs_;
  unsigned weights_[kTaps][kOctets][kChunks];
  float bias_[2 * kOctets];
};

}  // namespace faltung::gpu::kernels
