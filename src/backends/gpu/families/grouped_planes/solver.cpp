// The solver for kernel.cuh.
#include "backends/gpu/families/grouped_planes/config.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/model/workload.hpp"
#include "backends/gpu/solvers.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(TileAxis, reversed, kernel, stride, dilation, pad, extent)
FALTUNG_LITERAL(RunAccess, channels, vector, pack)
FALTUNG_LITERAL(GroupedConfig, rows, columns, source, target, octets, roles, sharers, stages, bias)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

using kernels::GroupedConfig;
using kernels::kOctet;
using kernels::kQuad;
using kernels::PlaneRuns;
using kernels::RunAccess;
using kernels::TileAxis;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/grouped_planes/hopper_costs.inc"
};

constexpr int kWidestGroup = 32;
/// A tile's taps and the positions that they reach are unrolled.
constexpr int kMostTaps = 49;
constexpr int kLongestSpan = 15;
constexpr int kMostProducts = 400;
constexpr int64_t kMaxCount = 1 << 28;
/// Asynchronous copies move at least so many bytes.
constexpr int kShortestCopy = 4;
constexpr int kFewestWarps = 4;
constexpr int kMostWarps = 16;
/// What a thread needs beside its weights, its sums and the rows that it has loaded.
constexpr int kSpareRegisters = 36;

/// The elements in the longest aligned access to whole planes, or zero if they are not contiguous.
int plane_vector(const Problem& problem, Operand operand) {
  const auto [sizes, strides] = view(problem, operand);
  if ((sizes[4] > 1 && strides[4] != 1) || (sizes[3] > 1 && strides[3] != sizes[4])) return 0;
  return dividing_power_of_two(strides[0] | strides[1] | sizes[3] * sizes[4],
                               member(problem, operand).alignment / size_of(problem.dtype));
}

std::string refusal(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take f64";
  if (problem.groups == 1) return "layers without groups have better kernels";
  if ((problem.in_channels | problem.out_channels) % kQuad != 0 ||
      std::max(problem.in_channels, problem.out_channels) > kWidestGroup) {
    return "it takes groups of up to 32 channels, in fours";
  }
  if (spatial_rank(problem) > 2 || taps(problem) > kMostTaps ||
      std::ranges::any_of(problem.axes, [](const Axis& axis) {
        return span(axis) > kLongestSpan || axis.pad > kLongestSpan || axis.stride > 2;
      })) {
    return "it takes two axes, with small filters and strides up to 2";
  }
  if (problem.pass == Pass::weight ? problem.bias == Bias::x : problem.accumulate) {
    return "it accumulates only in the weight pass, and there sums only y for a bias";
  }
  for (const Operand operand : {Operand::x, Operand::y}) {
    const auto [sizes, strides] = view(problem, operand);
    if (plane_vector(problem, operand) * size_of(problem.dtype) < kShortestCopy) {
      return "it needs planes that are contiguous, and aligned to four bytes";
    }
    if (std::max({sizes[0], sizes[1], sizes[3] * sizes[4], std::abs(strides[1])}) > kMaxCount) {
      return "it counts samples, channels and positions up to 2^28";
    }
  }
  return {};
}

struct Schedule {
  GroupedConfig config;
  kernels::GroupedArguments arguments;
  Workload workload;
  int resident_blocks = 1;  ///< In one multiprocessor.
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    return std::tuple(config.octets, std::min(resident_blocks, 3),
                      std::bit_width(static_cast<unsigned>(arguments.stage_bytes)));
  }
};

/// A job's tiles.
struct Box {
  int64_t samples = 1;
  int64_t strips = 1;
  int64_t across = 1;
};

class Enumeration {
 public:
  Enumeration(const Problem& problem, const Hardware& hardware, const Recipe& wanted)
      : problem_(problem),
        hardware_(hardware),
        wanted_(wanted),
        weight_pass_(problem.pass == Pass::weight),
        size_(size_of(problem.dtype)),
        source_(view(problem, source_of(problem))),
        target_(view(problem, target_of(problem))),
        is_one_row_(spatial_rank(problem) == 1) {
    next_.workload.costs = &kCosts;
    next_.arguments = {.problem = device_problem(problem), .groups = problem.groups};
  }

