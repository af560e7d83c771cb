#include "backends/gpu/families/thin/tiling.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::thin {
namespace {

using kernels::ThinConfig;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/thin/hopper_costs.inc"
};

/// Limits on what is unrolled, for the sake of the registers and the compile time.
constexpr int kMaxTile = 64;
constexpr int kMaxProducts = 2000;
constexpr int kMaxWindow = 96;
constexpr int kMaxHeldElements = 32;
constexpr int kMaxOverlaps = 32;
constexpr int64_t kMaxWorkspaceSums = 1 << 30;
/// Registers that hold addresses and counters.
constexpr int kSpareRegisters = 30;

/// What the layer and the layout of y decide. `run` is the longest that one access can take.
ThinConfig untiled(const Problem& problem) {
  const Layout& y = problem.y;
  ThinConfig config{.rank = spatial_rank(problem),
                    .inputs = static_cast<int>(problem.in_channels),
                    .filters = static_cast<int>(problem.out_channels),
                    .pixel = static_cast<int>(y.spatial[kWidth]),
                    .data_pass = problem.pass == Pass::data,
                    .accumulate = problem.pass == Pass::forward && problem.accumulate,
                    .channels_last = y.channel == 1};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    config.axes[a] = {static_cast<int>(axis.kernel), static_cast<int>(axis.stride),
                      static_cast<int>(axis.dilation)};
  }
  const int widest = dividing_power_of_two(y.outer | y.spatial[kDepth] | y.spatial[kHeight],
                                           y.alignment / size_of(problem.dtype));
  if (config.channels_last) {
    config.pack = dividing_power_of_two(config.filters | config.pixel, widest);
  } else if (config.pixel == 1) {
    config.run = widest;
  }
  return config;
}

/// The columns of a window that some tap reads, at most.
int columns_read(const ThinConfig& c) {
  return std::min(c.window(), c.run * c.axes[kWidth].kernel);
}

int registers(const Problem& problem, const ThinConfig& c) {
  const int words = sum_size(problem.dtype) / 4;
  const int next_tile =
      c.tile() / c.access() * std::max(c.access() * size_of(problem.dtype) / 4, 1);
  const int held = c.data_pass ? 0 : c.pieces() * (c.planes() + 1);
  int sums = c.tile() + std::min(columns_read(c), 16);
  if (problem.pass == Pass::forward) sums += 3 * c.channels;
  if (problem.pass == Pass::weight) sums += (c.terms() + 1) * c.channels;
  if (c.data_pass) sums = c.tile() + c.runs * c.tap_rows() * columns_read(c) + 8;
  return kSpareRegisters + 4 * c.runs + words * (sums + held) +
         (problem.pass == Pass::forward ? 0 : next_tile);
}

/// Where the runs of a warp span several rows of the box, they should go on through the banks as
/// if the rows were one.
int row_pitch(const ThinConfig& c) {
  const int least = static_cast<int>(round_up(c.extent(kWidth), 4));
  const int advance = c.axes[kWidth].box * c.axes[kWidth].stride;
  if (c.data_pass || c.channels_last || c.extent(kHeight) == 1 || advance % kBanks == 0)
    return least;
  return least + static_cast<int>(round_up(floor_mod(advance - least, kBanks), 4));
}

