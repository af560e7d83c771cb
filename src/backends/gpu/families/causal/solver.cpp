// The solver `causal`. It offers a block shape or two, each with long and with short stretches.
#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/causal/config.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(CausalConfig, taps, channels_last, pack, channel_lanes, data, weight, activation)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::kCausalRun;
using kernels::kCausalThreads;

/// Kernels count positions, channels and blocks in 32 bits.
constexpr int64_t kLargestExtent = 1 << 30;
/// With more, a thread's sums of dw would lose accuracy.
constexpr int64_t kMostSteps = 256;
constexpr std::array kBlocksPerMultiprocessor{8, 32};

class Filter {
 public:
  Filter(const Problem& problem, const Hardware& hardware)
      : problem_(problem), hardware_(hardware) {}

  [[nodiscard]] std::vector<kernels::CausalConfig> configs() const {
    const bool last = nearest_order(problem_, Operand::x) == Channels::last;
    const auto activation =
        problem_.pass == Pass::backward ? problem_.activation.kind : Activation::Kind::none;
    kernels::CausalConfig config{.taps = static_cast<int>(taps_),
                                 .channels_last = last,
                                 .pack = 1,
                                 // A channels-first warp goes along one channel.
                                 .channel_lanes = last ? kWarp : kCausalThreads / kWarp,
                                 .data = has(to_.x),
                                 .weight = has(to_.w) || has(to_.bias),
                                 .activation = static_cast<kernels::ActivationKind>(activation)};
    std::vector<kernels::CausalConfig> all;
    for (config.pack = last ? widest_pack() : 1; config.pack > 0 && all.size() < 2;
         config.pack /= 2) {
      const bool has_room =
          resident_threads(registers(config)) >= 2 * kCausalThreads || config.pack == 1;
      if (has_room && shared_bytes(config) <= hardware_.shared_bytes) all.push_back(config);
    }
    return all;
  }

  [[nodiscard]] Program program(const kernels::CausalConfig& config,
                                int blocks_per_multiprocessor) const {
    const int64_t across = ceil_div(problem_.groups, config.channels()) * problem_.batch;
    const int64_t wanted =
        ceil_div(int64_t{blocks_per_multiprocessor} * hardware_.multiprocessors, across);
    const int64_t steps = std::min(ceil_div(ceil_div(length_, config.step()), wanted), kMostSteps);
    const kernels::CausalArguments arguments = arguments_for(steps * config.step());

    const bool is_forward = problem_.pass == Pass::forward;
    const int passes =
        int{is_forward || problem_.activation} + int{config.data} + int{config.weight};
    const auto halo_steps = is_forward ? 0 : ceil_div(taps_ - 1, config.step());
    const auto runs = static_cast<double>(steps + halo_steps);
    const Workload work{
        .blocks = across * arguments.splits,
        .threads = kCausalThreads,
        .shared_bytes = shared_bytes(config),
        .resident_threads = std::max(resident_threads(registers(config)), kCausalThreads),
        .instructions = runs * kCausalRun * config.pack * passes * (1.2 * config.taps + 8),
        .waits = runs,
        .bytes = bytes_moved(problem_)};
    Program program = work.program(
        concat(config.channels_last ? "pixels" : "planes", ",pack=", config.pack,
               ",waves=", blocks_per_multiprocessor),
        hardware_,
        {"families/causal/kernel.cuh", is_forward ? "causal_forward" : "causal_backward",
         "CausalArguments", problem_.dtype, literal(config)},
        as_bytes(arguments));
    const auto add_small = [&](std::string_view function, const std::string& parameter,
                               int64_t threads) {
      program.launches.push_back(
          {.source = instantiate({"families/causal/small_kernels.cuh", function, "CausalArguments",
                                  problem_.dtype, parameter}),
           .blocks = ceil_div(threads, kCausalThreads),
           .threads = kCausalThreads,
           .arguments = as_bytes(arguments)});
      program.cost += kLaunchSeconds;
    };
    if (config.weight) {
      const int64_t sums = (taps_ + 1) * problem_.groups;
      add_small("causal_reduce", kernels::literal(problem_.pass == Pass::backward), sums);
      program.workspace_size = problem_.batch * arguments.splits * sums * sum_size(problem_.dtype);
    }
    if (has(to_.history)) {
      add_small(
          "causal_history",
          literal(kernels::CausalConfig{.taps = config.taps, .activation = config.activation}),
          view(problem_, to_.history).elements());
    }
    return program;
  }

