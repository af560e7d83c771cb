#include "backends/gpu/families/gemm_planar/cuts.hpp"

#include <algorithm>
#include <numeric>

#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "backends/gpu/runtime/tensor_mapping.hpp"

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;
using kernels::ThreadAxis;

constexpr int kMostPartTaps = 48;
constexpr int kMostPartSizes = 3;

}  // namespace

Cut cut_of(const Problem& problem, int a, int cells, int taps) {
  const Axis& axis = problem.axes.at(a);
  const auto stride = static_cast<int>(axis.stride);
  const int dilation = taps > 1 ? static_cast<int>(axis.dilation) : 0;
  const auto parts = static_cast<int>(axis.kernel / taps);
  const int part_step = parts > 1 ? static_cast<int>(taps * axis.dilation) : 0;
  if (problem.pass == Pass::forward) {
    const int gap = a == kHeight ? std::gcd(stride, dilation) : 1;
    return {{.cells = cells, .taps = taps, .cell_step = stride / gap, .tap_step = dilation / gap},
            {{parts}, static_cast<int>(-axis.pad), part_step},
            gap};
  }
  const int64_t first = ceil_div(axis.pad - int64_t{taps - 1} * dilation, stride);
  return {{.cells = cells,
           .taps = taps,
           .tap_step = -dilation,
           .period = stride,
           .start = static_cast<int>(axis.pad - first * stride)},
          {{parts}, static_cast<int>(first), -part_step / stride}};
}

/// A thread has whole periods of cells. A part has one of the longest runs of taps that divide the
/// filter, and all parts meet the phases alike.
std::vector<Cut> cuts_of(const Problem& problem, int a) {
  const Axis& axis = problem.axes.at(a);
  const int period = period_of(problem, a);
  std::vector<Cut> cuts;
  int sizes = 0;
  for (auto taps = static_cast<int>(std::min<int64_t>(axis.kernel, kMostPartTaps)); taps > 0;
       --taps) {
    if (axis.kernel % taps != 0 || (taps - 1) * axis.dilation > kLongestReach ||
        (taps < axis.kernel && taps * axis.dilation % period != 0) || ++sizes > kMostPartSizes) {
      continue;
    }
    const int fewest = (a == kWidth ? 2 : 1) * period;
    for (int cells = fewest; cells <= std::max(a == kWidth ? 8 : 4, fewest); cells *= 2) {
      if (cells == fewest || cells < 2 * target_extent(problem, a))
        cuts.push_back(cut_of(problem, a, cells, taps));
    }
  }
  return cuts;
}

int64_t row_tiles(const Problem& problem, const ThreadAxis& width) {
  return ceil_div(target_extent(problem, kWidth), width.cells);
}

/// By rows, a strip is a whole row if that is short, or else an even share of it that starts
/// aligned.
std::set<int> strip_sizes(const Problem& problem, const ThreadAxis& width) {
  const int size = size_of(problem.dtype);
  const int64_t tiles = row_tiles(problem, width);
  const int aligned = kChunkBytes / std::gcd(kChunkBytes, width.advance() * size);
  const int most = (TensorMapping::kLongestBox - width.reach()) / width.advance() - aligned;
  std::set<int> sizes;
  for (const int share : even_sizes(tiles, {16, 32, most})) {
    if (share < tiles && share * width.advance() * size < kCacheLineBytes / 2) continue;
    sizes.insert(share < tiles ? static_cast<int>(round_up(share, aligned)) : share);
  }
  return sizes;
}

}  // namespace faltung::gpu::planar
