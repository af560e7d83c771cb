// The solver for pixels_kernel.cuh and walk_kernel.cuh: depthwise problems whose channels are
// adjacent.
#include <algorithm>

#include "backends/gpu/families/depthwise_stencil/schedule.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace stencil {
namespace {

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/depthwise_stencil/hopper_pixels_costs.inc"
};

constexpr int kInstructionsPerAccess = 2;
constexpr std::size_t kScheduledWalks = 8;
constexpr int64_t kMaxPixelStride = 1 << 20;

/// The most adjacent channels that one access may take.
int widest_pack(const Problem& problem) {
  if (problem.out_channels > 1) return 1;
  int64_t multiples = problem.groups;
  int alignment = Layout::kFullAlignment;
  for (const Layout& layout : {problem.x, problem.y}) {
    multiples |= layout.outer | layout.spatial[0] | layout.spatial[1] | layout.spatial[2];
    alignment = std::min(alignment, layout.alignment);
  }
  return dividing_power_of_two(multiples, alignment / size_of(problem.dtype));
}

std::vector<Tiling> tilings_of(const Problem& problem, const Recipe& wanted) {
  std::vector<Tiling> tilings;
  std::vector<Tiling> walks;
  const auto depth = static_cast<int>(view(problem, target_of(problem)).sizes[2]);
  kernels::Stencil base = untiled(problem);
  const int widest = widest_pack(problem);
  for (base.channels = std::max(widest / 8, 1); base.channels <= widest; base.channels *= 2) {
    if (!wanted.allows("pack", base.channels)) continue;
    for_each_tiling(problem, base, wanted, [&](const kernels::Stencil& stencil) {
      tilings.emplace_back(problem, stencil, kInstructionsPerAccess);
      if (can_walk(problem, stencil)) walks.push_back(walking(problem, tilings.back(), depth));
    });
  }
  tilings = most_promising(std::move(tilings), kScheduledTilings);
  for (const Tiling& walk : most_promising(std::move(walks), kScheduledWalks)) {
    const Tiling tile(problem, walk.stencil, kInstructionsPerAccess);
    for (const int length : even_sizes(depth, {4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 128})) {
      if (wanted.allows("walk", length)) tilings.push_back(walking(problem, tile, length));
    }
  }
  return tilings;
}

/// All the channels, or enough of them to fill sectors.
std::vector<int> channel_lane_choices(int64_t packs, int pack_bytes) {
  std::vector<int> choices;
  for (const int lanes : {4, 8, 16, 32, 64}) {
    if (lanes < packs && lanes * pack_bytes >= kSectorBytes) choices.push_back(lanes);
  }
  if (packs <= 64) choices.push_back(static_cast<int>(packs));
  return choices;
}

/// Counts what one warp does.
void count_work(Schedule& schedule, const Problem& problem) {
  const Tiling& tiling = *schedule.tiling;
  const kernels::Stencil& s = tiling.stencil;
  const int64_t pixel_bytes = view(problem, target_of(problem)).sizes[1] * size_of(problem.dtype);
  const int pack_bytes = s.channels * size_of(problem.dtype);
  const int piece_bytes = schedule.lanes.channels * pack_bytes;

  // A warp's access is a piece of each of several pixels, and costs a cycle for each line it meets.
  const int alignment = dividing_power_of_two(pixel_bytes | piece_bytes, kCacheLineBytes);
  const double lines = 1.0 * kWarp * pack_bytes / piece_bytes *
                       (piece_bytes + kCacheLineBytes - alignment) / kCacheLineBytes;
  Workload& workload = schedule.workload;
  workload.jobs = static_cast<double>(schedule.jobs_per_split) / schedule.lanes.tiles;
  workload.multiply_adds = tiling.multiply_adds;
  // A walk's instructions get a price of their own, in the count that nothing else here uses.
  (tiling.walk > 0 ? workload.copying_instructions : workload.instructions) =
      tiling.instructions - tiling.multiply_adds;
  workload.shared_cycles =
      lines * (tiling.source_loads + tiling.target_accesses) + 4 * tiling.weight_loads;
  workload.loaded_bytes = kWarp * pack_bytes * tiling.source_loads / std::max(tiling.walk, 1);
  workload.runs = piece_bytes < pixel_bytes ? bytes_moved(problem) / piece_bytes : 0;
  // A walk waits only for its first slice.
  const double further_waits = tiling.walk > 0 ? 0 : tiling.source_loads / 40;
  workload.waits = (problem.primal ? 2 : 1) + further_waits;

  // Windows that overlap those of other blocks, and pieces that are not whole lines, are read
  // again.
  const kernels::StencilAxis& depth = s.axes[kDepth];
  const kernels::StencilAxis& height = s.axes[kHeight];
  const auto overlap = [](const kernels::StencilAxis& axis) {
    return std::max(1.0, 1.0 * axis.inputs(axis.kernel) * axis.up / (axis.outputs * axis.down));
  };
  const double rows_in_block = std::max(1.0, 1.0 * schedule.lanes.tiles / tiling.tiles[kWidth]);
  const double in_depth = tiling.walk > 0 ? 1 + (depth.kernel - 1.0) / tiling.walk : overlap(depth);
  const double halo = in_depth * (1 + (overlap(height) - 1) / rows_in_block) - 1;
  const double ragged = piece_bytes < pixel_bytes
                            ? 1.0 * (kCacheLineBytes - alignment) / (piece_bytes + kCacheLineBytes)
                            : 0;
  workload.reread_bytes = (halo / 2 + ragged) * bytes_moved(problem);
}