 private:
  [[nodiscard]] bool has(Operand operand) const { return has_elements(problem_, operand); }

  /// The longest pack that every activation allows along one of its axes.
  [[nodiscard]] int common_pack(bool of_channels, int most) const {
    for (const Operand operand : {Operand::x, Operand::y, Operand::dx}) {
      if (!has(operand)) continue;
      const Layout layout = layout_of(problem_, operand);
      const auto [inner, other] = of_channels ? std::pair(layout.channel, layout.spatial[kWidth])
                                              : std::pair(layout.spatial[kWidth], layout.channel);
      most = inner != 1 ? 1
                        : dividing_power_of_two(
                              layout.outer | other,
                              std::min(most, layout.alignment / size_of(problem_.dtype)));
    }
    return most;
  }

  [[nodiscard]] int widest_pack() const {
    return common_pack(/*of_channels=*/true,
                       dividing_power_of_two(problem_.groups, 16 / sum_size(problem_.dtype)));
  }

  [[nodiscard]] int registers(const kernels::CausalConfig& config) const {
    const int sums =
        3 * kCausalRun + std::min(config.taps, 2 * kCausalRun) + (config.weight ? config.taps : 0);
    return 32 + sums * config.pack * sum_size(problem_.dtype) / 4;
  }

  /// The ring is also where a block adds up its sums.
  [[nodiscard]] int shared_bytes(const kernels::CausalConfig& config) const {
    const int ring = problem_.pass == Pass::forward ? 0 : config.slots() * kCausalRun;
    return (config.taps + ring) * config.channels() * sum_size(problem_.dtype);
  }

  [[nodiscard]] kernels::CausalArguments arguments_for(int64_t stretch) const {
    const auto rows = [&](Operand operand) {
      const Layout layout = layout_of(problem_, operand);
      const bool is_filter = operand == Operand::w || operand == Operand::dw;
      return kernels::Rows{layout.outer, is_filter ? layout.outer : layout.channel,
                           layout.spatial[kWidth]};
    };
    kernels::EpilogueArguments epilogue = device_problem(problem_).epilogue;
    epilogue.bias &= problem_.pass != Pass::weight;
    const int run_pack = Layout::kFullAlignment / size_of(problem_.dtype);
    return {.x = rows(Operand::x),
            .w = rows(Operand::w),
            .y = rows(Operand::y),
            .history = rows(Operand::history),
            .dx = rows(to_.x),
            .dw = rows(to_.w),
            .dhistory = rows(to_.history),
            .db_stride = layout_of(problem_, to_.bias).channel,
            .epilogue = epilogue,
            .batch = static_cast<int>(problem_.batch),
            .channels = static_cast<int>(problem_.groups),
            .length = static_cast<int>(length_),
            .taps = static_cast<int>(taps_),
            .segments = static_cast<int>(std::max<int64_t>(problem_.segments, 1)),
            .stretch = static_cast<int>(stretch),
            .splits = static_cast<int>(ceil_div(length_, stretch)),
            .has_history = problem_.history && problem_.pass != Pass::data,
            .has_dw = has(to_.w),
            .has_db = has(to_.bias),
            .whole_runs = common_pack(/*of_channels=*/false, run_pack) == run_pack};
  }

  const Problem& problem_;
  const Hardware& hardware_;
  int64_t taps_ = problem_.axes[kWidth].kernel;
  int64_t length_ = problem_.axes[kWidth].in;
  Gradients to_{problem_.pass};
};

}  // namespace

ProgramOffer offer_causal(const Problem& problem, const Hardware& hardware,
                          const Recipe& /*wanted*/) {
  if (const std::string_view why = refusal_of_causal_family(problem); !why.empty())
    return ProgramOffer::decline(std::string(why));
  if (std::max({problem.batch, problem.groups, problem.axes[kWidth].in}) > kLargestExtent) {
    return ProgramOffer::decline("it takes extents up to 2^30");
  }
  const Filter filter(problem, hardware);
  ProgramOffer offered = ProgramOffer::decline("its ring does not fit the shared memory");
  for (const kernels::CausalConfig& config : filter.configs()) {
    for (const int blocks : kBlocksPerMultiprocessor) {
      Program program = filter.program(config, blocks);
      const bool is_twin =
          blocks != kBlocksPerMultiprocessor.front() &&
          program.launches.front().blocks == offered.programs.back().launches.front().blocks;
      if (!is_twin) offered.programs.push_back(std::move(program));
    }
  }
  return offered;
}

}  // namespace faltung::gpu
