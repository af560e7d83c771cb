// The solver for kernel.cuh.
#include "backends/gpu/families/gemm_col2im/config.hpp"

#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(Col2imAxis, kernel, stride, box, advance)
FALTUNG_LITERAL(Col2imConfig, axes, reversed, channels, slabs, matrices, vector,
                target_channels_last, bias, accumulate)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::Col2imArguments;
using kernels::Col2imAxis;
using kernels::Col2imConfig;
using kernels::kChunkBytes;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/gemm_col2im/hopper_costs.inc"
};

constexpr int64_t kMostTargetChannels = 8;
constexpr int64_t kMostSourceChannels = 512;
constexpr int64_t kMostTaps = 16;  ///< Along an axis.
constexpr int64_t kLongestStride = 4;
constexpr int64_t kMaxOffset = 1 << 29;
constexpr int kMostThreads = 512;
/// A thread has registers for each of its elements of the target.
constexpr int kMostRounds = 16;
constexpr int kSpareRegisters = 34;

/// The elements in the longest aligned load along the source's channels or rows, or zero if those
/// are not contiguous.
int load_width(const Problem& problem, int along) {
  auto [sizes, strides] = view(problem, source_of(problem));
  if (std::exchange(strides.at(along), 0) != 1) return 0;
  int64_t steps = sizes.at(along);
  for (const int64_t stride : strides) steps |= stride;
  return dividing_power_of_two(
      steps, member(problem, source_of(problem)).alignment / size_of(problem.dtype));
}

bool has_chunks_of_channels(const Problem& problem) {
  return load_width(problem, 1) * size_of(problem.dtype) == kChunkBytes;
}

std::string refusal(const Problem& problem) {
  if (problem.pass == Pass::weight) return "it has no weight pass";
  if (problem.dtype == DType::f64) return "it does not take f64";
  const View source = view(problem, source_of(problem));
  const View target = view(problem, target_of(problem));
  if (problem.groups > 1 || target.sizes[1] > kMostTargetChannels ||
      source.sizes[1] > kMostSourceChannels) {
    return "it takes one group that reads up to 512 channels and writes up to 8";
  }
  for (const Axis& axis : problem.axes) {
    if (axis.kernel > kMostTaps || axis.dilation > 1 || axis.pad >= axis.kernel)
      return "it takes up to 16 adjacent taps along an axis, and less padding than that";
    if (axis.stride > (problem.pass == Pass::data ? kLongestStride : 1))
      return "it takes strides only in the data pass, and up to 4";
  }
  if (!has_chunks_of_channels(problem) && load_width(problem, 4) * size_of(problem.dtype) < 4)
    return "it needs aligned chunks of the source's channels, or aligned words of its rows";
  if (std::max({target.elements(), target.max_offset() - target.min_offset(),
                source.elements() / source.sizes[1], std::abs(source.strides[1]),
                std::abs(source.strides[4])}) >= kMaxOffset) {
    return "it counts positions and strides up to 2^29";
  }
  return {};
}

struct Schedule {
  Col2imConfig config;
  Col2imArguments arguments;
  int64_t samples = 1;  ///< Unless they are one of the axes.
  Workload workload;
  double seconds = 0;

  [[nodiscard]] std::pair<int, int> kind() const { return {config.matrices, config.threads()}; }
};

