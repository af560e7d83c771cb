#include "backends/gpu/families/depthwise_toeplitz/cost.hpp"

#include <algorithm>
#include <cmath>

#include "backends/gpu/families/depthwise_toeplitz/tilings.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::toeplitz {
namespace {

using enum kernels::BoxAxis;
using kernels::SmemPlanes;
using kernels::ToeplitzConfig;

constexpr int kSpareRegisters = 36;
constexpr int kAddressRegisters = 32;

/// The registers that hold a box on its way.
int held_words(const SmemPlanes& planes, int element_bytes) {
  const int run = planes.is_transposed() ? planes.unit_across : planes.unit_columns;
  const int packs = planes.is_transposed() ? planes.unit_columns : 1;
  return planes.async ? 0 : planes.rounds() * packs * std::max(run * element_bytes / 4, 1);
}

int registers(const ToeplitzConfig& config) {
  const int parts = config.element_bytes / 2;  // Of a fragment.
  const bool reads_target = !config.tma && (config.weight_pass || config.accumulate);
  const int held = held_words(config.source, config.element_bytes) +
                   (reads_target ? held_words(config.target, config.element_bytes) : 0);
  const int live_rows = std::min(config.rows, config.pairs);
  int passing = 4 * parts * (live_rows > 1 ? config.window() : 2);
  int lasting = 0;
  if (config.weight_pass) {
    lasting = 4 * config.slices * config.pairs * config.offsets();
    passing += 2 * parts * config.chunks * (config.slices > 1 ? config.rows : live_rows) +
               4 * (parts - 1) * config.offsets();
  } else {
    passing += 4 * config.chunks * (config.rows + parts - 1) +
               2 * config.offsets() * (parts == 1 ? live_rows : parts);
  }
  return kSpareRegisters + lasting +
         (config.stages == 2 ? passing + held : std::max(passing, held + kAddressRegisters));
}

int shared_bytes(const ToeplitzConfig& config) {
  const int boxes = config.element_bytes * config.tables_start();
  if (config.weight_pass) {
    const int exchanges = 4 * config.exchange_size() * config.threads() / kWarp;
    return std::max(boxes, config.element_bytes * config.source_start() + exchanges);
  }
  const int64_t entries = int64_t{config.channels()} * config.axes[kDepth].kernel *
                          config.filter_pairs() * config.table_size();
  return static_cast<int>(std::min<int64_t>(boxes + 4 * config.element_bytes * entries, 1 << 30));
}

/// Adds one trip of a box between global and shared memory.
void add_copy(Counts& counts, const ToeplitzConfig& config, const Problem& problem,
              Operand operand) {
  const SmemPlanes& planes = operand == source_of(problem) ? config.source : config.target;
  const int element_bytes = size_of(problem.dtype);
  const View shape = view(problem, operand);
  double box = element_bytes;
  double real = element_bytes;
  for (int axis = 0; axis < kBoxAxes; ++axis) {
    box *= planes.extent[axis];
    real *= static_cast<double>(std::min<int64_t>(planes.extent[axis], shape.sizes.at(axis)));
  }
  // A run is what lies together in memory.
  double run = element_bytes;
  for (int place = 0; place < kBoxAxes; ++place) {
    const int axis = planes.axis_at(place);
    run *= static_cast<double>(std::min<int64_t>(planes.extent[axis], shape.sizes.at(axis)));
    if (planes.extent[axis] < shape.sizes.at(axis)) break;
  }

  const double sectors =
      planes.adjacent == kChannelAxis ? std::ceil(run / kSectorBytes) : run / kSectorBytes + 0.5;
  counts.cached_bytes += real / run * sectors * kSectorBytes / counts.warps;
  if (is_written(problem, operand) && planes.adjacent == kChannelAxis &&
      std::fmod(run, kSectorBytes) != 0)
    counts.partial_sectors += real / run / counts.warps;

  if (config.tma) {
    const int chunks = planes.extent[kColumnAxis] / kernels::kChunkColumns;
    const double rounds = std::ceil(box / (4.0 * kCacheLineBytes * chunks * counts.warps));
    counts.moving_instructions += 20 + rounds * (20 + 2 * chunks);
    counts.shared_cycles += 3 * box / kCacheLineBytes / counts.warps;
    return;
  }
  const int packs = planes.is_transposed() ? planes.unit_columns : 1;
  const int unit_bytes = planes.unit_across * planes.unit_columns * element_bytes;
  const int transposing = planes.is_transposed() ? planes.unit_across * packs : 1;
  counts.moving_instructions +=
      40 + planes.rounds() * (6 * packs + (planes.async ? 0 : transposing));
  // Threads that lie along the rows share their banks.
  const int conflicts = planes.adjacent == kRowAxis ? std::min(planes.threads[kRowAxis], 7) : 1;
  counts.shared_cycles +=
      conflicts * box / std::min<double>(kWarp * unit_bytes, kCacheLineBytes) / counts.warps;
  const double access = 1.0 * kWarp * unit_bytes / packs;
  counts.requests += real / std::min<double>({run, access, kCacheLineBytes}) / counts.warps;
}

void add_products(Counts& counts, const ToeplitzConfig& config) {
  // What a warp does for one matrix and one slice, on average over the parts of the filter.
  double loads = 0;
  double rows = 0;
  for (int first = 0; first < config.filter_pairs(); first += config.pairs) {
    for (int step = 0; step < config.rows + config.pairs - 1; ++step) {
      if (!config.may_meet(2 * (first + step)) && !config.may_meet(2 * (first + step) + 1))
        continue;
      ++loads;
      rows += std::min(step + 1, config.rows) - std::max(step - config.pairs + 1, 0);
    }
  }
  const auto matrices = static_cast<double>(ceil_div(config.matrices(), config.tile_warps));
  loads *= matrices * config.slices / config.pair_blocks();
  rows *= matrices * config.slices / config.pair_blocks();

  const bool is_split = config.element_bytes == 4;
  const double chunks = matrices * config.rows * config.chunks;
  const double blocks = loads * config.window();
  counts.products = rows * band_blocks(config) * (is_split ? 2 : 1);
  counts.split_products = is_split ? counts.products : 0;
  counts.shared_cycles += 4 * blocks + 2 * chunks;
  counts.multiplying_instructions = 40 * matrices + 4 * loads + counts.products;
  if (config.weight_pass) {
    counts.multiplying_instructions +=
        is_split ? 16 * blocks + 10 * chunks + 4 * rows * config.offsets() : blocks + chunks / 2;
    counts.fixed_instructions =
        config.slices * config.pairs *
        (20 + 2 * config.offsets() + 40.0 * std::ceil(config.axes[kWidth].kernel / 16.0));
    return;
  }
  const double bands = (is_split ? rows : loads) * config.offsets();
  counts.shared_cycles += 2 * bands;
  counts.multiplying_instructions +=
      bands + 10 * chunks + (is_split ? 13 * blocks + 4 * rows * config.chunks : blocks);
  counts.fixed_instructions = 60.0 * std::ceil(1.0 * config.slices * config.pairs *
                                               config.table_size() / (kWarp * config.tile_warps));
}

}  // namespace