  std::vector<Schedule> run() {
    GroupedConfig& config = next_.config;
    config.bias = weight_pass_ && problem_.bias != Bias::none;
    config.rows = axis_of(kHeight);
    config.columns = axis_of(kWidth);
    config.columns.extent = 2 * config.columns.period();
    config.source.channels = static_cast<int>(source_.sizes[1] / problem_.groups);
    config.target.channels = static_cast<int>(target_.sizes[1] / problem_.groups);
    const int all = config.target.octets();
    const int period = config.rows.period();
    for (const int periods : even_sizes(ceil_div(target_.sizes[3], period), {1, 2, 4, 7})) {
      config.rows.extent = periods * period;
      if (!wanted_.allows("tile", config.rows.extent, 1)) continue;
      for (const int octets : weight_pass_ ? std::set{all} : even_sizes(all, {1, 2, all})) {
        config.octets = octets;
        config.roles =
            weight_pass_ ? config.source.octets() : static_cast<int>(ceil_div(all, octets));
        next_.workload.resident_threads = resident_threads(registers());
        if (!wanted_.allows("channels", int64_t{octets} * kOctet) || products() > kMostProducts)
          continue;
        for (const Box& box : boxes()) {
          if (lay_out(box)) share_out();
        }
      }
    }
    return std::move(schedules_);
  }

 private:
  [[nodiscard]] TileAxis axis_of(int a) const {
    const Axis& axis = problem_.axes.at(a);
    return {problem_.pass == Pass::data, static_cast<int>(axis.kernel),
            static_cast<int>(axis.stride), static_cast<int>(axis.dilation),
            static_cast<int>(axis.pad)};
  }

  /// The words that one channel of the source takes along a row of a tile.
  [[nodiscard]] int row_words() const {
    const TileAxis& columns = next_.config.columns;
    return static_cast<int>(ceil_div(int64_t{columns.last() - columns.first() + 2} * size_, 4));
  }
  [[nodiscard]] int chunks() const {
    return static_cast<int>(
        ceil_div(int64_t{next_.config.source.channels} * size_, kernels::kChunkBytes));
  }

  [[nodiscard]] int registers() const {
    const GroupedConfig& g = next_.config;
    if (weight_pass_)
      return 4 * g.tap_pairs() * g.octets + (g.rows.kernel + 1) * 2 * row_words() + kSpareRegisters;
    return g.octets * (g.taps() * chunks() + 4 * g.rows.extent * g.columns.period()) +
           4 * row_words() + kSpareRegisters;
  }

  /// The instructions that a warp gives the tensor cores for one set of tiles.
  [[nodiscard]] double products() const {
    const GroupedConfig& g = next_.config;
    return 1.0 * g.rows.extent * g.octets *
           (weight_pass_ ? g.tap_pairs()
                         : 1.0 * g.taps() / g.rows.period() * ceil_div(chunks(), 2));
  }

  [[nodiscard]] int64_t all_strips() const {
    return ceil_div(target_.sizes[3], next_.config.rows.extent);
  }
  [[nodiscard]] int64_t all_across() const {
    return ceil_div(target_.sizes[4], next_.config.columns.extent);
  }

  /// Parts of a plane, and whole planes of several samples.
  [[nodiscard]] std::vector<Box> boxes() const {
    std::vector<Box> boxes;
    if (is_one_row_) {
      for (const int across : even_sizes(all_across(), {64, 128, 256, 512, 1024})) {
        if (across < all_across()) boxes.push_back({.across = round_up(across, 8)});
      }
    } else {
      for (const int strips : even_sizes(all_strips(), {1, 2, 3, 4, 6, 8, 12, 16})) {
        if (strips < all_strips()) boxes.push_back({.strips = strips, .across = all_across()});
      }
    }
    const bool are_near =
        std::max(std::abs(source_.strides[0]), std::abs(target_.strides[0])) <= kMaxCount;
    for (const int samples :
         even_sizes(problem_.batch, {1, 2, 3, 4, 6, 8, 16, 32}, are_near ? 32 : 1))
      boxes.push_back({samples, all_strips(), all_across()});
    return boxes;
  }

  /// `length` positions from `first` on, in each of the bands, which are `step` apart.
  [[nodiscard]] PlaneRuns runs_of(const View& shape, const RunAccess& access, int64_t step,
                                  int64_t first, int64_t length) const {
    const int64_t lead = step % access.vector == 0 || next_.arguments.bands.value == 1
                             ? floor_mod(first, access.vector)
                             : access.vector - 1;
    const int64_t vectors = ceil_div(lead + length, access.vector);
    // The lanes of a warp read so many bytes of a channel together. An odd number of those spreads
    // the channels over the banks. A tile may end one column past its row.
    const int64_t together = weight_pass_ ? 8 * size_ : 32;
    const int64_t pitch =
        (ceil_div((vectors * access.vector + 1) * size_, together) | 1) * together;
    return {.sample_stride = shape.strides[0],
            .sample_bytes =
                next_.arguments.samples > 1 ? static_cast<int>(shape.strides[0] * size_) : 0,
            .channel_bytes = static_cast<int>(shape.strides[1] * size_),
            .plane = static_cast<int>(shape.sizes[3] * shape.sizes[4]),
            .width = static_cast<int>(shape.sizes[4]),
            .step = static_cast<int>(step),
            .first = static_cast<int>(first),
            .vectors = vectors,
            .pitch = static_cast<int>(pitch)};
  }