/// The problem along the kernel's axes, with no box yet.
Schedule unboxed(const Problem& problem) {
  const bool reversed = problem.pass == Pass::data;
  const View source = view(problem, source_of(problem));
  const View target = view(problem, target_of(problem));
  const Layout& w = problem.w;
  Schedule schedule{
      .config = {.reversed = reversed,
                 .channels = static_cast<int>(target.sizes[1]),
                 .slabs = static_cast<int>(
                     ceil_div(source.sizes[1] * size_of(problem.dtype), 4 * kChunkBytes)),
                 .target_channels_last = target.strides[1] == 1,
                 .bias = problem.bias != Bias::none,
                 .accumulate = problem.accumulate},
      .arguments = {.epilogue = device_problem(problem).epilogue,
                    .source = {{source.strides[0], source.strides[1]}},
                    .target = {{target.strides[0], target.strides[1]}},
                    .w = {reversed ? w.outer : w.channel, reversed ? w.channel : w.outer},
                    .source_channels = static_cast<int>(source.sizes[1])},
      .samples = spatial_rank(problem) == 3 ? problem.batch : 1};

  // These are places in a View.
  constexpr int kSamples = 0;
  const std::array places = spatial_rank(problem) == 3   ? std::array{2, 3, 4}
                            : spatial_rank(problem) == 2 ? std::array{3, kSamples, 4}
                                                         : std::array{kSamples, 3, 4};
  Col2imArguments& arguments = schedule.arguments;
  for (int a = 0; a < 3; ++a) {
    const int place = places.at(a);
    arguments.source.strides.spatial[a] = source.strides.at(place);
    arguments.source.extent[a] = static_cast<int>(source.sizes.at(place));
    arguments.target.strides.spatial[a] = target.strides.at(place);
    arguments.target.extent[a] = static_cast<int>(target.sizes.at(place));
    if (place == kSamples) continue;
    const Axis& axis = problem.axes.at(place - 2);
    const int64_t tap_stride = w.spatial.at(place - 2);
    schedule.config.axes[a] = {static_cast<int>(axis.kernel), static_cast<int>(axis.stride)};
    arguments.pad[a] = static_cast<int>(reversed ? axis.pad : axis.kernel - 1 - axis.pad);
    arguments.w.spatial[a] = reversed ? tap_stride : -tap_stride;
    if (!reversed) arguments.w_first += (axis.kernel - 1) * tap_stride;
  }
  return schedule;
}

/// The cells up to the target's end.
int64_t cells_along(const Schedule& schedule, int a) {
  return ceil_div(int64_t{schedule.arguments.target.extent[a]} + schedule.arguments.pad[a],
                  schedule.config.axes[a].stride);
}

/// The positions that the boxes must cover: all of the source that counts, and enough to reach
/// every cell.
int64_t covered(const Schedule& schedule, int a) {
  const int64_t cells = cells_along(schedule, a);
  return std::max(std::min<int64_t>(cells, schedule.arguments.source.extent[a]),
                  cells - schedule.config.axes[a].halo());
}

/// Boxes start at multiples of this, so that their loads are aligned.
int box_alignment(const Col2imConfig& config, int a) {
  return a == kWidth ? std::max(config.vector, 1) : 1;
}

/// Boxes of multiples of `granule` that share an axis evenly, and are about as long as a limit.
std::set<int> box_choices(const Schedule& schedule, int a, int granule,
                          std::initializer_list<int> limits) {
  const int64_t overlap =
      round_up(schedule.config.axes[a].halo(), box_alignment(schedule.config, a));
  const int64_t extent = covered(schedule, a);
  std::set<int> sizes;
  for (const int limit : limits) {
    if (extent <= limit) sizes.insert(static_cast<int>(round_up(extent, granule)));
    if (extent <= limit || 2 * overlap >= limit) continue;
    const int advance = *even_sizes(extent - overlap, {static_cast<int>(limit - overlap)}).begin();
    sizes.insert(static_cast<int>(round_up(advance + overlap, granule)));
  }
  return sizes;
}

/// Returns false if such boxes do not move on.
bool set_box(Schedule& schedule, int a, int size) {
  Col2imAxis& axis = schedule.config.axes[a];
  const int aligned = box_alignment(schedule.config, a);
  const int64_t beyond = std::max<int64_t>(covered(schedule, a) - size, 0);
  axis.box = size;
  axis.advance = std::max(size - axis.halo(), 0) / aligned * aligned;
  if (beyond > 0 && axis.advance == 0) return false;
  schedule.arguments.boxes[a - 1] = beyond > 0 ? ceil_div(beyond, axis.advance) + 1 : 1;
  return true;
}

