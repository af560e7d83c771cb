// The weight pass. The rows of a product are an octet of the channels of x at two taps, its columns
// are an octet of the filters, and its terms are the two columns of one row of four tiles. The
// block leaves its partial sums in the workspace.
#pragma once

#include "backends/gpu/device/mma.cuh"
#include "backends/gpu/families/grouped_planes/jobs.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedConfig kConfig>
class GroupedWeightGrad {
 public:
  GroupedWeightGrad(const Pointers& pointers, const GroupedArguments& arguments)
      : pointers_(pointers), arguments_(arguments), jobs_(arguments) {}

  void run() {
    const auto load = [&](const Job& job, char* stage) {
      jobs_.template load<kConfig.source>(arguments_.source, pointers_.x, job, stage);
      jobs_.template load<kConfig.target>(arguments_.target, pointers_.y, job,
                                          stage + arguments_.target_start);
    };
    jobs_.start(load);
    jobs_.run(
        load,
        [&](const Job& job, const char* stage) {
          jobs_.template for_each_tile<kQuad>(
              job, threadIdx.x % kQuad,
              [&](const TilePlace& source, const TilePlace& target, bool exists) {
                multiply(stage, source, target, exists);
              });
        },
        [](const Job& /*job*/) {});
    launch_dependents();
    share_sums();
    __syncthreads();
    write_partials();
  }

 private:
  using Jobs = GroupJobs<T, kConfig>;
  using Job = typename Jobs::Job;
  using Row = SourceRow<T, kConfig>;
  using TargetRow = TileRow<T, kConfig.target.pack, 0, 1>;

  static constexpr int kOctets = kConfig.octets;
  static constexpr int kTaps = kConfig.taps();
  static constexpr int kInputs = kConfig.source.channels;
  static constexpr int kFilters = kConfig.target.channels;
  static constexpr int kWeights = kConfig.group_weights();
  /// Of the block: its weights' in logical order, and then its bias's.
  static constexpr int kSums = kWeights + (kConfig.bias ? kFilters : 0);
  /// A pair of positions fills so many of an operand's words.
  static constexpr int kWords = sizeof(T) / 2;

  static int own_input() { return Jobs::role() * kOctet + threadIdx.x % 32 / kQuad; }

  template <class AnyRow>
  static unsigned word_of(const AnyRow& row, int even, int odd, int word) {
    if constexpr (sizeof(T) == 4) {
      return row[word == 0 ? even : odd];
    } else {
      return AnyRow::pair(row, even, row, odd);
    }
  }

  /// The bias gradient is a product with ones.
  static constexpr unsigned ones() {
    if constexpr (sizeof(T) == 4) {
      return 0x3f800000;
    } else {
      return T::kOnes;
    }
  }

  /// Past the last channel of either tensor, that one stands in.
  void multiply(const char* stage, const TilePlace& source, const TilePlace& target, bool exists) {
    constexpr GroupedConfig g = kConfig;
    constexpr int kSize = sizeof(T);
    const PlaneRuns& x = arguments_.source;
    const PlaneRuns& y = arguments_.target;
    const char* const input = stage + source.bytes + min(own_input(), kInputs - 1) * x.pitch;
    const char* const filters = stage + arguments_.target_start + target.bytes;
    Row rows[g.rows.last() - g.rows.first() + 1];
#pragma unroll
    for (int own = 0; own < g.rows.extent; ++own) {
      // The rows of x that this row of y is the first to reach.
#pragma unroll
      for (int row = own == 0 ? g.rows.first() : g.rows.source(own - 1, g.rows.kernel - 1) + 1;
           row <= g.rows.source(own, g.rows.kernel - 1); ++row) {
        rows[row - g.rows.first()] = Row(input + row * x.width * kSize, source.column, x.width);
      }
      unsigned right[kOctets][kWords];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const int filter = min(octet * kOctet + threadIdx.x % 32 / kQuad, kFilters - 1U);
        const TargetRow row(filters + filter * y.pitch + own * y.width * kSize, target.column,
                            exists ? y.width : 0);
#pragma unroll
        for (int word = 0; word < kWords; ++word) right[octet][word] = word_of(row, 0, 1, word);
      }
#pragma unroll
      for (int pair = 0; pair < g.tap_pairs(); ++pair) {
        unsigned left[2 * kWords];
#pragma unroll
        for (int word = 0; word < 2 * kWords; ++word) {
          const int tap = 2 * pair + word % 2;
          const int across = tap % g.columns.kernel;
          left[word] =
              tap >= kTaps
                  ? ones()
                  : word_of(rows[g.rows.source(own, tap / g.columns.kernel) - g.rows.first()],
                            g.columns.source(0, across), g.columns.source(1, across), word / 2);
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          multiply_add<kWords, kFormatOf<T>>(sums_[pair][octet], left, right[octet]);
      }
    }
  }

  static float* shared_sums(int sharer) {
    return reinterpret_cast<float*>(shared_memory()) + sharer * kSums;
  }

  /// The stages are no longer in use.
  void share_sums() const {
    float* const to = shared_sums(Jobs::sharer());
    const int input = own_input();
#pragma unroll
    for (int i = 0; i < kConfig.tap_pairs() * kOctets * 4; ++i) {
      const int pair = i / 4 / kOctets;
      const int octet = i / 4 % kOctets;
      const int tap = 2 * pair + i / 2 % 2;
      const int filter = octet * kOctet + threadIdx.x % kQuad * 2 + i % 2;
      if (filter >= kFilters || input >= kInputs) continue;
      const float sum = sums_[pair][octet][i % 4];
      if (tap < kTaps) to[(filter * kInputs + input) * kTaps + tap] = sum;
      if (tap == kTaps && kConfig.bias && input == 0) to[kWeights + filter] = sum;
    }
  }

  void write_partials() const {
    const Long groups = arguments_.groups.value;
    float* const first = static_cast<float*>(pointers_.workspace) + jobs_.split * groups * kSums;
    float* const weights = first + jobs_.group * Long{kWeights};
    float* const bias = first + groups * kWeights + jobs_.group * kFilters;
    for (int i = threadIdx.x; i < kSums; i += kConfig.threads()) {
      float sum = 0;
#pragma unroll
      for (int sharer = 0; sharer < kConfig.sharers; ++sharer) sum += shared_sums(sharer)[i];
      (i < kWeights ? weights[i] : bias[i - kWeights]) = sum;
    }
  }

  const Pointers& pointers_;
  const GroupedArguments& arguments_;
  Jobs jobs_;
  float sums_[kConfig.tap_pairs()][kOctets][4] = {};
};

}  // namespace faltung::gpu::kernels