/// Counts what one warp does for one tile: with all chunks of the channels in the data pass.
Workload tile_work(const Problem& problem, const ThinConfig& c) {
  const int size = size_of(problem.dtype);
  const double words = sum_size(problem.dtype) / 4.0;
  const double chunks = c.data_pass ? c.chunks() : 1;
  const double accesses = 1.0 * c.tile() / c.access();
  const double weight_loads = problem.pass == Pass::weight ? 0 : words * c.lane_pitch() / 4;
  const double window_accesses =
      1.0 * c.runs * c.tap_rows() *
      std::min<double>(columns_read(c), std::ceil(1.0 * c.window() / c.window_access()));

  // Converting, or for the wider types moving the prefetched tile.
  const double moves = problem.pass == Pass::forward ? (size == 2 ? 0.5 : 0) : 1.5;
  const double biases = problem.pass == Pass::weight && problem.bias != Bias::none ? 1 : 0;
  Workload work{.costs = &kCosts};
  work.multiply_adds = chunks * words * c.tile() * c.terms();
  work.instructions = 50 + 16 * c.runs +
                      chunks * (words * c.tile() * (moves + biases) + weight_loads +
                                (c.channels_last ? 1.5 : 3) * accesses + 6);

  // A piece of y that a warp's access takes costs a cycle for each line that it meets.
  const int runs_in_warp = c.channels_last ? std::max(kWarp / c.channel_lanes, 1) : kWarp;
  const double piece = 1.0 * c.access() * size * (c.channels_last ? kWarp / runs_in_warp : kWarp);
  const double lines = kWarp * c.access() * size / piece * std::ceil(piece / kCacheLineBytes);
  const int step = c.run * c.axes[kWidth].stride;
  const double conflicts = std::max(1.0, 1.0 * runs_in_warp * std::gcd(step, kBanks) / kBanks);
  const double window_cycles = words * std::max(conflicts, c.window_access() / 2.0);
  work.shared_cycles = chunks * (accesses * (lines + 1) + weight_loads * (c.channels_last ? 3 : 2));

  if (c.data_pass) {
    const double flushes = 1.0 * c.channel_lanes * c.box_pitch() / 4 / c.threads() / c.rounds;
    const double barriers = 1.0 * c.tap_rows() / c.inputs * std::ceil(1.0 * c.window() / step);
    work.copying_instructions =
        window_accesses * (2 + 2 * c.window_access()) + 8 * flushes + 25 * barriers;
    work.shared_cycles += 2 * window_accesses * std::max<double>(window_cycles, c.window_access()) +
                          8 * words * flushes;
  } else {
    work.copying_instructions = window_accesses + c.pieces() * (10 + 7 * c.planes());
    work.shared_cycles += window_accesses * window_cycles + 3 * c.pieces() * c.planes();
  }
  return work;
}

/// The positions of a row, and those before it that shifted runs cover.
int64_t shifted_width(const Problem& problem, const ThinConfig& c) {
  return problem.axes[kWidth].out + (c.period > 1 ? c.grain - 1 : 0);
}

/// The sectors of y inside which a channels-first box ends.
double split_sectors(const Problem& problem, const Schedule& schedule) {
  const ThinConfig& c = schedule.config;
  const Layout& y = problem.y;
  const int64_t steps = (c.period > 1 ? c.grain : y.channel) | y.outer | y.spatial[kDepth];
  const bool cuts_rows = schedule.boxes[kWidth] > 1;
  const int64_t step = cuts_rows ? c.axes[kWidth].box | y.spatial[kHeight]
                                 : c.axes[kHeight].box * y.spatial[kHeight];
  if (c.channels_last || (steps | step) * size_of(problem.dtype) % kSectorBytes == 0) return 0;
  const int pieces = c.axes[kDepth].box * (cuts_rows ? c.axes[kHeight].box : 1);
  return static_cast<double>(schedule.jobs) * pieces * c.filters;
}

/// The separate runs of y that warps move.
double runs_of(const Problem& problem, const ThinConfig& c) {
  const int size = size_of(problem.dtype);
  const int piece = c.channels_last ? c.channel_lanes * c.pack * size
                                    : std::min(c.axes[kWidth].box, kWarp * c.run) * size;
  const bool is_pixel = c.channels_last && c.channel_lanes * c.pack == c.filters;
  return is_pixel && piece >= kSectorBytes ? 0 : bytes_moved(problem) / piece;
}

