// The solver for kernel.cuh and data_kernel.cuh.
#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/thin/tiling.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(ThinAxis, kernel, stride, dilation, box, is_cut)
FALTUNG_LITERAL(ThinConfig, axes, rank, inputs, filters, pixel, data_pass, accumulate,
                channels_last, pack, channels, runs, run, rounds, channel_lanes, position_lanes,
                period, grain, ragged, row_pitch)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace thin {
namespace {

constexpr int64_t kMaxInputs = 4;
constexpr int64_t kMinFilters = 4;
constexpr int64_t kMaxFilters = 1 << 12;
constexpr int64_t kMaxTerms = 160;
constexpr int64_t kMaxSpan = 128;
constexpr int64_t kMaxStride = 16;
constexpr int64_t kMaxPosition = 1 << 29;
constexpr int64_t kMaxOffset = 1 << 30;
constexpr int kAddingThreads = 256;

std::string refusal(const Problem& problem) {
  if (problem.groups > 1 || problem.in_channels > kMaxInputs)
    return "it takes one group of up to 4 input channels";
  if (problem.out_channels < kMinFilters || problem.out_channels > kMaxFilters)
    return "it takes 4 to 4096 filters";
  if (problem.in_channels * taps(problem) > kMaxTerms)
    return "it takes filters of up to 160 weights";
  if (problem.pass == Pass::data && most_terms(problem) > kMaxPlainTerms)
    return "it sums up to 2^15 products for each result";
  if (problem.pass == Pass::data && has_padding_modes(problem))
    return "its data pass takes no padding mode";
  if (problem.pass == Pass::weight && problem.bias == Bias::x)
    return "it sums a bias gradient only over y";
  for (const Axis& axis : problem.axes) {
    if (span(axis) > kMaxSpan || axis.stride > kMaxStride)
      return "it takes windows of up to 128 positions, and strides up to 16";
    if (std::max(axis.out * axis.stride, axis.pad) > kMaxPosition)
      return "it counts positions up to 2^29";
  }
  for (const Operand operand : {Operand::x, Operand::y}) {
    const View shape = view(problem, operand);
    if (std::max(shape.elements(), shape.max_offset() - shape.min_offset()) > kMaxOffset)
      return "it counts elements up to 2^30";
  }
  return {};
}

std::string options_of(const kernels::ThinConfig& c) {
  Dims box;
  for (int a = 3 - c.rank; a < 3; ++a) box.push_back(c.axes[a].box);
  return concat("box=", join(box, "x"), ",tile=", c.channels, 'x', c.runs, 'x', c.run,
                ",lanes=", c.channel_lanes, 'x', c.position_lanes,
                c.data_pass ? concat(",rounds=", c.rounds) : "",
                c.period > 1 ? concat(",grain=", c.grain) : "");
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const auto& [config, boxes, jobs, splits, workload, seconds] = schedule;
  const kernels::ThinArguments arguments{
      .problem = device_problem(problem),
      .boxes = {boxes[0], boxes[1], boxes[2]},
      .extents = {problem.axes[0].in, problem.axes[1].in, problem.axes[2].in},
      .jobs = static_cast<int>(jobs),
      .splits = static_cast<int>(splits)};
  Instantiation kernel{"families/thin/kernel.cuh",
                       problem.pass == Pass::weight ? "thin_weight_grad" : "thin_forward",
                       "ThinArguments", problem.dtype, literal(config)};
  if (config.data_pass) {
    kernel.file = "families/thin/data_kernel.cuh";
    kernel.function = "thin_scatter";
  }
  Program program = workload.program(options_of(config), hardware, kernel, as_bytes(arguments));
  if (problem.pass == Pass::weight) add_split_k_reduction(program, problem, splits);
  if (config.data_pass) {
    kernel.function = "thin_add_boxes";
    const int64_t positions = view(problem, Operand::x).elements() / problem.in_channels;
    program.launches.push_back(
        {.source = instantiate(kernel),
         .blocks = ceil_div(positions, int64_t{kAddingThreads} * kernels::kThinAddedPositions),
         .threads = kAddingThreads,
         .arguments = as_bytes(arguments),
         .waits_itself = true});
    program.workspace_size = jobs * config.box_pitch() * sum_size(problem.dtype);
  }
  return program;
}

}  // namespace
}  // namespace thin

ProgramOffer offer_thin(const Problem& problem, const Hardware& hardware, const Recipe& wanted) {
  using namespace thin;
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);
  return shortlist(schedules_of(problem, hardware, wanted), wanted, [&](const Schedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
