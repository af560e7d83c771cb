// The solver `causal`, whose kernels are portable. It offers a pack or two, each with long and with
// short stretches.
#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/causal/filter.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(CausalConfig, taps, channels_last, pack, channel_lanes, data, weight, activation)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::kCausalRun;
using kernels::kCausalThreads;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/causal/hopper_costs.inc"
};

/// With more, a thread's sums of dw would lose accuracy.
constexpr int64_t kMostSteps = 256;
constexpr std::array kBlocksPerMultiprocessor{8, 32};

/// The longest pack that every activation allows.
int common_pack(const CausalFilter& filter, bool of_channels, int most) {
  for (const Operand operand : {Operand::x, Operand::y, Operand::dx})
    most = filter.pack_of(operand, of_channels, most);
  return most;
}

/// Empty unless the filter is short, and its tensors have packs of channels.
std::vector<Program> walks(const CausalFilter& filter, const Hardware& hardware) {
  constexpr int kThreads = 128;
  constexpr int64_t kShortestStretch = 32;
  const Problem& problem = filter.problem;
  const int widest = common_pack(filter, /*of_channels=*/true, 16 / sum_size(problem.dtype));
  if (filter.taps > kCausalRun || widest == 1) return {};
  kernels::CausalConfig config{.taps = static_cast<int>(filter.taps),
                               .channels_last = true,
                               .data = filter.writes_dx(),
                               .weight = filter.sums_taps(),
                               .activation = filter.activation()};
  const int tensors = filter.is_forward() ? 1 : 2;
  const int bytes_for_each_channel = 2 * tensors * config.taps * sum_size(problem.dtype) +
                                     tensors * kCausalRun * size_of(problem.dtype);
  const auto resident = [&] {
    return resident_threads(32 * tensors + config.pack * bytes_for_each_channel / 4);
  };
  for (config.pack = widest; config.pack > 1 && resident() < 384;) config.pack /= 2;

  std::vector<Program> programs;
  for (const int waves : {1, 2}) {
    const int64_t across = problem.groups / config.pack;
    const int64_t splits = std::max<int64_t>(
        int64_t{waves} * resident() * hardware.multiprocessors / (across * problem.batch), 1);
    kernels::CausalArguments arguments = filter.arguments();
    arguments.stretch =
        static_cast<int>(std::clamp(round_up(ceil_div(filter.length, splits), config.walk_run()),
                                    kShortestStretch, kMostSteps * kCausalRun));
    arguments.parts = problem.batch * ceil_div(filter.length, arguments.stretch);
    const auto positions =
        static_cast<double>(std::min<int64_t>(arguments.stretch, filter.length) + config.taps);
    Workload work{
        .costs = &kCosts,
        .blocks = ceil_div(across * arguments.parts, kThreads),
        .threads = kThreads,
        .resident_threads = resident(),
        .jobs = positions / config.walk_run(),
        .multiply_adds = 1.0 * config.walk_run() * config.pack * (2 * tensors - 1) * config.taps,
        .instructions = 6.0 * config.walk_run() * config.pack * (2 * tensors - 1),
        .waits = 1};
    filter.count_traffic(work, arguments);
    Program program = work.program(concat("walk,pack=", config.pack, ",waves=", waves), hardware,
                                   {"families/causal/walk_kernel.cuh", "causal_walk",
                                    "CausalArguments", problem.dtype, literal(config)},
                                   as_bytes(arguments));
    filter.finish(program, arguments);
    add_unless_twin(std::move(program), programs);
  }
  return programs;
}

class Runs {
 public:
  Runs(const CausalFilter& filter, const Hardware& hardware)
      : filter_(filter), hardware_(hardware) {}

  [[nodiscard]] std::vector<kernels::CausalConfig> configs() const {
    const bool last = nearest_order(problem_, Operand::x) == Channels::last;
    kernels::CausalConfig config{.taps = static_cast<int>(filter_.taps),
                                 .channels_last = last,
                                 .pack = 1,
                                 // A channels-first warp goes along one channel.
                                 .channel_lanes = last ? kWarp : kCausalThreads / kWarp,
                                 .data = filter_.writes_dx(),
                                 .weight = filter_.sums_taps(),
                                 .activation = filter_.activation()};
    const int widest =
        last ? common_pack(filter_, /*of_channels=*/true, 16 / sum_size(problem_.dtype)) : 1;
    std::vector<kernels::CausalConfig> all;
    for (config.pack = widest; config.pack > 0 && all.size() < 2; config.pack /= 2) {
      const bool has_room =
          resident_threads(registers(config)) >= 2 * kCausalThreads || config.pack == 1;
      if (has_room && shared_bytes(config) <= hardware_.shared_bytes) all.push_back(config);
    }
    return all;
  }

