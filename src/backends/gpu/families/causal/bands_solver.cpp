// The solver `causal_bands`. Its block shapes do not depend on the length, so that a new length
// compiles nothing.
#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/causal/filter.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(CausalBandsConfig, halo, row, warps, channels_per_warp, x_last, dy_last,
                result_last, forward, data, weight, activation)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using Config = kernels::CausalBandsConfig;
using kernels::kCausalRun;

struct Shape {
  int row, warps, channels_per_warp;
};

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/causal/hopper_bands_costs.inc"
};

/// A block that transposes has a multiple of 32 channels. Each list's last suits short sequences.
constexpr std::initializer_list<Shape> kTransposingShapes{{3, 16, 2}, {1, 8, 4}};
constexpr std::initializer_list<Shape> kPlainShapes{{9, 2, 1}, {5, 4, 1}, {3, 4, 2}};
/// How many times over the blocks fill the GPU.
constexpr std::array kWaves{1, 8};
/// With more, a block's sums of dw would lose accuracy.
constexpr int64_t kMostTiles = 4096;

class Bands {
 public:
  Bands(const CausalFilter& filter, const Hardware& hardware)
      : filter_(filter), hardware_(hardware) {}

  [[nodiscard]] bool has_adjacent_elements() const {
    return std::ranges::all_of(kActivations, [&](Operand operand) {
      return !has_elements(problem_, operand) || is_last(operand) || filter_.length == 1 ||
             layout_of(problem_, operand).spatial[kWidth] == 1;
    });
  }

  [[nodiscard]] std::vector<Config> configs() const {
    Config config{.halo = static_cast<int>(ceil_div(filter_.taps - 1, kCausalRun)),
                  .x_last = is_last(Operand::x),
                  .dy_last = is_last(Operand::y),
                  .result_last = is_last(filter_.is_forward() ? Operand::y : filter_.to.x),
                  .forward = filter_.is_forward(),
                  .data = filter_.writes_dx(),
                  .weight = filter_.sums_taps(),
                  .activation = filter_.activation()};
    std::vector<Config> all;
    for (const Shape& shape : config.transposes() ? kTransposingShapes : kPlainShapes) {
      config.row = shape.row;
      config.warps = shape.warps;
      config.channels_per_warp = shape.channels_per_warp;
      if (2 * config.advance() >= config.positions() &&
          workload(config).blocks_per_multiprocessor(hardware_) > 0)
        all.push_back(config);
    }
    return all;
  }

  [[nodiscard]] Program program(const Config& config, int waves) const {
    Workload work = workload(config);
    const int64_t across = ceil_div(problem_.groups, config.channels());
    const int64_t tiles = problem_.batch * ceil_div(filter_.length, config.advance());
    const int64_t room =
        int64_t{waves} * work.blocks_per_multiprocessor(hardware_) * hardware_.multiprocessors;
    const int64_t stretch =
        std::min(ceil_div(tiles, std::max<int64_t>(room / across, 1)), kMostTiles);
    kernels::CausalArguments arguments = filter_.arguments();
    arguments.stretch = static_cast<int>(stretch);
    arguments.parts = ceil_div(tiles, stretch);
    arguments.whole_runs = std::ranges::all_of(kActivations, [&](Operand operand) {
      return is_last(operand) ||
             filter_.pack_of(operand, /*of_channels=*/false, kCausalRun) == kCausalRun;
    });

    // A boundary between segments costs half a tile.
    const double steps = static_cast<double>(stretch) *
                         (static_cast<double>(tiles) + 0.5 * (arguments.segments - 1)) /
                         static_cast<double>(tiles);
    const int products =
        int{config.forward || problem_.activation} + int{config.data} + int{config.weight};
    const double chunks = 1.0 * config.channels_per_warp * config.row;
    work.blocks = across * arguments.parts;
    work.jobs = steps;
    work.instructions = chunks * (40 + 30 * products);
    work.copying_instructions = arguments.whole_runs ? 0 : 200 * chunks;
    work.matrix_products = chunks * products * (config.halo + 2) / 2;
    work.waits = arguments.whole_runs ? 1 : 4 * chunks;
    filter_.count_traffic(work, arguments);
    Program program = work.program(concat("tile=", config.channels(), 'x', config.positions(),
                                          ",warps=", config.warps, ",waves=", waves),
                                   hardware_,
                                   {"families/causal/bands_kernel.cuh", "causal_bands",
                                    "CausalArguments", problem_.dtype, literal(config)},
                                   as_bytes(arguments));
    filter_.finish(program, arguments);
    return program;
  }

 private:
  static constexpr std::array kActivations{Operand::x, Operand::y, Operand::dx};

  /// Whether eight channels of the tensor move as one.
  [[nodiscard]] bool is_last(Operand operand) const {
    return has_elements(problem_, operand) &&
           filter_.pack_of(operand, /*of_channels=*/true, kCausalRun) == kCausalRun;
  }

  /// With a block's resources alone. The longest filters spill registers.
  [[nodiscard]] static Workload workload(const Config& config) {
    const int threads = config.warps * kWarp;
    const int fetched = (config.forward ? 1 : 2) * config.channels_per_warp * (2 * config.row + 2);
    const int sums = config.weight ? (config.channels_per_warp + 2) * 2 * (config.halo + 2) : 0;
    const int registers = 32 + fetched + sums + 4 * config.row + config.halo;
    return {.costs = &kCosts,
            .threads = threads,
            .shared_bytes = config.shared_bytes(),
            .resident_threads = std::max(resident_threads(registers) / threads, 1) * threads};
  }

  const CausalFilter& filter_;
  const Hardware& hardware_;
  const Problem& problem_ = filter_.problem;
};

}  // namespace

ProgramOffer offer_causal_bands(const Problem& problem, const Hardware& hardware,
                                const Recipe& /*wanted*/) {
  const CausalFilter filter(problem);
  if (std::string why = filter.refusal(); !why.empty()) return ProgramOffer::decline(why);
  if (size_of(problem.dtype) != 2) return ProgramOffer::decline("it takes only bf16 and f16");
  const Bands bands(filter, hardware);
  if (!bands.has_adjacent_elements()) {
    return ProgramOffer::decline("it needs adjacent positions, or aligned packs of eight channels");
  }
  ProgramOffer offered = ProgramOffer::decline("no tile fits the registers and the shared memory");
  for (const Config& config : bands.configs()) {
    for (const int waves : kWaves) add_unless_twin(bands.program(config, waves), offered.programs);
  }
  return offered;
}

}  // namespace faltung::gpu
