// The solver for kernel.cuh and tma_kernel.cuh: their schedules, and the program of each.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/grouped_pixels/cost.hpp"
#include "backends/gpu/families/grouped_pixels/layer.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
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

using kernels::kOctet;
using kernels::kTilePositions;

constexpr int kFewestThreads = 96;
constexpr int kMostThreads = 512;
/// A warp's tiles are unrolled.
constexpr int kMostTiles = 8;
/// Of a warp's weights, and of the sums of their gradient.
constexpr int kMostWeightRegisters = 128;
/// The pairs that the gradient's parts multiply, over those that there are.
constexpr double kMostWaste = 1.25;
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
  /// The fewest parts that suit a worker, and the next more.
  template <class Suits>
  [[nodiscard]] std::vector<int> parts_that(const Suits& suit) const {
    std::vector<int> choices;
    Config c = c_;
    for (int parts = 1; parts <= c.warps && choices.size() < 2; ++parts) {
      c.product_parts = c.gradient_parts = parts;
      if (c.warps % parts == 0 && suit(c)) choices.push_back(parts);
    }
    return choices;
  }

  void choose_parts() {
    const std::vector left_out{0};
    const auto suit_product = [](const Config& c) {
      return c.target_octets() % c.product_parts == 0 &&
             weight_registers(c) <= kMostWeightRegisters;
    };
    const auto suit_gradient = [](const Config& c) {
      return c.gradient_pairs() * c.gradient_parts <= kMostWaste * c.pairs() &&
             gradient_registers(c) <= kMostWeightRegisters;
    };
    for (const int product : problem_.pass != Pass::weight ? parts_that(suit_product) : left_out) {
      for (const int gradient :
           problem_.pass >= Pass::weight ? parts_that(suit_gradient) : left_out) {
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

  /// A volume is cut along its depth as well, until there is a job for each block.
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
      traffic_.count(c_, arguments_, workload);
      schedule_.seconds = workload.seconds(hardware_);
      visit_(schedule_);
    }
  }

  const Problem& problem_;
  const Hardware& hardware_;
  const Recipe& wanted_;
  const Visit& visit_;
  Schedule schedule_{config_of(problem_), arguments_of(problem_)};
  Config& c_ = schedule_.config;
  kernels::GroupedPixelsArguments& arguments_ = schedule_.arguments;
  Traffic traffic_{problem_};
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
             c.axes[kDepth].kernel > 1 ? concat(",walk=", arguments.walk) : "",
             ",warps=", c.bundles, 'x', c.warps, ",parts=", c.product_parts, 'x', c.gradient_parts,
             ",stages=", c.stages, ",splits=", arguments.splits),
      hardware, kernel,
      c.tma ? as_bytes(kernels::GroupedPixelsTmaArguments{.rest = arguments})
            : as_bytes(arguments));
  if (c.tma) program.launches.front().mappings = mappings_of(problem, c);
  if (!c.has_gradient()) return program;
  add_split_k_reduction(program, problem, arguments.splits);
  if (c.sums_last()) program.launches.back() = reduction_in_runs(problem, arguments.splits);
  return program;
}

/// A pointwise layer's boxes may span rows and samples, unless that makes too long a row.
Problem as_one_row(const Problem& problem) {
  if (!is_pointwise(problem)) return problem;
  Problem merged = with_merged_axes(problem);
  if (merged.dx) merged.dx = merged.x;
  return refusal(merged).empty() ? merged : problem;
}

}  // namespace
}  // namespace grouped_pixels

ProgramOffer offer_grouped_pixels(const Problem& stated, const Hardware& hardware,
                                  const Recipe& wanted) {
  using namespace grouped_pixels;
  if (std::string reason = refusal(stated); !reason.empty()) return ProgramOffer::decline(reason);
  const Problem problem = as_one_row(stated);
  return shortlist_among<Schedule>(
      [&](const Visit& visit) { Schedules(problem, hardware, wanted, visit).enumerate(); }, wanted,
      [&](const Schedule& schedule) { return program_of(schedule, problem, hardware); });
}

}  // namespace faltung::gpu
