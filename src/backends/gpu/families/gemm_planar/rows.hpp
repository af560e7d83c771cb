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
FALTUNG_LITERAL(RowTile, route, vector, channels, rows, width, channel_pitch, row_pitch,
                access_bytes)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::planar {

/// Positions, tiles and weights are counted in 32 bits.
inline constexpr int64_t kMaxCount = 1 << 28;

/// Empty if the family takes the problem, whose axes are merged already.
std::string refusal(const Problem& problem);

/// The longest aligned access to a tensor's rows, in elements.
int vector_of(const Problem& problem, Operand operand);

/// What a kernel reads of the source for one k-tile.
struct RowDemand {
  int channels;
  int64_t rows;
  int64_t first;    ///< The column at which the first box starts.
  int64_t starts;   ///< The bits of the steps from there to the other boxes.
  int64_t columns;  ///< Of a box.
  int access_bytes;
  /// Of one channel, what the lanes read that shared memory serves together. The next channel must
  /// start an odd multiple of this on, or they would meet in its banks.
  int run_bytes;
  bool may_pass_group;  ///< Whether the next group's channels would do no harm.
};

class Source {
 public:
  explicit Source(const Problem& problem);

  /// Nothing if it is far too large for shared memory.
  [[nodiscard]] std::optional<kernels::RowTile> tile_for(const RowDemand& demand) const;
  /// For a tile that the TMA fills.
  [[nodiscard]] TensorMapping mapping(const kernels::RowTile& tile) const;
  /// Adds so many fills of the tile.
  void count(double times, const kernels::RowTile& tile, int held_words, Counts& counts) const;

 private:
  int element_bytes_;
  int vector_;
  int64_t group_channels_;
  bool is_grouped_;
  int64_t width_;
  std::optional<TensorMapping> mapping_;
};

/// Shares the registers of a multiprocessor among so many consumers and a producer.
kernels::PipelineConfig pipeline_for(int consumers, kernels::RowRoute route);
/// What each thread of a consumer then has.
int consumer_registers(const kernels::PipelineConfig& pipeline);

/// The shared memory that a block may take. Loads of less than a chunk pass through the L1 cache,
/// which has the rest.
int shared_room(const kernels::RowTile& tile, int element_bytes, const Hardware& hardware);

}  // namespace faltung::gpu::planar