  [[nodiscard]] int bytes_of(const PlaneRuns& runs, const RunAccess& access) const {
    return next_.arguments.samples * access.channels * runs.pitch;
  }

  /// Returns false if the box is far too large, or its results cannot be stored.
  bool lay_out(const Box& box) {
    GroupedConfig& g = next_.config;
    kernels::GroupedArguments& arguments = next_.arguments;
    const int64_t source_width = source_.sizes[4];
    const int64_t source_first = g.rows.first() * source_width + g.columns.first();
    const int64_t source_last = ((box.strips - 1) * g.rows.step() + g.rows.last()) * source_width +
                                (box.across - 1) * g.columns.step() + g.columns.last();
    const int64_t source_length = source_last + 1 - source_first;
    const int64_t target_step =
        is_one_row_ ? box.across * g.columns.extent : box.strips * g.rows.extent * target_.sizes[4];
    const int64_t bands = ceil_div(all_strips(), box.strips) * ceil_div(all_across(), box.across);
    const int64_t jobs = bands * ceil_div(problem_.batch, box.samples);
    if (box.samples * std::max(source_length, target_step) > hardware_.shared_bytes ||
        jobs > kMaxCount) {
      return false;
    }
    arguments.samples = static_cast<int>(box.samples);
    arguments.strips = box.strips;
    arguments.across = box.across;
    arguments.bands = bands;
    arguments.band_tiles = is_one_row_ ? static_cast<int>(box.across) : 0;
    arguments.jobs = static_cast<int>(jobs);

    // A band must store nothing but its own results.
    g.source.vector = plane_vector(problem_, source_of(problem_));
    g.target.vector = dividing_power_of_two(bands > 1 && !weight_pass_ ? target_step : 0,
                                            plane_vector(problem_, target_of(problem_)));
    g.source.pack = dividing_power_of_two(source_width | g.source.vector, 2);
    g.target.pack = dividing_power_of_two(target_.sizes[4] | g.target.vector, 2);
    const int64_t source_step =
        is_one_row_ ? box.across * g.columns.step() : box.strips * g.rows.step() * source_width;
    arguments.source = runs_of(source_, g.source, source_step, source_first, source_length);
    arguments.target = runs_of(target_, g.target, target_step, 0, target_step);
    arguments.stage_bytes = bytes_of(arguments.source, g.source) +
                            (weight_pass_ ? bytes_of(arguments.target, g.target) : 0);
    return true;
  }

  /// With each number of warps and of stages that fits.
  void share_out() {
    GroupedConfig& g = next_.config;
    kernels::GroupedArguments& arguments = next_.arguments;
    Workload& workload = next_.workload;
    for (g.sharers = static_cast<int>(ceil_div(kFewestWarps, g.roles));
         g.sharers * g.roles <= kMostWarps; ++g.sharers) {
      workload.threads = g.threads();
      if (!wanted_.allows("warps", g.sharers)) continue;
      for (g.stages = 1; g.stages <= 3; ++g.stages) {
        const int stages_bytes = g.stages * arguments.stage_bytes;
        if (weight_pass_) {
          arguments.target_start = bytes_of(arguments.source, g.source);
          workload.shared_bytes =
              std::max(stages_bytes, g.sharers * (g.group_weights() + g.target.channels) * 4);
        } else {
          const int weights = g.taps() * g.source.channels * g.roles * g.octets * kOctet * size_;
          arguments.target_start = stages_bytes;
          workload.shared_bytes =
              stages_bytes + std::max(bytes_of(arguments.target, g.target), weights);
        }
        next_.resident_blocks = workload.blocks_per_multiprocessor(hardware_);
        if (!wanted_.allows("stages", g.stages) || next_.resident_blocks == 0) continue;
        estimate();
        best_ = std::min(best_, next_.seconds);
        if (!wanted_.is_open() || next_.seconds <= hopeless_ratio(wanted_) * best_)
          schedules_.push_back(next_);
      }
    }
  }

