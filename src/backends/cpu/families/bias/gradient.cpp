// Bound by memory, so these loops make do with the vectors that every processor has.
#include "backends/cpu/families/bias/gradient.hpp"

#include <cstring>
#include <utility>

#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/passes/split_k.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {
namespace {

/// Independent sums, enough to hide the latency of an add.
constexpr int64_t kWays = 32;

/// The pixels of a tile as three loops of rows, with as many of them joined into the row as can be.
struct Rows {
  Rows(const SourceLayout& layout, const Region& region)
      : counts{region.size[kPositions + kHeight], region.size[kPositions + kDepth],
               region.size[kBatch]},
        strides{layout.step(kHeight), layout.step(kDepth), layout.stride(kOuter)},
        length(region.size[kPositions + kWidth]),
        step(layout.step(kWidth)) {
    for (int i = 0; i < 3 && (counts[i] == 1 || strides[i] == length * step); ++i) {
      length *= std::exchange(counts[i], 1);
    }
  }

  template <class T, class Visitor>
  void each(const T* tile, Visitor visit) const {
    for (int64_t n = 0; n < counts[2]; ++n) {
      for (int64_t d = 0; d < counts[1]; ++d) {
        for (int64_t h = 0; h < counts[0]; ++h)
          visit(tile + n * strides[2] + d * strides[1] + h * strides[0]);
      }
    }
  }

  std::array<int64_t, 3> counts;
  std::array<int64_t, 3> strides;
  int64_t length;
  int64_t step;
};

/// Adds kCount adjacent elements to as many sums. Left to itself, GCC would do so one by one.
template <int64_t kCount, class T>
[[gnu::always_inline]] inline void add_adjacent(const T* from, T* sums) {
  using Vector [[gnu::vector_size(16)]] = T;
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(T);
  if constexpr (kCount < kLanes) {
    for (int64_t i = 0; i < kCount; ++i) sums[i] += from[i];
  } else {
    for (int64_t i = 0; i < kCount; i += kLanes) {
      Vector terms;
      Vector total;
      std::memcpy(&terms, from + i, sizeof(Vector));
      std::memcpy(&total, sums + i, sizeof(Vector));
      total += terms;
      std::memcpy(sums + i, &total, sizeof(Vector));
    }
  }
}

/// Sums kCount adjacent channels.
template <int64_t kCount, class T>
void sum_across(const Rows& rows, const T* tile, T* sums) {
  constexpr int64_t kPixels = kWays / kCount;
  std::array<T, kWays> partial{};
  rows.each(tile, [&](const T* row) {
    int64_t w = 0;
    for (; rows.step == kCount && w + kPixels <= rows.length; w += kPixels) {
      add_adjacent<kWays>(row + w * kCount, partial.data());
    }
    for (; w + kPixels <= rows.length; w += kPixels) {
      for (int64_t i = 0; i < kPixels; ++i)
        add_adjacent<kCount>(row + (w + i) * rows.step, &partial[i * kCount]);
    }
    for (; w < rows.length; ++w) add_adjacent<kCount>(row + w * rows.step, partial.data());
  });
  for (int64_t i = kCount; i < kWays; ++i) partial[i % kCount] += partial[i];
  for (int64_t i = 0; i < kCount; ++i) sums[i] += partial[i];
}

template <class T>
void sum_channels(const Rows& rows, const T* tile, int64_t count, int64_t stride, T* sums) {
  int64_t c = 0;
  if (stride == 1) {
    for (; c + 16 <= count; c += 16) sum_across<16>(rows, tile + c, sums + c);
    for (; c + 4 <= count; c += 4) sum_across<4>(rows, tile + c, sums + c);
  }
  for (; c < count; ++c) sum_across<1>(rows, tile + c * stride, sums + c);
}

/// The stencil's target is the operand that is summed.
struct Scheme : TiledProblem {
  int64_t splits = 1;
};

SourceFormat format_of(const Stencil& reader) {
  return {.order = order_like(reader.source), .in_place = true};
}

template <class T>
class BiasGradient {
 public:
  explicit BiasGradient(Scheme scheme)
      : scheme_(std::move(scheme)),
        reader_(reading_target(scheme_.stencil)),
        summed_(reader_, format_of(reader_), swap_channels(scheme_.grid.tile)),
        bias_(scheme_.problem, scheme_.stencil, scheme_.grid.tile),
        sum_(scheme_.grid, scheme_.splits, bias_.elements()) {}