/// For a config that has its box.
std::optional<Schedule> schedule_of(const Problem& problem, const Hardware& hardware,
                                    ThinConfig c) {
  const int size = sum_size(problem.dtype);
  Schedule schedule{.jobs = problem.batch};
  for (int a = 0; a < 3; ++a) {
    const int64_t extent = a == kWidth ? shifted_width(problem, c) : problem.axes.at(a).out;
    schedule.boxes.at(a) = ceil_div(extent, c.axes[a].box);
    schedule.jobs *= schedule.boxes.at(a);
    c.axes[a].is_cut = !c.data_pass || schedule.boxes.at(a) > 1;
  }
  if (c.data_pass ? c.overlaps(0) * c.overlaps(1) * c.overlaps(2) > kMaxOverlaps
                  : c.pieces() * c.planes() > kMaxHeldElements) {
    return {};
  }
  schedule.config = c;
  schedule.workload = tile_work(problem, c);
  Workload& workload = schedule.workload;
  workload.threads = c.threads();
  workload.resident_threads = resident_threads(registers(problem, c));
  workload.shared_bytes =
      size * (problem.pass == Pass::weight
                  ? std::max(2 * c.box_pitch(), kernels::kThinExchangedSums * (c.threads() + 1))
                  : c.staged_weights() + (c.data_pass ? c.channel_lanes : 2) * c.box_pitch());
  const int64_t at_once =
      int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
  if (at_once == 0 || (c.data_pass && schedule.jobs * c.box_pitch() > kMaxWorkspaceSums)) return {};

  const int chunks = c.data_pass ? 1 : c.chunks();
  const int64_t fewest =
      problem.pass == Pass::weight ? ceil_div(schedule.jobs * c.runs * c.run, kMaxPlainTerms) : 1;
  schedule.splits = std::min(std::max(at_once / chunks, fewest), schedule.jobs);
  workload.blocks = schedule.splits * chunks;
  workload.jobs = 1.0 * c.rounds * ceil_div(schedule.jobs, schedule.splits);
  workload.fixed_instructions =
      100 + (problem.pass == Pass::weight ? 5.0 * c.terms() * c.channels
                                          : 30.0 * c.staged_weights() / c.threads());
  workload.count_bytes(problem);
  workload.runs = runs_of(problem, c);
  if (problem.pass == Pass::forward) {
    workload.split_sectors = split_sectors(problem, schedule);
  } else {
    workload.waits = c.data_pass ? c.chunks() : 1;
    workload.loaded_bytes = 1.0 * kWarp * c.tile() * size_of(problem.dtype);
  }
  if (problem.pass == Pass::weight)
    workload.partial_bytes = split_k_bytes(problem, schedule.splits);
  if (c.data_pass) {
    workload.partial_bytes = 1.0 * size * schedule.jobs * c.box_pitch();
    workload.later_instructions = (60.0 + 8 * c.overlaps(0) * c.overlaps(1) * c.overlaps(2)) *
                                  view(problem, Operand::x).elements() / c.inputs / kWarp;
  }
  schedule.seconds = workload.seconds(hardware);
  return schedule;
}

/// Adds the schedule with the best of the boxes that a block's tiles can cover.
void add_best_box(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                  ThinConfig c, std::vector<Schedule>& schedules) {
  const int runs = c.rounds * c.runs * c.position_lanes;
  const int64_t row_runs = ceil_div(shifted_width(problem, c), c.run);
  std::optional<Schedule> best;
  for (const int columns : even_sizes(row_runs, {2, 4, 8, 16, 32, 64, runs}, runs)) {
    const int rows = runs / columns;
    for (const int height : even_sizes(problem.axes[kHeight].out, {2, 4, 8, 16, rows}, rows)) {
      // Boxes keep to the grain.
      c.axes[kWidth].box = static_cast<int>(round_up(int64_t{columns} * c.run, c.grain));
      if (c.axes[kWidth].box / c.run * height > runs) continue;
      c.axes[kHeight].box = height;
      c.axes[kDepth].box =
          *even_sizes(problem.axes[kDepth].out, {runs / (c.axes[kWidth].box / c.run * height)})
               .begin();
      c.row_pitch = row_pitch(c);
      if (!wanted.allows("box", c.axes[kWidth].box) || !wanted.allows("box", height, 1)) continue;
      const auto schedule = schedule_of(problem, hardware, c);
      if (schedule && (!best || schedule->seconds < best->seconds)) best = schedule;
    }
  }
  if (best) schedules.push_back(*best);
}

