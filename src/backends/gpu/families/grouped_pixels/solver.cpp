// The solver for kernel.cuh: its schedules, and what they cost.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/gemm_wgmma/weights.hpp"
#include "backends/gpu/families/grouped_pixels/layer.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(PixelAxis, kernel, stride, dilation, box)
FALTUNG_LITERAL(GroupedPixelsConfig, axes, reversed, source_width, target_width, vector,
                weights_last, sums_bias, bundles, warps, product_parts, gradient_parts, tiles,
                stages, tma)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace grouped_pixels {
namespace {

using kernels::kChunkBytes;
using kernels::kOctet;
using kernels::kTilePositions;
using Config = kernels::GroupedPixelsConfig;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/grouped_pixels/hopper_costs.inc"
};

constexpr int kFewestThreads = 96;
constexpr int kMostThreads = 512;
constexpr int kSpareRegisters = 30;
/// A warp's tiles are unrolled.
constexpr int kMostTiles = 8;
/// Of a warp's weights, and of the sums of their gradient.
constexpr int kMostWeightRegisters = 128;
/// A thread keeps a bit for each of its copies.
constexpr int kMostRounds = 32;
constexpr int64_t kMostSteps = 1 << 29;

struct Schedule {
  Config config;
  kernels::GroupedPixelsArguments arguments;
  Workload workload;
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    return std::tuple(config.bundles, config.warps, config.product_parts, config.gradient_parts,
                      std::bit_width(static_cast<unsigned>(config.tiles)), config.stages > 2);
  }
};

using Visit = std::function<void(const Schedule&)>;

int weight_registers(const Config& c) {
  return c.has_product() ? c.axes[0].kernel * c.product_octets() * c.terms() : 0;
}

int gradient_registers(const Config& c) {
  return c.has_gradient() ? 4 * c.axes[0].kernel * c.target_octets() * c.gradient_pairs() : 0;
}

int registers(const Config& c) {
  const int depth = c.axes[0].kernel;
  int kept = kSpareRegisters + (c.tma ? 0 : c.has_product() && c.has_gradient() ? 24 : 16) + weight_registers(c) + gradient_registers(c);
  int passing = 0;  // The two workers take turns with these.
  if (c.has_product()) {
    const int slice = 4 * c.product_tiles() * c.product_octets();
    kept += 2 * c.product_octets() + c.product_tiles() + (depth - 1) * slice;
    passing = slice;
  }
  if (c.has_gradient()) {
    kept += c.gradient_pairs() + (c.sums_bias ? c.vector : 0) +
            c.gradient_tiles() * (1 + 2 * (depth - 1) * c.target_octets());
    passing = std::max(passing, 2 * c.target_octets());
  }
  return kept + passing;
}

/// Adds what one warp does as the block's threads go through a box.
void count_sweep(const Config& c, const kernels::PixelBox& box, Workload& step) {
  const kernels::BoxThreads threads = c.threads_of(box);
  step.copying_instructions += c.axes[0].kernel > 1 ? 20 + 5.0 * threads.rounds(box) : 60 + 10.0 * threads.rounds(box);
  step.shared_cycles += (1 + c.vector / 2.0) * box.rows * box.columns * threads.vectors / c.threads();
}

void count_copies(const Config& c, const kernels::PixelBox& box, Workload& step) {
  if (!c.tma) return count_sweep(c, box, step);
  step.copying_instructions += 20;
  // Into pixels that are not swizzled, the TMA moves only a chunk at a time.
  const double bytes_per_cycle = box.is_swizzled() ? kCacheLineBytes : kChunkBytes;
  step.shared_cycles += box.moved_bytes() / bytes_per_cycle * kWarp / c.threads();
}

/// Adds the loads of a tile's terms, and their products with so many octets.
void count_products(const Config& c, double loads, int octets, Workload& step) {
  const double products = loads * c.axes[0].kernel * octets;
  step.matrix_products += products;
  step.instructions += (c.source().is_swizzled() ? 5 : 2) * loads + products;
  // Positions that lie an even number of pixels apart share banks.
  step.shared_cycles += 4 * loads * std::gcd(c.axes[2].stride, kOctet) *
                        (c.axes[2].box % kOctet == 0 || c.slice_taps() == 1 ? 1 : 1.3);
}

