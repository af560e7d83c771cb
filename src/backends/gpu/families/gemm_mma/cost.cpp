#include "backends/gpu/families/gemm_mma/cost.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/gpu/model/cost_model.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::GemmConfig;
using kernels::SmemTile;

constexpr double kLine = 128;

/// The bytes of the sectors, or lines, that a run touches, if its start is aligned to `aligned`.
double touched(double run, double granule, double aligned) {
  return run + granule - std::min(granule, aligned);
}

double alignment_of_run(int64_t bytes) { return static_cast<double>(bytes & -bytes); }

/// Adds `times` fillings of a tile, of whose chunks `channels` in all are read.
void count_filling(JobCounts& job, const SmemTile& tile, const Tiling& tiling, int channels,
                   double times) {
  const int size = size_of(tiling.problem->dtype);
  const kernels::SmemAxis& width = tile.axes[kWidth];
  const int read = std::min(channels, tile.planes * tile.width);
  const double columns = 1.0 * tile.places() * tile.phases() * tile.fold;
  const double warps = tile.units() / 32.0;
  if (tile.channels_last) {
    const bool whole_rows =
        read == channels && tiling.bundles() == 1 && width.phases == width.period;
    const double run = 1.0 * read * size * (whole_rows ? width.held() * tile.fold : 1);
    const double aligned = alignment_of_run(int64_t{channels | read} * size);
    const double runs = columns * read * size / run;
    job.bytes_read += times * runs * touched(run, kSectorBytes, aligned);
    job.lines_read +=
        times * tile.unit_accesses() * std::max(runs * touched(run, kLine, aligned) / kLine, warps);
  } else {
    const double run = 1.0 * width.extent * width.period * tile.fold * size;
    const double runs = columns * read / (width.held() * tile.fold);
    const double pieces =
        std::max(32.0 * tile.unit_columns() / (width.held() * tile.fold), 1.0 * tile.plane_lanes);
    job.runs_read += times * runs / (tiling.boxes(kWidth) == 1 ? tile.axes[kHeight].held() : 1);
    job.bytes_read += times * runs * touched(run, kSectorBytes, tile.vector * size);
    job.lines_read += times * (runs * run / kLine + warps * tile.unit_accesses() * pieces / 2);
  }

  const int chunks = tile.unit_columns() / tile.fold;
  const int conflicts =
      tile.along_places ? 1 : std::max(chunks / width.phases / tile.plane_lanes, 1);
  job.deposits += times * warps * 4 * chunks * conflicts;
  if (tile.cp_async) {
    job.filling += times * (40 + 24 * tile.rounds());
    return;
  }
  const int batch = tile.batch(tiling.gemm.pipeline.held_words);
  const auto batches = static_cast<double>(ceil_div(tile.rounds(), batch));
  job.filling += times * (40 + batches * batch * (32 + 5 * tile.unit_accesses() + 7 * chunks));
  job.trips += times * batches;
}

void count_stores(JobCounts& job, const Tiling& tiling) {
  const GemmConfig& gemm = tiling.gemm;
  const kernels::Columns& columns = gemm.columns;
  const int size = size_of(tiling.problem->dtype);
  const int run = gemm.paired ? 2 : columns.run;
  const double sums = gemm.pipeline.matrices * columns.count / 2.0;
  const double each = 4 + (gemm.paired ? 5 : 0) + (columns.separable() ? 0 : 8) + run / 2.0;
  job.storing = 60 + 40 * gemm.pipeline.matrices + sums * (each / run + (gemm.gaps ? 2 : 1));

  // The bytes that one store leaves side by side.
  const int cell_width = columns.cell[kWidth];
  double piece = 1.0 * size * std::min(4 * run, columns.channels * cell_width);
  if (!columns.channels_last) {
    piece = 1.0 * size * std::min(gemm.paired ? 16 : 8, gemm.box[kWidth]) *
            std::min(cell_width, 4 * run);
  }
  const double bytes = 1.0 * gemm.cells() * gemm.period[0] * gemm.period[1] * gemm.period[2] *
                       columns.channels * size;
  const Layout& layout = member(*tiling.problem, tiling.lowering->target());
  const int64_t starts =
      columns.channels_last
          ? layout.spatial[kWidth] | columns.channels
          : layout.channel |
                (gemm.box[kWidth] == tiling.lowering->axes[kWidth].cells && columns.positions() == 1
                     ? 0
                     : layout.spatial[kHeight] | gemm.box[kWidth] * cell_width) |
                tiling.lowering->axes[kWidth].shift;
  if (!columns.channels_last) {
    const int rows = tiling.boxes(kWidth) == 1 ? gemm.box[kHeight] * gemm.period[kHeight] : 1;
    job.runs_written = bytes / (rows * gemm.box[kWidth] * gemm.period[kWidth] * size);
  }
  job.lines_written = bytes / std::min(piece, kLine);
  job.bytes_written =
      bytes / piece *
      std::max(touched(piece, kSectorBytes, alignment_of_run(starts * size)), 1.0 * kSectorBytes);
}

