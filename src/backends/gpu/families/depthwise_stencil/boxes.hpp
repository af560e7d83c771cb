// The boxes in which the planes kernel stages its work, and their places in shared memory.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/gpu/families/depthwise_stencil/tilings.hpp"

namespace faltung::gpu::stencil {

/// One operand's box in shared memory, in elements.
struct StagedBox {
  std::array<int64_t, 3> extent{};
  int64_t plane = 0;  ///< Pitches.
  int64_t slice = 0;
  int64_t row = 0;
  int64_t planes = 0;
  int64_t size = 0;  ///< With room for the misalignment of its runs; a multiple of 16 bytes.
  int64_t run = 0;   ///< The length of each.

  [[nodiscard]] int64_t elements() const { return planes * extent[0] * extent[1] * extent[2]; }
};

struct BoxPlan {
  int cut = -1;  ///< See kernels::Staging.
  StagedBox source;
  StagedBox target;
  std::array<int64_t, 3> boxes{};  ///< Along each axis.
  std::array<int, 3> tiles{};      ///< In a box.

  [[nodiscard]] int tile_count() const { return tiles[0] * tiles[1] * tiles[2]; }
};

/// Boxes of a size that could suit a block.
std::vector<BoxPlan> box_plans_of(const Problem& problem, const Tiling& tiling);

}  // namespace faltung::gpu::stencil
