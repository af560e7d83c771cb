// How a forward or data pass cuts its axes into threads' cells, k-tiles' taps and strips.
#pragma once

#include <set>
#include <vector>

#include "backends/gpu/families/gemm_planar/config.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu::planar {

/// The source's elements that a part's taps may span along an axis.
inline constexpr int kLongestReach = 128;

/// The channels are those of one group.
inline int64_t source_channels(const Problem& problem) {
  return problem.pass == Pass::data ? problem.out_channels : problem.in_channels;
}
inline int64_t target_channels(const Problem& problem) {
  return problem.pass == Pass::data ? problem.in_channels : problem.out_channels;
}
inline int64_t target_extent(const Problem& problem, int a) {
  return problem.pass == Pass::data ? problem.axes.at(a).in : problem.axes.at(a).out;
}
inline int period_of(const Problem& problem, int a) {
  return problem.pass == Pass::data ? static_cast<int>(problem.axes.at(a).stride) : 1;
}

struct Cut {
  kernels::ThreadAxis thread;
  kernels::PartAxis parts;
  int gap = 1;  ///< Rows that no window meets are not loaded.
};

/// Of the height or the width, with so many cells in a thread and taps in a part.
Cut cut_of(const Problem& problem, int a, int cells, int taps);
/// Those that are worth an estimate.
std::vector<Cut> cuts_of(const Problem& problem, int a);

/// The tiles in a row of the target.
int64_t row_tiles(const Problem& problem, const kernels::ThreadAxis& width);
/// By rows, the tiles that a strip may have.
std::set<int> strip_sizes(const Problem& problem, const kernels::ThreadAxis& width);

}  // namespace faltung::gpu::planar
