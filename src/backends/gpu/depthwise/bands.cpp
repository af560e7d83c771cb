// The solver for kernels/depthwise_bands.cuh: 16-bit depthwise problems with large filters.
#include <algorithm>
#include <cmath>
#include <span>

#include "backends/gpu/depthwise/trays.hpp"
#include "backends/gpu/estimate.hpp"
#include "backends/gpu/shortlist.hpp"
#include "backends/gpu/slabs.hpp"
#include "backends/gpu/solvers.hpp"
#include "core/text.hpp"

namespace faltung::gpu {
namespace depthwise {
namespace {

using kernels::Bands;
using kernels::kMatrixRows;
using kernels::Tray;

/// With fewer, plain multiply-adds keep up with memory, unless the layout changes on the way.
constexpr int64_t kFewestTaps = 20;
constexpr int kSpareRegisters = 36;
/// Tensor cores round their running sums towards zero, so no chain of them is longer than this.
constexpr int64_t kMostProductsInSum = 4096;
constexpr int kUnitInstructions = 22;
constexpr int kJobInstructions = 60;

struct BandSchedule {
  Bands bands;
  int64_t jobs = 0;
  int64_t jobs_per_split = 0;
  Workload workload;
  double seconds = 0;

  [[nodiscard]] std::array<int, 5> kind() const {
    return {bands.target.channels, bands.matrix_rows(), bands.chunks, bands.threads(),
            bands.matrices * bands.pairs};
  }
  [[nodiscard]] int64_t splits() const { return ceil_div(jobs, jobs_per_split); }
};

int rounds(const Tray& tray, const Bands& bands) {
  return static_cast<int>(ceil_div(tray.units(), bands.threads()));
}

int64_t boxes_along(const Problem& problem, const Bands& bands, int a) {
  return ceil_div(view(problem, target_of(problem)).sizes.at(2 + a), bands.target.extent[a]);
}

/// Whether every offset within a box fits 32 bits.
bool is_compact(const Tray& tray, const Layout& layout) {
  const auto reach = [](int64_t count, int64_t stride) {
    return static_cast<double>(count) * std::abs(static_cast<double>(stride));
  };
  double total = reach(tray.samples - 1, layout.outer) + reach(tray.channels, layout.channel);
  for (int a = 0; a < 3; ++a) total += reach(tray.extent[a], layout.spatial.at(a));
  return total < static_cast<double>(kMaxBlocks);
}

int registers(const Problem& problem, const Bands& bands) {
  int count = kSpareRegisters + rounds(bands.source, bands) * bands.source.unit_words();
  if (problem.pass == Pass::weight || bands.accumulate) {
    count += rounds(bands.target, bands) * bands.target.unit_words();
  }
  if (problem.pass == Pass::weight)
    return count + 4 * bands.pairs * bands.offsets() + 2 * bands.chunks + 4;
  return count + bands.matrices * (4 * bands.chunks + 3) + bands.offsets() +
         2 * std::min(bands.window(), 8);
}

int shared_bytes(const Problem& problem, const Bands& bands) {
  const int trays = 2 * bands.tables_start();
  if (problem.pass == Pass::weight)
    return std::max(trays, 4 * bands.exchange_size() * bands.threads() / kWarp);
  return trays + 4 * bands.target.channels * bands.filter_rows() * bands.table_size();
}

/// Adds one trip of a tray between global and shared memory.
void count_carrying(Workload& job, const Tray& tray, const Bands& bands, const Problem& problem) {
  const double units = 1.0 * tray.units() / bands.threads();
  const int packs = tray.channels_last ? 2 : tray.unit_channels;
  const int shuffles = tray.channels_last ? 2 * tray.unit_channels : tray.unit_channels;
  job.instructions += rounds(tray, bands) * (kUnitInstructions + 5 * packs + shuffles);

  // Channels-last, each pixel's piece is in a line of its own unless the tray has all channels.
  const double warp_bytes = 2.0 * kWarp * tray.unit_channels * tray.unit_columns;
  const double pieces = tray.channels_last ? warp_bytes / (2 * tray.channels) : 0;
  const double lines = std::min(pieces, pieces * static_cast<double>(problem.groups) / 64);
  job.shared_cycles += units * (std::max({lines, warp_bytes / 128, 1.0 * packs}) +
                                std::max(warp_bytes / 128, 1.0 * tray.unit_channels));
}

/// What one warp does for one job.
Workload count_job(const Problem& problem, const Bands& bands) {
  Workload job{.instructions = kJobInstructions};
  count_carrying(job, bands.source, bands, problem);
  count_carrying(job, bands.target, bands, problem);

  int blocks = 0;  // Of the band, that meet the window.
  for (int chunk = 0; chunk < bands.chunks; ++chunk) {
    blocks += std::clamp(bands.window() - bands.met(chunk, 0), 0, bands.offsets()) -
              std::clamp(-bands.met(chunk, 0), 0, bands.offsets());
  }
  if (problem.pass == Pass::weight) {
    const auto tiles =
        static_cast<double>(ceil_div(bands.matrix_rows(), int64_t{kMatrixRows} * bands.tile_warps));
    job.matrix_products = tiles * bands.pairs * blocks;
    job.shared_cycles += tiles * (2 * bands.chunks + 4 * bands.pairs * bands.window());
    job.instructions += tiles * (40 + bands.chunks + bands.pairs * (10 + bands.window() + blocks));
    return job;
  }
  const auto tiles = static_cast<double>(
      ceil_div(bands.matrix_rows(), int64_t{kMatrixRows} * bands.tile_warps * bands.matrices));
  const double steps = tiles * bands.filter_rows();
  job.matrix_products = steps * bands.matrices * blocks / 2;
  job.shared_cycles += steps * (bands.offsets() + 2 * bands.matrices * bands.window()) +
                       2 * tiles * bands.matrices * bands.chunks;
  job.instructions +=
      steps * (2 * bands.offsets() + bands.matrices * (4 + bands.window() / 2.0 + 0.7 * blocks)) +
      tiles * bands.matrices * (50 + 12 * bands.chunks);
  return job;
}

/// The bytes that come from the L2 cache again: halos, half-used sectors, and other blocks of taps.
double reread_bytes(const Problem& problem, const BandSchedule& schedule) {
  const Bands& bands = schedule.bands;
  double staged = 0;
  for (const Tray& tray : {bands.source, bands.target}) {
    const double piece = 2.0 * tray.channels;
    const bool partial = tray.channels_last && tray.channels < problem.groups;
    const double waste = partial ? std::max(64 / piece, 1.0) : 1;
    staged += 2.0 * waste * tray.rows() * tray.extent[kWidth];
  }
  staged *= static_cast<double>(schedule.jobs * problem.groups * bands.tap_groups());
  return std::max(staged - bytes_moved(problem), 0.0);
}

void add_schedules(const Problem& problem, const Hardware& hardware, const Bands& bands,
                   std::vector<BandSchedule>& schedules) {
  BandSchedule schedule{.bands = bands, .jobs = ceil_div(problem.batch, bands.target.samples)};
  for (int a = 0; a < 3; ++a) schedule.jobs *= boxes_along(problem, bands, a);
  Workload& workload = schedule.workload;
  workload = {.threads = bands.threads(),
              .shared_bytes = shared_bytes(problem, bands),
              .resident_threads = resident_threads(registers(problem, bands))};
  const int64_t at_once =
      int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
  if (at_once == 0 || schedule.jobs > kMaxBlocks / 2 ||
      !is_compact(bands.source, member(problem, source_of(problem))) ||
      !is_compact(bands.target, member(problem, target_of(problem)))) {
    return;
  }

  const bool weight_pass = problem.pass == Pass::weight;
  const Workload job = count_job(problem, bands);
  const int64_t groups = ceil_div(problem.groups, bands.target.channels) * bands.tap_groups();
  const int64_t chain =
      ceil_div(bands.matrix_rows(), int64_t{kMatrixRows} * bands.tile_warps) * bands.chunks;
  const double setup =
      weight_pass ? bands.pairs * (60 + 4.0 * bands.offsets())
                  : 40.0 * bands.filter_rows() * bands.table_size() / (kWarp * bands.tile_warps);
  workload.bytes = bytes_moved(problem);
  workload.reread_bytes = reread_bytes(problem, schedule);
  for (const int64_t waves : {1, 2, 3, 4, 8}) {
    int64_t length = ceil_div(schedule.jobs, std::max<int64_t>(waves * at_once / groups, 1));
    if (weight_pass) length = std::min(length, ceil_div(kMostProductsInSum, chain));
    if (length == schedule.jobs_per_split) continue;
    schedule.jobs_per_split = length;
    const auto jobs = static_cast<double>(length);
    workload.blocks = groups * schedule.splits();
    workload.instructions = 100 + setup + jobs * job.instructions;
    workload.shared_cycles = jobs * job.shared_cycles;
    workload.matrix_products = jobs * job.matrix_products;
    workload.waits = 3 + jobs;
    schedule.seconds = workload.seconds(hardware);
    if (weight_pass)
      schedule.seconds += slab_seconds(problem, schedule.splits() * bands.tile_warps, hardware);
    schedules.push_back(schedule);
  }
}

std::string literal(const Tray& tray) {
  return braced(tray.channels, tray.samples, braced(join(tray.extent, ", ")), tray.pitch,
                tray.channels_last, tray.unit_channels, tray.unit_columns);
}

std::string literal(const Bands& bands) {
  std::vector<std::string> axes;
  for (const auto& [kernel, dilation, pad, haloed] : bands.axes) {
    axes.push_back(braced(kernel, dilation, pad, haloed));
  }
  return "Bands" + braced(braced(join(axes, ", ")), bands.reversed, bands.accumulate,
                          literal(bands.source), literal(bands.target), bands.chunks,
                          bands.tile_warps, bands.tap_warps, bands.matrices, bands.pairs);
}

Program program_of(const BandSchedule& schedule, const Problem& problem, const Hardware& hardware) {
  const Bands& bands = schedule.bands;
  const Workload& workload = schedule.workload;
  const bool weight_pass = problem.pass == Pass::weight;
  const kernels::BandsArguments arguments{
      .geometry = geometry_of(problem),
      .source = side_of(problem, source_of(problem)),
      .target = side_of(problem, target_of(problem)),
      .w = side_of(problem, Operand::w).strides,
      .bias_stride = problem.bias_stride,
      .batch = static_cast<int>(problem.batch),
      .channels = static_cast<int>(problem.groups),
      .bias = problem.bias != Bias::none,
      .channel_groups = ceil_div(problem.groups, bands.target.channels),
      .boxes = {boxes_along(problem, bands, 0), boxes_along(problem, bands, 1),
                boxes_along(problem, bands, 2)},
      .jobs = static_cast<int>(schedule.jobs),
      .jobs_per_split = static_cast<int>(schedule.jobs_per_split)};

  const std::string options =
      concat("box=", bands.target.samples, 'x',
             join(std::span(bands.target.extent).last(spatial_rank(problem)), "x"),
             ",tile=", weight_pass ? bands.pairs : bands.matrices, 'x', bands.chunks,
             ",warps=", join(Dims{bands.target.channels, bands.tap_warps, bands.tile_warps}, "x"),
             ",splits=", schedule.splits());
  const std::string config = literal(bands) + (weight_pass ? ", BandGradient" : ", BandCorrelator");
  Program program = workload.program(
      options, hardware,
      {"depthwise_bands.cuh", "depthwise_bands", "BandsArguments", problem.dtype, config},
      as_bytes(arguments));
  if (weight_pass)
    finish_with_slabs(program, problem, schedule.splits() * bands.tile_warps, hardware);
  return program;
}

}  // namespace
}  // namespace depthwise

Proposal propose_depthwise_bands(const Problem& problem, const Hardware& hardware) {
  using namespace depthwise;
  if (std::string reason = obstacle(problem); !reason.empty()) return Proposal::decline(reason);
  if (size_of(problem.dtype) != 2) return Proposal::decline("it takes only bf16 and f16");
  if (problem.out_channels != 1) return Proposal::decline("it takes no channel multiplier");
  if (untiled(problem).sums_source) return Proposal::decline("it sums a bias gradient only over y");
  const bool mixed = nearest_order(problem, Operand::x) != nearest_order(problem, Operand::y);
  if (taps(problem) < kFewestTaps && !mixed)
    return Proposal::decline("the filter is too small to gain");
  if (std::any_of(problem.axes.begin(), problem.axes.end(),
                  [](const Axis& axis) { return axis.stride > 1; })) {
    return Proposal::decline("it takes only a stride of one");
  }
  if (!fills_trays(problem, Operand::x) || !fills_trays(problem, Operand::y)) {
    return Proposal::decline("neither the channels nor the columns of x or y are adjacent");
  }

  std::vector<BandSchedule> schedules;
  for_each_bands(problem,
                 [&](const Bands& bands) { add_schedules(problem, hardware, bands, schedules); });
  return shortlist(std::move(schedules), [&](const BandSchedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
