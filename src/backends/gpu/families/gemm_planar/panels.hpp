// How a schedule of a forward or data pass divides the tensors: into panels and tiles of the
// target, k-tiles, and blocks of columns.
#pragma once

#include <algorithm>
#include <numeric>

#include "backends/gpu/families/gemm_planar/cuts.hpp"
#include "backends/gpu/families/gemm_planar/schedules.hpp"

namespace faltung::gpu::planar {

/// How the target falls into panels and tiles, and how those lie in the source.
class Panels {
 public:
  Panels(const Problem& problem, const ForwardSchedule& schedule)
      : strip_tiles(schedule.strip_tiles),
        tile_rows(ceil_div(target_extent(problem, kHeight), schedule.config.height.cells)),
        strips(ceil_div(row_tiles(problem, schedule.config.width), strip_tiles)),
        count(problem.batch * target_extent(problem, kDepth) * strips),
        tiles(count * tile_rows * strip_tiles),
        config_(schedule.config) {}

  int64_t strip_tiles, tile_rows, strips, count, tiles;

  /// The most that a job meets.
  [[nodiscard]] int64_t job_tile_rows() const { return runs_met(strip_tiles); }
  [[nodiscard]] int64_t job_panels() const {
    return std::min(runs_met(tile_rows * strip_tiles), count);
  }

  // By rows: those of the source for a panel, and the most for a job.
  [[nodiscard]] int64_t rows() const {
    return (tile_rows - 1) * config_.height.advance() + config_.height.reach();
  }
  [[nodiscard]] int64_t job_rows() const {
    const int advance = config_.height.advance();
    const int halo = config_.height.reach() - advance;
    return job_tile_rows() * advance + (halo > 0 ? job_panels() : 1) * halo;
  }

  // By runs, in elements. The later tiles of a job must start no earlier than its first.
  [[nodiscard]] bool has_ordered_tiles(const Source& source) const {
    return tile_rows == 1 || row_step(source) >= row_length() - config_.width.advance();
  }
  /// Whole chunks, with room for a plane's skew and for rounding its run out.
  [[nodiscard]] int64_t pitch(const Source& source, int element_bytes) const {
    const int chunk = kernels::kChunkBytes / element_bytes;
    return round_up(std::max(source.plane(), panel_length(source)), chunk) + int64_t{2} * chunk;
  }
  [[nodiscard]] int64_t window(const Source& source) const {
    return int64_t{config_.height.reach() - 1} * config_.row_gap * source.width() +
           config_.width.reach();
  }
  [[nodiscard]] int64_t job_length(const Source& source, int element_bytes) const {
    const int64_t after_row =
        tile_rows > 1 ? std::max<int64_t>(row_step(source) - row_length(), 0) : 0;
    const int64_t after_panel = pitch(source, element_bytes) - panel_length(source);
    return int64_t{config_.job_tiles() - 1} * config_.width.advance() +
           (job_tile_rows() - 1) * after_row +
           (job_panels() - 1) * std::max<int64_t>(after_panel - after_row, 0) + window(source);
  }

 private:
  [[nodiscard]] int64_t runs_met(int64_t run) const {
    const int64_t job = config_.job_tiles();
    return ceil_div(job + run - std::gcd(job, run), run);
  }
  [[nodiscard]] int64_t row_step(const Source& source) const {
    return int64_t{config_.height.advance()} * config_.row_gap * source.width();
  }
  [[nodiscard]] int64_t row_length() const { return strip_tiles * config_.width.advance(); }
  [[nodiscard]] int64_t panel_length(const Source& source) const {
    return (tile_rows - 1) * row_step(source) + row_length();
  }

  const kernels::PlanarConfig& config_;
};

inline int64_t channel_blocks(const Problem& problem, const kernels::PlanarConfig& config) {
  return ceil_div(source_channels(problem), config.source.channels);
}
inline int64_t k_tiles(const Problem& problem, const kernels::PlanarConfig& config) {
  return taps(problem) / config.height.taps / config.width.taps * channel_blocks(problem, config);
}
inline int64_t column_blocks(const Problem& problem, const kernels::PlanarConfig& config) {
  return ceil_div(target_channels(problem), config.columns);
}
inline int64_t packed_bytes(const Problem& problem, const kernels::PlanarConfig& config) {
  return problem.groups * column_blocks(problem, config) * k_tiles(problem, config) *
         config.weight_bytes();
}

}  // namespace faltung::gpu::planar