  [[nodiscard]] Program program(const kernels::CausalConfig& config,
                                int blocks_per_multiprocessor) const {
    const int64_t across = ceil_div(problem_.groups, config.channels());
    const int64_t wanted = ceil_div(int64_t{blocks_per_multiprocessor} * hardware_.multiprocessors,
                                    across * problem_.batch);
    const int64_t steps =
        std::min(ceil_div(ceil_div(filter_.length, config.step()), wanted), kMostSteps);
    const int run_pack = Layout::kFullAlignment / size_of(problem_.dtype);
    kernels::CausalArguments arguments = filter_.arguments();
    arguments.stretch = static_cast<int>(steps * config.step());
    arguments.parts = problem_.batch * ceil_div(filter_.length, arguments.stretch);
    arguments.whole_runs = common_pack(filter_, /*of_channels=*/false, run_pack) == run_pack;

    const bool is_forward = filter_.is_forward();
    const int passes =
        int{is_forward || problem_.activation} + int{config.data} + int{config.weight};
    const auto halo_steps = is_forward ? 0 : ceil_div(filter_.taps - 1, config.step());
    const auto runs = static_cast<double>(steps + halo_steps);
    // A step that holds the start of a sequence goes element by element.
    const double starts =
        static_cast<double>(problem_.batch) / static_cast<double>(arguments.parts);
    Workload work{
        .costs = &kCosts,
        .blocks = across * arguments.parts,
        .threads = kCausalThreads,
        .shared_bytes = shared_bytes(config),
        .resident_threads = std::max(resident_threads(registers(config)), kCausalThreads),
        .jobs = runs,
        .multiply_adds = 1.0 * kCausalRun * config.pack * passes * config.taps,
        .copying_instructions = kCausalRun * config.pack * passes * (0.2 * config.taps + 8),
        .waits = 1,
        .fixed_instructions =
            100 + starts * kCausalRun * config.pack * passes * (20 * config.taps + 100)};
    filter_.count_traffic(work, arguments);
    Program program = work.program(
        concat(config.channels_last ? "pixels" : "planes", ",pack=", config.pack,
               ",waves=", blocks_per_multiprocessor),
        hardware_,
        {"families/causal/runs_kernel.cuh", is_forward ? "causal_forward" : "causal_backward",
         "CausalArguments", problem_.dtype, literal(config)},
        as_bytes(arguments));
    filter_.finish(program, arguments);
    return program;
  }

 private:
  [[nodiscard]] int registers(const kernels::CausalConfig& config) const {
    const int sums =
        3 * kCausalRun + std::min(config.taps, 2 * kCausalRun) + (config.weight ? config.taps : 0);
    return 32 + sums * config.pack * sum_size(problem_.dtype) / 4;
  }

  /// The ring is also where a block adds up its sums.
  [[nodiscard]] int shared_bytes(const kernels::CausalConfig& config) const {
    const int ring = filter_.is_forward() ? 0 : config.slots() * kCausalRun;
    return (config.taps + ring) * config.channels() * sum_size(problem_.dtype);
  }

  const CausalFilter& filter_;
  const Hardware& hardware_;
  const Problem& problem_ = filter_.problem;
};

}  // namespace

ProgramOffer offer_causal_runs(const Problem& problem, const Hardware& hardware,
                               const Recipe& /*wanted*/) {
  const CausalFilter filter(problem);
  if (std::string why = filter.refusal(); !why.empty()) return ProgramOffer::decline(why);
  if (std::vector<Program> programs = walks(filter, hardware); !programs.empty())
    return {std::move(programs)};
  const Runs runs(filter, hardware);
  ProgramOffer offered = ProgramOffer::decline("its ring does not fit the shared memory");
  for (const kernels::CausalConfig& config : runs.configs()) {
    for (const int blocks : kBlocksPerMultiprocessor) {
      add_unless_twin(runs.program(config, blocks), offered.programs);
    }
  }
  return offered;
}

}  // namespace faltung::gpu