void add_schedules(const Problem& problem, const Hardware& hardware, const Tiling& tiling,
                   const Lanes& lanes, std::vector<Schedule>& schedules) {
  const int64_t weights = weight_bytes(problem, tiling, lanes);
  if (lanes.tiles == 0 || weights > hardware.shared_bytes) return;
  const int64_t slices = is_per_sample(problem) ? problem.batch : 1;
  Schedule schedule{.tiling = &tiling,
                    .lanes = lanes,
                    .slices = slices,
                    .jobs = problem.batch / slices * tiling.tile_count(),
                    .workload = {.costs = &kCosts,
                                 .threads = lanes.threads(),
                                 .shared_bytes = static_cast<int>(weights) +
                                                 exchange_bytes(problem, tiling, lanes),
                                 .resident_threads = tiling.resident_threads}};
  for (const int64_t length : schedule.split_lengths(problem, hardware, lanes.tiles)) {
    schedule.jobs_per_split = length;
    count_work(schedule, problem);
    schedule.estimate(problem, hardware);
    schedules.push_back(schedule);
  }
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const Tiling& tiling = *schedule.tiling;
  const kernels::PixelsArguments arguments{schedule.arguments(problem),
                                           {tiling.tiles[0], tiling.tiles[1], tiling.tiles[2]},
                                           tiling.walk};
  const std::string config =
      concat(schedule.config(problem), ", ", member(problem, source_of(problem)).spatial[kWidth],
             ", ", member(problem, target_of(problem)).spatial[kWidth]);
  std::string options = concat(",pack=", tiling.stencil.channels);
  Instantiation kernel{"families/depthwise_stencil/pixels_kernel.cuh",
                       "depthwise_pixels",
                       "PixelsArguments",
                       problem.dtype,
                       config,
                       tiling.resident_threads};
  if (tiling.walk > 0) {
    options += concat(",walk=", tiling.walk);
    kernel.file = "families/depthwise_stencil/walk_kernel.cuh";
    kernel.function = "depthwise_walk";
  }
  return schedule.program(problem, hardware, options, kernel, as_bytes(arguments));
}

}  // namespace
}  // namespace stencil

ProgramOffer offer_depthwise_pixels(const Problem& asked, const Hardware& hardware,
                                    const Recipe& wanted) {
  using namespace stencil;
  if (std::string reason = refusal(asked); !reason.empty()) return ProgramOffer::decline(reason);
  const Problem problem = as_swept(asked);
  if (problem.y.channel != 1 || (problem.groups > 1 && problem.x.channel != 1)) {
    return ProgramOffer::decline("the channels of x and y are not adjacent in memory");
  }
  if (std::max(std::abs(problem.x.spatial[kWidth]), std::abs(problem.y.spatial[kWidth])) >
      kMaxPixelStride) {
    return ProgramOffer::decline("it takes pixels up to 2^20 elements apart");
  }

  const std::vector<Tiling> tilings = tilings_of(problem, wanted);
  const int64_t channels = view(problem, target_of(problem)).sizes[1];
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings) {
    const int pack = tiling.stencil.channels;
    for (const int channel_lanes :
         channel_lane_choices(channels / pack, pack * size_of(problem.dtype))) {
      for (const int threads : {128, 256, 512}) {
        for (const int block_lanes : block_lane_choices(tiling, threads / channel_lanes)) {
          const Lanes lanes{channel_lanes, block_lanes, threads / (channel_lanes * block_lanes)};
          if (lanes.suit(wanted)) add_schedules(problem, hardware, tiling, lanes, schedules);
        }
      }
    }
  }

  return shortlist(std::move(schedules), wanted, [&](const Schedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