  [[nodiscard]] std::size_t workspace_size() const { return sum_.workspace_size<T>(); }

  void run(const Operands& operands, std::byte* workspace, const Context& context) const {
    void* summed = member(operands, biased(scheme_.problem));
    sum_.run<T>(
        workspace, context, [&] { return Worker{*this, {summed_, summed}}; },
        [&](const Region& tile, const T* sums) {
          bias_.transfer(tile.size).store(sums, bias_.corner(operands.bias, tile),
                                          scheme_.problem.accumulate);
        });
  }

 private:
  struct Worker {
    const BiasGradient& gradient;
    SourceTile tile;

    void add(const Region& region, const std::optional<Region>& /*next*/, T* sums) {
      const Region read = swap_channels(region);
      add_channel_sums(gradient.summed_, tile.load<T>(read), read, gradient.bias_.group_stride(),
                       sums);
    }
  };

  Scheme scheme_;
  Stencil reader_;
  SourceLayout summed_;
  BiasLayout bias_;
  SplitSum sum_;
};

/// A forward problem that only writes the operand that the bias runs along.
Problem writing_biased(const Problem& problem) {
  const View shape = view(problem, biased(problem));
  Problem writer{.dtype = problem.dtype,
                 .batch = problem.batch,
                 .out_channels = shape.sizes[1],
                 .y = member(problem, biased(problem))};
  for (int axis = 0; axis < 3; ++axis)
    writer.axes[axis] = {.in = shape.sizes[2 + axis], .out = shape.sizes[2 + axis]};
  return writer;
}

}  // namespace

template <class T>
void add_channel_sums(const SourceLayout& layout, const T* tile, const Region& region,
                      int64_t group_stride, T* sums) {
  const Rows rows(layout, region);
  const int64_t groups = region.size[kGroups];
  const int64_t channels = region.size[kSources];
  const int64_t stride = layout.stride(channels == 1 ? kGroup : kChannel);
  if (channels == group_stride && layout.stride(kGroup) == channels * stride) {
    return sum_channels(rows, tile, groups * channels, stride, sums);
  }
  for (int64_t g = 0; g < groups; ++g) {
    sum_channels(rows, tile + g * layout.stride(kGroup), channels, stride, sums + g * group_stride);
  }
}
template void add_channel_sums(const SourceLayout&, const float*, const Region&, int64_t, float*);
template void add_channel_sums(const SourceLayout&, const double*, const Region&, int64_t, double*);

Candidate bias_gradient(const Problem& problem, bool use_workspace) {
  const Stencil stencil = stencil_of(writing_biased(problem));
  const Stencil reader = reading_target(stencil);
  const SourceModel source(reader, format_of(reader));
  const auto splits = [&](const Grid& grid) {
    return use_workspace ? SplitSum::splits_for(grid) : 1;
  };
  const Tiling tiling =
      choose_tiling(stencil.extents, {1, 1, 1, 1, 1, 1, 1}, [&](const Grid& grid) {
        const Nest tile = swap_channels(grid.tile);
        // Counting each byte four times keeps the sums within a region short.
        return SplitSum::estimate(grid, splits(grid),
                                  {.region_cycles = source.cycles(tile) + source.bytes(tile) / 16,
                                   .other_bytes = 4 * source.bytes(tile)});
      });
  Scheme scheme{{problem, stencil}, splits(tiling.grid)};
  scheme.grid = tiling.grid;
  return candidate_for<BiasGradient>("", tiling.seconds, scheme);
}

Candidate followed_by(Candidate weights, const Candidate& bias) {
  weights.cost += bias.cost;
  weights.build = [build_weights = weights.build, build_bias = bias.build] {
    const Executable first = build_weights().value();
    const Executable second = build_bias().value();
    const auto run = [=](const Operands& operands, std::byte* workspace, const Context& context) {
      first.run(operands, workspace, context);
      second.run(operands, workspace, context);
    };
    return Executable{run, std::max(first.workspace_size, second.workspace_size)};
  };
  return weights;
}

}  // namespace faltung::cpu