/// As smooth_max, but with fourth powers, since warp specialisation overlaps the terms better.
double sharp_max(std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += term * term * term * term;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

JobCounts JobCounts::of(const Tiling& tiling) {
  const GemmConfig& gemm = tiling.gemm;
  const kernels::PipelineConfig& pipeline = gemm.pipeline;
  const int count = gemm.columns.count;
  JobCounts job{.iterations = tiling.weight_pass() ? 1 : static_cast<double>(tiling.k_tiles())};
  const double steps =
      job.iterations * tiling.steps() * pipeline.consumers_per_job() * pipeline.matrices;
  const int pieces = count / 128 + std::popcount(count % 128U);
  job.products = steps * (pipeline.wgmma ? std::max(count / 2.0, 16.0 * pieces) : 0.8 * count);
  job.waits =
      job.iterations * static_cast<double>(ceil_div(tiling.steps(), pipeline.steps_at_once));

  // Eight cells from two rows share banks, unless the rows' gap is a multiple of eight too.
  const int width = gemm.box[kWidth];
  const bool clash = width % 8 != 0 && (gemm.source.axes[kWidth].extent - width) % 8 != 0;
  const double left = 16 * (1 + (clash ? std::min(6.0 / width, 1.0) : 0));
  job.operands = steps * (left + (pipeline.wgmma ? count / 4.0 : 1.0 * count / pipeline.matrices));

  count_filling(job, gemm.source, tiling, tiling.lowering->source_channels, job.iterations);
  if (tiling.weight_pass()) {
    count_filling(job, gemm.target, tiling, tiling.lowering->target_channels, 1);
    return job;
  }
  count_stores(job, tiling);
  if (pipeline.resident_k_tiles == 0) {
    job.bytes_read += job.iterations * gemm.weight_bytes();
    job.deposits += job.iterations * gemm.weight_bytes() / kLine;
  }
  return job;
}

int64_t workspace_bytes(const Tiling& tiling, int64_t splits) {
  const GemmConfig& gemm = tiling.gemm;
  if (!tiling.weight_pass())
    return tiling.blocks_per_split() * tiling.k_tiles() * gemm.weight_bytes();
  const int64_t rows = int64_t{gemm.chunks()} * chunk_size(tiling.problem->dtype);
  return splits * tiling.blocks_per_split() * rows * gemm.columns.count * 4;
}

Counts Counts::of(const Tiling& tiling, const JobCounts& job, int64_t splits) {
  const Problem& problem = *tiling.problem;
  Counts counts{.job = job,
                .pipeline = tiling.gemm.pipeline,
                .resident_blocks = tiling.resident_blocks,
                .blocks = static_cast<double>(splits * tiling.blocks_per_split()),
                .jobs = static_cast<double>(ceil_div(tiling.jobs(), splits)),
                .memory_bytes = bytes_moved(problem)};
  (tiling.weight_pass() ? counts.partial_bytes : counts.packed_bytes) =
      static_cast<double>(workspace_bytes(tiling, splits));
  if (tiling.gemm.reversed) counts.scattered_weights = counts.partial_bytes / 4;
  return counts;
}

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/gemm_mma/hopper_costs.inc"
  };
  return kCosts;
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const JobCounts& job = c.job;
  const kernels::PipelineConfig& pipeline = c.pipeline;
  const double each = std::ceil(c.blocks / hardware.multiprocessors);
  const double waves = std::ceil(each / c.resident_blocks);
  const double shared = each * c.jobs;
  const double alone = waves * c.jobs;

  const double filling =
      costs.filling * job.filling + costs.trip * job.trips + costs.filled_line * job.lines_read;
  const double multiplying =
      costs.lone_product * job.products + costs.wait * job.waits + costs.iteration * job.iterations;
  const double consuming = multiplying + costs.job + costs.storing * job.storing +
                           costs.lone_line_written * job.lines_written;
  const double sharing = costs.operand * job.operands + costs.deposit * job.deposits +
                         costs.line_read * job.lines_read + costs.line_written * job.lines_written;
  const double moving = costs.byte_read * job.bytes_read + costs.byte_written * job.bytes_written +
                        costs.run_read * job.runs_read + costs.run_written * job.runs_written;
  const double issuing = costs.filling_issue * job.filling +
                         costs.storing_issue * pipeline.consumers_per_job() * job.storing;
  const double cycles = sharp_max({
      // What the blocks of a multiprocessor share.
      shared * costs.product * job.products,
      shared * sharing,
      shared * moving,
      shared * issuing,
      // What each goes through in order.
      alone * filling / pipeline.producers,
      alone * consuming / (pipeline.ping_pong ? pipeline.consumers : 1),
      pipeline.ping_pong ? alone * multiplying : 0,
      alone * job.iterations * costs.latency / pipeline.stages,
      costs.memory_share * copy_cycles(c.memory_bytes, hardware),
  });
  const double ends = costs.start + filling / job.iterations + costs.first_job * consuming;
  return (cycles + waves * ends + weight_launch_cycles(c, costs)) / hardware.clock;
}

}  // namespace faltung::gpu::gemm