/// What one warp does in one step, and once.
Workload count_step(const Config& c) {
  Workload step{.costs = &kCosts,
                .threads = c.threads(),
                .shared_bytes = c.shared_bytes(),
                .resident_threads = resident_threads(registers(c)),
                .waits = 1.0 / (c.stages - (c.tma ? 0.5 : 1)),
                .loaded_bytes = 1.0 * kWarp * c.stage_bytes() / c.threads(),
                .fixed_instructions = 150};
  const double weights = 1.0 * c.filters() * c.filter_size() / c.threads();
  count_copies(c, c.source(), step);
  if (c.has_product()) {
    count_copies(c, c.target(), step);
    count_products(c, c.product_tiles() * c.terms() / 2.0, c.product_octets(), step);
    step.instructions += 8.0 * c.product_tiles() * c.product_octets();
    step.shared_cycles += 2.0 * c.product_tiles() * c.product_octets();
    step.fixed_instructions += 4 * weights + 6 * weight_registers(c);
  }
  if (c.has_gradient()) {
    count_copies(c, c.target(), step);
    count_products(c, c.gradient_tiles() * c.gradient_pairs(), c.target_octets(), step);
    step.shared_cycles += 2.0 * c.gradient_tiles() * c.target_octets();
    step.fixed_instructions += 6 * weights + 4.0 * gradient_registers(c) * c.warps / c.gradient_parts;
  }
  if (c.sums_bias) count_sweep(c, c.reversed ? c.source() : c.target(), step);
  return step;
}

class Schedules {
 public:
  Schedules(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
            const Visit& visit)
      : problem_(problem), hardware_(hardware), wanted_(wanted), visit_(visit) {}

  void enumerate() {
    c_.tma = suits_tma(problem_, hardware_);
    const int bundle = c_.source_octets() * kOctet;
    const int64_t bundles = ceil_div(arguments_.source.channels, bundle);
    for (const int slab : even_sizes(bundles, {1, 2, 3, 4, 8, 16})) {
      c_.bundles = slab;
      arguments_.slabs = ceil_div(bundles, slab);
      if (slab < bundles && slab * bundle * 2 < kSectorBytes) continue;
      for (const int warps : {1, 2, 3, 4, 6, 8, 12, 16}) {
        c_.warps = warps;
        const int widest = std::max(c_.source().chunks, c_.target().chunks) * kOctet / c_.vector;
        if (c_.threads() >= std::max(kFewestThreads, widest) && c_.threads() <= kMostThreads &&
            wanted_.allows("warps", slab, 1) && wanted_.allows("warps", warps)) {
          choose_parts();
        }
      }
    }
  }

 private:
  /// The fewest parts whose registers fit, and the next more. A worker that is left out has zero.
  [[nodiscard]] std::vector<int> parts_for(int Config::* parts, int (*held)(const Config&),
                                           bool is_needed) const {
    if (!is_needed) return {0};
    std::vector<int> choices;
    Config c = c_;
    for (c.*parts = 1; c.*parts <= c.warps && choices.size() < 2; ++(c.*parts)) {
      const bool is_even = parts == &Config::product_parts
                               ? c.target_octets() % c.product_parts == 0
                               : 4 * c.gradient_pairs() * c.gradient_parts <= 5 * c.pairs();
      if (is_even && c.warps % (c.*parts) == 0 && held(c) <= kMostWeightRegisters)
        choices.push_back(c.*parts);
    }
    return choices;
  }

  void choose_parts() {
    const Pass pass = problem_.pass;
    for (const int product : parts_for(&Config::product_parts, weight_registers, pass != Pass::weight)) {
      for (const int gradient :
           parts_for(&Config::gradient_parts, gradient_registers, pass >= Pass::weight)) {
        c_.product_parts = product;
        c_.gradient_parts = gradient;
        if (wanted_.allows("parts", product, 1) && wanted_.allows("parts", gradient)) choose_box();
      }
    }
  }

