#include "backends/gpu/gemm/cost.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace faltung::gpu::gemm {
namespace {

using kernels::Gemm;
using kernels::kChunkBytes;
using kernels::Panel;

constexpr double kSector = 32;
constexpr double kLine = 128;

/// The bytes of the sectors, or lines, that a run touches, if its start is aligned to `aligned`.
double touched(double run, double granule, double aligned) {
  return run + granule - std::min(granule, aligned);
}

double alignment_of_run(int64_t bytes) { return static_cast<double>(bytes & -bytes); }

/// Adds `times` fillings of a panel, of whose chunks `channels` in all are read.
void count_filling(JobCounts& job, const Panel& panel, const Tiling& tiling, int channels,
                   double times) {
  const int size = size_of(tiling.problem->dtype);
  const kernels::PanelAxis& width = panel.axes[kWidth];
  const int read = std::min(channels, panel.planes * panel.width);
  const double columns = 1.0 * panel.places() * panel.phases() * panel.fold;
  const double warps = panel.units() / 32.0;
  if (panel.channels_last) {
    const bool whole_rows =
        read == channels && tiling.bundles() == 1 && width.phases == width.period;
    const double run = 1.0 * read * size * (whole_rows ? width.held() * panel.fold : 1);
    const double aligned = alignment_of_run(int64_t{channels | read} * size);
    const double runs = columns * read * size / run;
    job.bytes_read += times * runs * touched(run, kSector, aligned);
    job.lines_read += times * panel.unit_accesses() *
                      std::max(runs * touched(run, kLine, aligned) / kLine, warps);
  } else {
    const double run = 1.0 * width.extent * width.period * panel.fold * size;
    const double runs = columns * read / (width.held() * panel.fold);
    const double pieces = std::max(32.0 * panel.unit_columns() / (width.held() * panel.fold),
                                   1.0 * panel.plane_lanes);
    job.bytes_read += times * runs * touched(run, kSector, panel.vector * size);
    job.lines_read += times * (runs * run / kLine + warps * panel.unit_accesses() * pieces / 2);
  }

  const int chunks = panel.unit_columns() / panel.fold;
  const int conflicts =
      panel.along_places ? 1 : std::max(chunks / width.phases / panel.plane_lanes, 1);
  job.deposits += times * warps * 4 * chunks * conflicts;
  if (panel.verbatim) {
    job.filling += times * (40 + 24 * panel.rounds());
    return;
  }
  const int batch = panel.batch(tiling.gemm.crew.held_words);
  const auto batches = static_cast<double>(ceil_div(panel.rounds(), batch));
  job.filling += times * (40 + batches * batch * (32 + 5 * panel.unit_accesses() + 7 * chunks));
  job.trips += times * batches;
}

void count_stores(JobCounts& job, const Tiling& tiling) {
  const Gemm& gemm = tiling.gemm;
  const kernels::Columns& columns = gemm.columns;
  const int size = size_of(tiling.problem->dtype);
  const int run = gemm.paired ? 2 : columns.run;
  const double sums = gemm.crew.matrices * columns.count / 2.0;
  const double each = 4 + (gemm.paired ? 5 : 0) + (columns.positions() > 1 ? 4 : 0) + run / 2.0;
  job.storing = 60 + 40 * gemm.crew.matrices + sums * (each / run + (gemm.gaps ? 2 : 1));

  // The bytes that one store leaves side by side.
  const int cell_width = columns.cell[kWidth];
  double piece = 1.0 * size * std::min(4 * run, columns.channels * cell_width);
  if (!columns.channels_last) {
    piece = 1.0 * size * std::min(gemm.paired ? 16 : 8, gemm.box[kWidth]) *
            std::min(cell_width, 4 * run);
  }
  const double bytes = 1.0 * gemm.cells() * columns.used() * size;
  job.lines_written = bytes / std::min(piece, kLine);
  job.bytes_written = bytes * std::max(kSector / piece, 1.0);
}

/// A maximum that still feels the lesser terms, as imperfect overlap does.
double soft_max(std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += term * term * term * term;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

JobCounts JobCounts::of(const Tiling& tiling) {
  const Gemm& gemm = tiling.gemm;
  const kernels::Crew& crew = gemm.crew;
  const int count = gemm.columns.count;
  JobCounts job{.turns = tiling.weight_pass() ? 1 : static_cast<double>(tiling.stages())};
  const double steps = job.turns * tiling.steps() * crew.consumers * crew.matrices;
  const int pieces = count / 128 + std::popcount(count % 128U);
  job.products = steps * (crew.warpgroups ? std::max(count / 2.0, 16.0 * pieces) : 0.8 * count);
  job.waits = job.turns * static_cast<double>(ceil_div(tiling.steps(), crew.steps_at_once));

  // Eight cells from two rows share banks, unless the rows' gap is a multiple of eight too.
  const int width = gemm.box[kWidth];
  const bool clash = width % 8 != 0 && (gemm.source.axes[kWidth].extent - width) % 8 != 0;
  const double left = 16 * (1 + (clash ? std::min(6.0 / width, 1.0) : 0));
  job.operands = steps * (left + (crew.warpgroups ? count / 4.0 : 1.0 * count / crew.matrices));

  count_filling(job, gemm.source, tiling, tiling.lowering->source_channels, job.turns);
  if (tiling.weight_pass()) {
    count_filling(job, gemm.target, tiling, tiling.lowering->target_channels, 1);
    return job;
  }
  count_stores(job, tiling);
  if (crew.resident_stages == 0) {
    job.bytes_read += job.turns * gemm.weight_bytes();
    job.deposits += job.turns * gemm.weight_bytes() / kLine;
  }
  return job;
}

int64_t workspace_bytes(const Tiling& tiling, int64_t splits) {
  const Gemm& gemm = tiling.gemm;
  if (!tiling.weight_pass())
    return tiling.blocks_per_split() * tiling.stages() * gemm.weight_bytes();
  const int64_t rows = int64_t{gemm.chunks()} * chunk_size(tiling.problem->dtype);
  return splits * tiling.blocks_per_split() * rows * gemm.columns.count * 4;
}

double seconds(const Tiling& tiling, const JobCounts& job, int64_t splits,
               const Hardware& hardware) {
  const kernels::Crew& crew = tiling.gemm.crew;
  const auto blocks = static_cast<double>(splits * tiling.blocks_per_split());
  const double each = std::ceil(blocks / hardware.multiprocessors);
  const double waves = std::ceil(each / tiling.resident_blocks);
  const auto jobs = static_cast<double>(ceil_div(tiling.jobs(), splits));
  const double shared = each * jobs;
  const double alone = waves * jobs;

  const double filling = (3 * job.filling + 1200 * job.trips) / crew.producers;
  const double consuming = 0.8 * job.products + 3 * job.storing + 30 * job.waits + 150 * job.turns;
  const double cycles = soft_max({
      shared * 1.15 * job.products,
      shared * 1.15 * (job.operands + job.deposits + job.lines_read + job.lines_written),
      shared * (job.bytes_read + job.bytes_written) / 24,
      alone * filling,
      alone * consuming,
      alone * job.turns * 2000 / crew.slots,
      bytes_moved(*tiling.problem) / hardware.bandwidth * hardware.clock,
  });
  const double ends = waves * (2000 + (filling * crew.producers + consuming) / job.turns);
  const bool strided_writes = tiling.weight_pass() && tiling.gemm.reversed;
  return (strided_writes ? 2.2 : 2) * kLaunchSeconds + (cycles + ends) / hardware.clock +
         2.0 * static_cast<double>(workspace_bytes(tiling, splits)) / hardware.bandwidth;
}

}  // namespace faltung::gpu::gemm