Counts count(const ToeplitzConfig& config, const Problem& problem, const Hardware& hardware) {
  const Workload resources{.threads = config.threads(),
                           .shared_bytes = shared_bytes(config),
                           .resident_threads = resident_threads(registers(config))};
  Counts counts{.warps = config.threads() / kWarp,
                .resident_blocks = resources.blocks_per_multiprocessor(hardware),
                .shared_bytes = resources.shared_bytes,
                .loads_ahead = config.stages == 2};
  if (counts.resident_blocks == 0) return counts;
  // Where shared memory is the limit, the compiler may have the registers that are left.
  counts.resident_threads = counts.resident_blocks * config.threads();
  add_copy(counts, config, problem, source_of(problem));
  add_copy(counts, config, problem, target_of(problem));
  add_products(counts, config);
  counts.memory_bytes = bytes_moved(problem);
  return counts;
}

const Costs& hopper_costs() {
  static constexpr Costs kCosts{
#include "backends/gpu/families/depthwise_toeplitz/hopper_costs.inc"
  };
  return kCosts;
}

double seconds(const Counts& c, const Hardware& hardware, const Costs& costs) {
  const double blocks = std::ceil(c.blocks / hardware.multiprocessors);
  const double waves = std::ceil(blocks / c.resident_blocks);
  const double warp_jobs = blocks * c.warps * c.jobs;
  const double instructions =
      c.multiplying_instructions + c.moving_instructions + c.fixed_instructions / c.jobs;
  const double box_bytes = c.warps * c.cached_bytes;

  // A block by itself waits for each box, or with two stages only for its first.
  const double job = costs.lone_product * c.products +
                     costs.lone_multiplying * c.multiplying_instructions +
                     costs.lone_moving * c.moving_instructions +
                     costs.lone_shared_cycle * c.warps * c.shared_cycles +
                     (c.loads_ahead ? 0 : costs.wait + costs.awaited_byte * box_bytes);
  const double block = costs.block + costs.lone_fixed * c.fixed_instructions + c.jobs * job +
                       (c.loads_ahead ? costs.awaited_byte * box_bytes : 0);
  double cycles =
      costs.start +
      smooth_max(warp_jobs * (costs.product * c.products + costs.split_product * c.split_products),
                 warp_jobs * costs.instruction * instructions,
                 warp_jobs * (costs.shared_cycle * c.shared_cycles + costs.request * c.requests),
                 warp_jobs * (costs.cached_byte * c.cached_bytes +
                              costs.partial_sector * c.partial_sectors),
                 costs.memory_share * copy_cycles(c.memory_bytes, hardware), waves * block);
  if (c.partial_bytes > 0) cycles += costs.reducing + costs.partial_byte * c.partial_bytes;
  return cycles / hardware.clock;
}

}  // namespace faltung::gpu::toeplitz
