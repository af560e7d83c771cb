// What both planar kernels ask of a problem, and how its source comes into shared memory.
#pragma once

#include <optional>
#include <string>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/gemm_planar/config.hpp"
#include "backends/gpu/families/gemm_planar/cost.hpp"

namespace faltung::gpu::kernels {

inline std::string literal(RowRoute route) {
  return concat("RowRoute{", static_cast<int>(route), '}');
}
FALTUNG_LITERAL(Edges, before, from)
FALTUNG_LITERAL(Pitches, channel, row)
FALTUNG_LITERAL(RowTile, route, channels, rows, pitches, access_bytes, row_edges, column_edges)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::planar {

/// Positions, tiles and weights are counted in 32 bits.
inline constexpr int64_t kMaxCount = 1 << 28;

/// Empty if the family takes the problem, whose axes are merged already.
std::string refusal(const Problem& problem);

/// The longest aligned access to a tensor's rows, in elements.
int vector_of(const Problem& problem, Operand operand);

/// How the lanes of a warp share a load: so many at adjacent places, by so many channels.
struct Lanes {
  bool channels_first;  ///< Whether the four lanes of a quad have channels, rather than places.
  int step_bytes;       ///< From one place to the next.
  int other_bytes = 0;  ///< The bits of whatever else is added to the addresses.
};

/// Where a kernel's windows start along one axis of the source.
struct Starts {
  int64_t first;
  int64_t least, most;
  int64_t bits = 0;  ///< Of the steps from the first to those at which a box starts.
};

/// What a kernel reads of the source for one k-tile.
struct RowDemand {
  int channels;
  Lanes lanes;
  Starts heights, widths;
  int row_gap;
  bool may_pass_group;  ///< Whether the next group's channels would do no harm.
};

/// A tile, with what the host needs to know of it besides.
struct SourceTile {
  kernels::RowTile tile;
  int lead = 0;            ///< The columns from an aligned access to the first window.
  double load_cycles = 1;  ///< For which one load occupies shared memory.
  Fill fill;
};

class Source {
 public:
  explicit Source(const Problem& problem);

  /// These give nothing if the route cannot serve, or the tile is far too large for shared memory.
  /// Here so many boxes of these columns lie side by side.
  [[nodiscard]] std::optional<SourceTile> by_rows(const RowDemand& demand, int64_t rows,
                                                  int64_t columns, int64_t boxes) const;
  /// And here the first window's start and the last one's end are so many elements apart, in so
  /// many planes.
  [[nodiscard]] std::optional<SourceTile> by_runs(const RowDemand& demand, int64_t elements,
                                                  int64_t planes, bool has_one_row) const;

  /// For a tile that comes by rows.
  [[nodiscard]] TensorMapping mapping(const kernels::RowTile& tile) const;

  [[nodiscard]] int64_t width() const { return shape_.sizes[4]; }
  [[nodiscard]] int64_t plane() const { return shape_.sizes[3] * width(); }

 private:
  [[nodiscard]] double share_inside(int channels) const;

  View shape_;
  int element_bytes_;
  int64_t group_channels_;
  std::optional<TensorMapping> mapping_;
  bool has_runs_;
  int64_t run_steps_;   ///< The bits of the steps between rows, slices, channels and samples.
  bool misses_slices_;  ///< Whether windows meet zeros along the depth.
};

}  // namespace faltung::gpu::planar
