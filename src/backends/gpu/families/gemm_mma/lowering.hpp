// The ways to read a convolution as a matrix product (see config.hpp), before any tiling.
#pragma once

#include <array>
#include <vector>

#include "backends/gpu/families/gemm_mma/config.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu::gemm {

/// The most columns of one block's product.
inline constexpr int kMaxColumns = 256;

/// The elements in a chunk.
constexpr int chunk_size(DType dtype) { return kernels::kChunkBytes / size_of(dtype); }

struct LoweredAxis : kernels::CellAxis {
  int cells = 1;
  int window = 1;  ///< Along the width, folded columns count as one.
  int joins = 1;   ///< Pairs of a position in the window and one in the cell that have a tap.
};

struct Lowering {
  bool reversed = false;
  int bundle = 1;
  int fold = 1;
  std::array<LoweredAxis, 3> axes;
  int source_channels = 1;  ///< Of a bundle.
  int target_channels = 1;

  [[nodiscard]] Operand source() const { return reversed ? Operand::y : Operand::x; }
  [[nodiscard]] Operand target() const { return reversed ? Operand::x : Operand::y; }
  [[nodiscard]] int cell_positions() const { return axes[0].cell * axes[1].cell * axes[2].cell; }
};

std::vector<Lowering> lowerings_of(const Problem& problem);

}  // namespace faltung::gpu::gemm