/// What one warp does in one step.
Workload count_step(const Col2imConfig& c, const Problem& problem) {
  const int size = size_of(problem.dtype);
  const int held = c.slabs * c.run() * 4;
  const int sums = c.ring() * c.octets() * 2 * c.run();
  const int weight_loads = c.slabs * c.axes[0].kernel * c.octets();
  const int loads = c.vector > 0 ? held * 4 / (c.vector * size) : held / 4;
  const int written = c.axes[0].stride * c.octets() * 2 * c.run();
  const int elements = c.axes[0].stride * c.rounds();
  const int entries = (c.axes[1].halo() + 1) * (c.axes[2].halo() + 1);
  Workload step{
      .costs = &kCosts,
      .threads = c.threads(),
      .shared_bytes = c.shared_bytes(),
      .resident_threads =
          resident_threads(kSpareRegisters + held + sums + (c.bias ? 3 : 2) * c.rounds()),
      .instructions = 40.0 + weight_loads * (1 + c.run()) + 2 * held + sums + 1.5 * written,
      .copying_instructions = 3.0 * loads + elements * (2 * entries + 6),
      .shared_cycles = 4.0 * weight_loads + (c.vector > 0 ? 4 : 8) * loads + written +
                       2 * elements * (entries + 1),
      .matrix_products = 1.0 * weight_loads * c.run(),
      .waits = 1,
      .loaded_bytes = 4.0 * kWarp * held,
      .fixed_instructions =
          200.0 + 40 * c.rounds() + (80.0 * c.weight_chunks() + c.step_pitch()) / c.threads()};
  step.count_bytes(problem);
  return step;
}

/// For a schedule that has its box.
void add_schedule(Schedule schedule, const Problem& problem, const Hardware& hardware,
                  std::vector<Schedule>& schedules) {
  const Col2imConfig& c = schedule.config;
  Col2imArguments& arguments = schedule.arguments;
  if (c.threads() > kMostThreads || c.rounds() > kMostRounds) return;
  Workload& workload = schedule.workload = count_step(c, problem);
  const int64_t at_once =
      int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
  arguments.cells = cells_along(schedule, 0) - arguments.pad[0] / c.axes[0].stride;
  const int64_t boxes = schedule.samples * arguments.boxes[0].value * arguments.boxes[1].value;
  const int64_t steps = boxes * arguments.cells.value;
  if (at_once == 0 || steps > kMaxOffset) return;
  arguments.steps = static_cast<int>(steps);
  arguments.steps_per_block = static_cast<int>(ceil_div(steps, at_once));

  workload.blocks = ceil_div(steps, arguments.steps_per_block);
  workload.jobs = arguments.steps_per_block + c.axes[0].halo();
  const View source = view(problem, source_of(problem));
  const double pixel_bytes = static_cast<double>(source.sizes[1]) * size_of(problem.dtype);
  const double rows = static_cast<double>(workload.blocks) * workload.jobs * c.axes[1].box;
  workload.reread_bytes =
      std::max(rows * c.axes[2].box * pixel_bytes - (workload.bytes - workload.written_bytes), 0.0);
  workload.runs = rows * (c.vector > 0 ? static_cast<double>(source.sizes[1]) : 1);
  schedule.seconds = workload.seconds(hardware);
  schedules.push_back(schedule);
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const Col2imConfig& c = schedule.config;
  Program program = schedule.workload.program(
      concat("box=", c.axes[1].box, 'x', c.axes[2].box, ",run=", c.run()), hardware,
      {"families/gemm_col2im/kernel.cuh", "col2im", "Col2imArguments", problem.dtype, literal(c)},
      as_bytes(schedule.arguments));
  program.tf32 = problem.dtype == DType::f32;
  program.sweeps = false;
  return program;
}

}  // namespace

ProgramOffer offer_gemm_col2im(const Problem& problem, const Hardware& hardware,
                               const Recipe& wanted) {
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);
  std::vector<Schedule> schedules;
  Schedule schedule = unboxed(problem);
  Col2imConfig& c = schedule.config;
  for (c.matrices = 1; c.matrices <= 4; c.matrices *= 2) {
    if (!wanted.allows("run", c.run())) continue;
    c.vector = has_chunks_of_channels(problem) ? 0 : std::min(load_width(problem, 4), c.run());
    for (const int width : box_choices(schedule, kWidth, c.run(), {32, 64, 128, 256, 512})) {
      if (!wanted.allows("box", width) || !set_box(schedule, kWidth, width)) continue;
      for (const int height :
           box_choices(schedule, kHeight, 1, {1, 2, 3, 4, 6, 8, 12, 16, 24, 32})) {
        if (wanted.allows("box", height, 1) && set_box(schedule, kHeight, height))
          add_schedule(schedule, problem, hardware, schedules);
      }
    }
  }
  return shortlist(std::move(schedules), wanted,
                   [&](const Schedule& each) { return program_of(each, problem, hardware); });
}

}  // namespace faltung::gpu