  [[nodiscard]] bool can_move(const kernels::PixelBox& box) const {
    return c_.tma ? suits_tma(box, arguments_.slabs.value == 1)
                  : c_.threads_of(box).rounds(box) <= kMostRounds;
  }

  void choose_box() {
    const auto teams = [&](int parts) { return parts > 0 ? c_.warps / parts : 1; };
    const int all_teams = std::lcm(teams(c_.product_parts), teams(c_.gradient_parts));
    const int most =
        kMostTiles * teams(std::max(c_.product_parts, c_.gradient_parts)) * kTilePositions;
    const auto& [depth, height, width] = arguments_.target.extent;
    std::set<int> widths = even_sizes(width, {16, 32, 64, 128, 256, 512}, most);
    // Tiles that do not cross the end of a row have no bank conflicts.
    for (const int size : even_sizes(ceil_div(width, kOctet), {1, 2, 4, 8}, most / kOctet))
      widths.insert(size * kOctet);
    for (const int columns : widths) {
      if (!wanted_.allows("box", columns)) continue;
      for (const int rows : even_sizes(height, {1, 2, 4, 6, 8, 12, 16, 24, 32}, most / columns)) {
        c_.axes[kHeight].box = rows;
        c_.axes[kWidth].box = columns;
        c_.tiles = static_cast<int>(round_up(ceil_div(rows * columns, kTilePositions), all_teams));
        if (!wanted_.allows("box", rows, 1) || !can_move(c_.source()) || !can_move(c_.target()))
          continue;
        for (c_.stages = 2; c_.stages <= 4; ++c_.stages) {
          if (wanted_.allows("stages", c_.stages)) choose_jobs();
        }
      }
    }
  }

  void choose_jobs() {
    Workload& workload = schedule_.workload = count_step(c_);
    const int64_t at_once =
        int64_t{workload.blocks_per_multiprocessor(hardware_)} * hardware_.multiprocessors;
    if (at_once == 0) return;
    const auto& [depth, height, width] = arguments_.target.extent;
    arguments_.boxes[kHeight] = ceil_div(height, c_.axes[kHeight].box);
    arguments_.boxes[kWidth] = ceil_div(width, c_.axes[kWidth].box);
    const int64_t columns =
        problem_.batch * arguments_.boxes[kHeight].value * arguments_.boxes[kWidth].value;
    std::pair<int64_t, int64_t> last;
    for (const int64_t waves : {1, 2, 4}) {
      const int64_t room = std::max<int64_t>(waves * at_once / arguments_.slabs.value, 1);
      const int64_t walk =
          c_.axes[0].kernel > 1 ? ceil_div(depth, std::max<int64_t>(room / columns, 1)) : 1;
      const int64_t jobs = columns * ceil_div(depth, walk);
      const int64_t steps = walk + c_.axes[0].kernel - 1;
      int64_t length = ceil_div(jobs, room);
      if (c_.has_gradient())
        length = std::min(length, kMaxTensorCoreSteps / (walk * c_.gradient_tiles()));
      if (length == 0 || jobs > kMostSteps / steps / arguments_.slabs.value ||
          std::exchange(last, {walk, length}) == std::pair(walk, length)) {
        continue;
      }
      arguments_.boxes[kDepth] = ceil_div(depth, walk);
      arguments_.walk = static_cast<int>(walk);
      arguments_.steps = steps;
      arguments_.jobs = static_cast<int>(jobs);
      arguments_.splits = static_cast<int>(ceil_div(jobs, length));
      count_program(workload);
      schedule_.seconds = workload.seconds(hardware_);
      visit_(schedule_);
    }
  }