  /// Splits the jobs among as many blocks as run at once, and counts what a warp does.
  void estimate() {
    const GroupedConfig& g = next_.config;
    kernels::GroupedArguments& arguments = next_.arguments;
    Workload& workload = next_.workload;
    const int64_t tiles =
        int64_t{arguments.samples} * arguments.strips.value * arguments.across.value;
    const int64_t sets = ceil_div(tiles, int64_t{weight_pass_ ? kQuad : 8} * g.sharers);
    const int64_t at_once = int64_t{next_.resident_blocks} * hardware_.multiprocessors;
    int64_t length = ceil_div(arguments.jobs, std::max<int64_t>(at_once / problem_.groups, 1));
    if (weight_pass_)
      length = std::clamp<int64_t>(kMaxTensorCoreSteps / (sets * g.rows.extent), 1, length);
    arguments.splits = static_cast<int>(ceil_div(arguments.jobs, length));
    workload.blocks = arguments.splits * problem_.groups;

    // For one set of tiles. A tile that starts a new strip meets another channel's banks.
    const double rows = g.rows.last() - g.rows.first() + 1;
    const double loads = (weight_pass_ ? 1 : g.source.channels / kQuad) * rows * row_words();
    const double results =
        g.rows.extent * g.columns.extent * g.octets * size_ / (weight_pass_ ? 4.0 : 2.0);
    const double conflicts = 1 + std::min(1.0, (weight_pass_ ? 2.0 : 6.0) / arguments.across.value);
    const double unpaired = g.source.pack == 1 && size_ == 2 ? 1.4 : 1;
    const double accesses = (loads * unpaired * g.columns.step() / 2 + results) * conflicts;
    const double instructions = 40 + 4 * loads * unpaired + 3 * results + products();
    // For one job.
    const double vectors = 1.0 * arguments.samples *
                           (g.source.channels * arguments.source.vectors.value +
                            g.target.channels * arguments.target.vectors.value);
    const double bytes =
        bytes_of(arguments.source, g.source) + bytes_of(arguments.target, g.target);
    const auto all_sets = static_cast<double>(sets);
    workload.jobs = static_cast<double>(length);
    workload.fixed_instructions = 300 + 10.0 * g.group_weights() / g.threads();
    workload.instructions = all_sets * instructions;
    workload.copying_instructions = 120 + 9 * vectors / g.threads();
    workload.shared_cycles = all_sets * accesses + bytes / 2 / g.threads();
    workload.matrix_products = all_sets * products();
    workload.waits = 1.0 / g.stages;
    workload.loaded_bytes = 1.0 * kWarp * arguments.stage_bytes / g.threads();
    workload.count_bytes(problem_);
    const double all_jobs = 1.0 * arguments.jobs * problem_.groups;
    workload.reread_bytes = std::max(0.0, bytes * all_jobs - workload.bytes);
    workload.runs = all_jobs * arguments.samples *
                    (arguments.bands.value > 1 ? g.source.channels + g.target.channels : 2);
    if (weight_pass_) workload.partial_bytes = split_k_bytes(problem_, arguments.splits);
    next_.seconds = workload.seconds(hardware_);
  }

  const Problem& problem_;
  const Hardware& hardware_;
  const Recipe& wanted_;
  bool weight_pass_;
  int size_;
  View source_;
  View target_;
  bool is_one_row_;
  Schedule next_;
  double best_ = HUGE_VAL;
  std::vector<Schedule> schedules_;
};

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const auto& [config, arguments, workload, resident_blocks, seconds] = schedule;
  const bool weight_pass = problem.pass == Pass::weight;
  Program program = workload.program(
      concat("box=", arguments.samples, 'x', arguments.strips.value * config.rows.extent, 'x',
             arguments.across.value * config.columns.extent, ",tile=", config.rows.extent, 'x',
             config.columns.extent, ",channels=", config.octets * kOctet, ",warps=", config.roles,
             'x', config.sharers, ",stages=", config.stages),
      hardware,
      {"families/grouped_planes/kernel.cuh", "grouped_planes", "GroupedArguments", problem.dtype,
       literal(config) + (weight_pass ? ", GroupedWeightGrad" : ", GroupedForward")},
      as_bytes(arguments));
  if (weight_pass) add_split_k_reduction(program, problem, arguments.splits);
  program.tf32 = problem.dtype == DType::f32;
  return program;
}

}  // namespace

ProgramOffer offer_grouped_planes(const Problem& problem, const Hardware& hardware,
                                  const Recipe& wanted) {
  if (std::string reason = refusal(problem); !reason.empty()) return ProgramOffer::decline(reason);
  return shortlist(
      Enumeration(problem, hardware, wanted).run(), wanted,
      [&](const Schedule& schedule) { return program_of(schedule, problem, hardware); });
}

}  // namespace faltung::gpu