/// Adds the schedules of a thread's tile.
void add_lanes(const Problem& problem, const Hardware& hardware, const Recipe& wanted, ThinConfig c,
               std::vector<Schedule>& schedules) {
  const int64_t all_lanes = ceil_div(c.filters / c.spacing(), c.channels);
  for (const int lanes : even_sizes(all_lanes, {1, 2, 4, 8, 16, 32})) {
    // In the data pass, each channel lane must keep to one alignment through all chunks.
    if (!wanted.allows("lanes", lanes, 1) || (c.data_pass && lanes % c.period != 0)) continue;
    const int granule = c.channels_last ? kWarp / std::gcd(lanes, kWarp) : kWarp;
    c.channel_lanes = lanes;
    for (const int threads : {128, 256}) {
      c.position_lanes = threads / lanes / granule * granule;
      if (c.position_lanes == 0 || !wanted.allows("lanes", c.position_lanes)) continue;
      for (c.rounds = 1; c.rounds <= (c.data_pass ? 4 : 1); c.rounds *= 2) {
        if (wanted.allows("rounds", c.rounds))
          add_best_box(problem, hardware, wanted, c, schedules);
      }
    }
  }
}

/// Adds the schedules with runs of one length.
void add_tiles(const Problem& problem, const Hardware& hardware, const Recipe& wanted, ThinConfig c,
               std::vector<Schedule>& schedules) {
  const int widest_pack = c.pack;
  for (const int channels : {1, 2, 4, 6, 8, 12, 16}) {
    c.channels = channels;
    c.pack = dividing_power_of_two(channels, widest_pack);
    if (channels > c.filters / c.period || (channels % 3 == 0 && c.filters % channels != 0))
      continue;
    for (c.runs = 1; c.runs <= 8; c.runs *= 2) {
      const int unrolled = problem.pass == Pass::forward ? c.axes[kWidth].kernel : c.terms();
      if (wanted.allows("tile", channels, 2) && wanted.allows("tile", c.runs, 1) &&
          c.tile() <= kMaxTile && c.tile() * unrolled <= kMaxProducts) {
        add_lanes(problem, hardware, wanted, c, schedules);
      }
    }
  }
}

}  // namespace

std::vector<Schedule> schedules_of(const Problem& problem, const Hardware& hardware,
                                   const Recipe& wanted) {
  std::vector<Schedule> schedules;
  ThinConfig c = untiled(problem);
  const int sector = kSectorBytes / size_of(problem.dtype);
  const int longest = c.channels_last ? 8 : c.run;
  for (const int run : {1, 2, 4, 8}) {
    c.run = run;
    if (run > longest || c.window() > kMaxWindow || !wanted.allows("tile", run)) continue;
    // Stores may be shifted further than their accesses need, so that boxes meet between sectors.
    const bool may_widen = problem.pass == Pass::forward && !c.channels_last && c.pixel == 1;
    for (c.grain = run; c.grain <= (may_widen ? 2 * sector : run); c.grain *= 2) {
      c.period = c.channels_last ? 1 : c.grain / dividing_power_of_two(problem.y.channel, c.grain);
      c.ragged = c.period > 1 || problem.axes[kWidth].out % run != 0;
      const bool is_of_use = c.grain == run || (c.grain >= sector && c.period > 1 && c.rank == 1);
      if (is_of_use && c.filters % c.period == 0 && wanted.allows("grain", c.grain))
        add_tiles(problem, hardware, wanted, c, schedules);
    }
  }
  return schedules;
}

}  // namespace faltung::gpu::thin