  void count_program(Workload& workload) const {
    const double slabs = arguments_.slabs.value;
    const double steps = slabs * arguments_.jobs * arguments_.steps.value;
    const kernels::PixelBox source = c_.source();
    workload.blocks = int64_t{arguments_.slabs.value} * arguments_.splits;
    workload.jobs = 1.0 * ceil_div(arguments_.jobs, arguments_.splits) * arguments_.steps.value;
    workload.bytes = whole_.bytes;
    workload.written_bytes = c_.has_product() ? target_bytes_ : 0;
    workload.reread_bytes =
        std::max(steps * source.pixels * source.chunks * kChunkBytes - source_bytes_, 0.0);
    // A slab that is not all of a pixel moves in pieces.
    workload.runs = steps * (slabs > 1 ? source.pixels : source.rows);
    const bool splits_sectors = slabs > 1 && (c_.target().chunks * kOctet | arguments_.target.channels) * 2 % kSectorBytes != 0;
    workload.split_sectors = splits_sectors && c_.has_product() ? steps * c_.target().pixels : 0;
    workload.partial_bytes = c_.has_gradient() ? split_bytes_ * arguments_.splits : 0;
  }

  [[nodiscard]] double bytes_of(const kernels::PixelTensor& tensor) const {
    return 2.0 * problem_.batch * tensor.channels * tensor.extent[0] * tensor.extent[1] * tensor.extent[2];
  }

  const Problem& problem_;
  const Hardware& hardware_;
  const Recipe& wanted_;
  const Visit& visit_;
  Schedule schedule_{config_of(problem_), arguments_of(problem_)};
  Config& c_ = schedule_.config;
  kernels::GroupedPixelsArguments& arguments_ = schedule_.arguments;
  Workload whole_{.bytes = bytes_moved(problem_)};
  double source_bytes_ = bytes_of(arguments_.source);
  double target_bytes_ = bytes_of(arguments_.target);
  double split_bytes_ = split_k_bytes(problem_, 1);
};

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const Config& c = schedule.config;
  const kernels::GroupedPixelsArguments& arguments = schedule.arguments;
  Instantiation kernel{"families/grouped_pixels/kernel.cuh", "grouped_pixels",
                       "GroupedPixelsArguments", problem.dtype, literal(c)};
  if (c.tma) {
    kernel.file = "families/grouped_pixels/tma_kernel.cuh";
    kernel.function = "grouped_pixels_tma";
    kernel.arguments = "__grid_constant__ GroupedPixelsTmaArguments";
  }
  Program program = schedule.workload.program(
      concat("box=", c.axes[kHeight].box, 'x', c.axes[kWidth].box,
             c.axes[kDepth].kernel > 1 ? concat(",walk=", arguments.walk) : "", ",warps=", c.bundles,
             'x', c.warps, ",parts=", c.product_parts, 'x', c.gradient_parts, ",stages=", c.stages,
             ",splits=", arguments.splits),
      hardware, kernel,
      c.tma ? as_bytes(kernels::GroupedPixelsTmaArguments{.rest = arguments}) : as_bytes(arguments));
  if (c.tma) program.launches.front().mappings = mappings_of(problem, c);
  if (!c.has_gradient()) return program;
  add_split_k_reduction(program, problem, arguments.splits);
  if (c.sums_last()) program.launches.back() = wgmma::reduction(problem, arguments.splits);
  return program;
}

}  // namespace
}  // namespace grouped_pixels

ProgramOffer offer_grouped_pixels(const Problem& stated, const Hardware& hardware,
                                  const Recipe& wanted) {
  using namespace grouped_pixels;
  if (std::string reason = refusal(stated); !reason.empty()) return ProgramOffer::decline(reason);
  Problem problem = is_pointwise(stated) ? with_merged_axes(stated) : stated;
  if (problem.dx) problem.dx = problem.x;
  if (!refusal(problem).empty()) problem = stated;  // It is too long as one sample.
  return shortlist_among<Schedule>(
      [&](const Visit& visit) { Schedules(problem, hardware, wanted, visit).enumerate(); }, wanted,
      [&](const Schedule& schedule) { return program_of(schedule, problem, hardware); });
}

}  // namespace faltung::gpu
