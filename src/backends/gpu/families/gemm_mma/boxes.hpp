#pragma once

#include <vector>

#include "backends/gpu/families/gemm_mma/lowering.hpp"

namespace faltung::gpu::gemm {

/// The cells of one job.
struct Box {
  int samples = 1;
  std::array<int, 3> cells{1, 1, 1};

  bool operator==(const Box&) const = default;
};

/// A few boxes of at most `capacity` cells: from those that need the fewest jobs to those that read
/// the least of the source.
std::vector<Box> good_boxes(const Problem& problem, const Lowering& lowering, int capacity);

}  // namespace faltung::gpu::gemm
