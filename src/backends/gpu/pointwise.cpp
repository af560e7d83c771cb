// The solver for kernels/pointwise.cuh.
#include "backends/gpu/kernels/pointwise.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/gpu/estimate.hpp"
#include "backends/gpu/gemm/program.hpp"
#include "backends/gpu/merging.hpp"
#include "backends/gpu/shortlist.hpp"
#include "backends/gpu/slabs.hpp"
#include "backends/gpu/solvers.hpp"

namespace faltung::gpu {
namespace {

using kernels::kStrip;
using kernels::Pointwise;

constexpr int64_t kMostCount = 1 << 29;
/// Tensor cores round their running sums towards zero, so a longer one must be split.
constexpr int64_t kMostTermsInSum = 1 << 17;
/// Copies of less than a chunk pass through the L1 cache, and need room there.
constexpr int kCacheRoom = 64 << 10;
constexpr int kLeastSlots = 3;
/// What each thread of two consumers and a producer starts with, and a consumer needs beside sums.
constexpr int kEvenRegisters = 168;
constexpr int kSpareRegisters = 48;
constexpr int kLeastRegisters = 24;

// These were fitted to timings on an H100.
constexpr double kMultiplyAddsPerCycle = 1840;
constexpr double kBytesPerCycle = 40;
constexpr double kNarrowSurcharge = 0.58;  ///< For each halving of a copy's width.
constexpr double kTurnCycles = 134;
constexpr double kStoreCycles = 0.105;  ///< For each sum.

/// An operand as the kernel sees it.
struct Access {
  kernels::Sheet sheet;
  int vector;  ///< The elements in the widest access that stays aligned and within a run.
};

/// Nothing if its lines do not consist of aligned pairs.
std::optional<Access> access_of(const Problem& merged, Operand operand) {
  const auto [sizes, strides] = view(merged, operand);
  const bool weights = operand == Operand::w;
  const int line = weights ? 0 : 1;
  const int along = weights ? 1 : 4;
  const int64_t runs = weights ? 1 : sizes[0];
  const int64_t run_stride = weights ? 0 : strides[0];
  const int64_t steps =
      8 | member(merged, operand).alignment / 2 | sizes[along] | strides[line] | run_stride;
  if (strides[along] != 1 || steps % 2 != 0) return std::nullopt;
  return Access{{.lines = static_cast<int>(sizes[line]),
                 .line_bytes = static_cast<int>(2 * strides[line]),
                 .length = static_cast<int>(runs * sizes[along]),
                 .run = sizes[along],
                 .run_stride = run_stride},
                static_cast<int>(steps & -steps)};
}

std::string obstacle(const Problem& problem) {
  const bool weight_pass = problem.pass == Pass::weight;
  if (size_of(problem.dtype) != 2) return "it takes only bf16 and f16";
  if (!is_pointwise(problem) || problem.groups > 1)
    return "it takes only ungrouped pointwise layers";
  if (weight_pass && problem.bias != Bias::none) return "it does not sum a bias gradient";
  if (weight_pass && problem.in_channels % 2 != 0) return "it sums pairs of channels";
  if (!weight_pass && problem.accumulate) return "it does not accumulate";
  if (std::max(problem.in_channels, problem.out_channels) > kMostTermsInSum) {
    return "it takes up to 2^17 channels";
  }
  if (view(problem, Operand::x).elements() / problem.in_channels > kMostCount ||
      std::max({std::abs(problem.x.channel), std::abs(problem.y.channel),
                std::abs(problem.w.outer)}) > kMostCount) {
    return "it counts positions and strides up to 2^29";
  }
  return {};
}

struct Schedule {
  Pointwise shape;
  kernels::PointwiseArguments arguments;
  int64_t splits = 1;
  double seconds = 0;

  [[nodiscard]] std::pair<int, int> kind() const { return {shape.crew.matrices, shape.columns}; }
};

/// Returns false if the registers or the shared memory do not suffice.
bool share_resources(Pointwise& shape, const Hardware& hardware) {
  kernels::Crew& crew = shape.crew;
  const int sums = crew.matrices * shape.columns / 2;
  if (sums + kSpareRegisters > kEvenRegisters) {
    crew.consumer_registers = sums + kSpareRegisters;
    crew.producer_registers = 3 * kEvenRegisters - 2 * crew.consumer_registers;
    if (crew.producer_registers < kLeastRegisters) return false;
  }
  crew.slots = 0;
  const int room = hardware.shared_bytes - shape.shared_bytes();
  const bool chunks = std::min(shape.left_vector, shape.right_vector) == 8;
  const int wanted = (room - (chunks ? 0 : kCacheRoom)) / shape.slot_bytes();
  crew.slots = std::clamp(wanted, kLeastSlots, kernels::kMostSlots);
  return crew.slots * shape.slot_bytes() <= room;
}

/// Cuts the product into jobs, and estimates their time. Returns false if they are too many.
bool divide_work(Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const Pointwise& shape = schedule.shape;
  kernels::PointwiseArguments& arguments = schedule.arguments;
  const kernels::Sheet& left = arguments.left;
  const kernels::Sheet& right = arguments.right;
  const int64_t rows = shape.crew.rows();
  const int64_t row_tiles = ceil_div(shape.reversed ? left.length : left.lines, rows);
  const int64_t column_tiles =
      ceil_div(shape.weight_pass ? right.lines : right.length, shape.columns);
  const int64_t tiles = row_tiles * column_tiles;

  const int64_t all_stages = ceil_div(shape.weight_pass ? right.length : right.lines, kStrip);
  int64_t stages = all_stages;
  if (shape.weight_pass) {
    stages = ceil_div(stages, std::max<int64_t>(hardware.multiprocessors / tiles, 1));
    stages = std::min(stages, kMostTermsInSum / kStrip);
  }
  schedule.splits = ceil_div(all_stages, stages);
  if (tiles * schedule.splits > kMostCount) return false;
  arguments.row_tiles = row_tiles;
  arguments.column_tiles = column_tiles;
  arguments.jobs = static_cast<int>(tiles * schedule.splits);
  arguments.stages = static_cast<int>(stages);

  const auto sums = static_cast<double>(rows * shape.columns);
  const auto copying = [](const kernels::Swatch& swatch, int vector) {
    return swatch.bytes() * (1 + kNarrowSurcharge * std::log2(8.0 / vector)) / kBytesPerCycle;
  };
  const double stage = kTurnCycles + soft_max(sums * kStrip / kMultiplyAddsPerCycle,
                                              copying(shape.left(), shape.left_vector) +
                                                  copying(shape.right(), shape.right_vector));
  const double cycles = static_cast<double>(ceil_div(arguments.jobs, hardware.multiprocessors)) *
                        (static_cast<double>(stages) * stage + kStoreCycles * sums);
  schedule.seconds =
      kLaunchSeconds + soft_max(cycles / hardware.clock, bytes_moved(problem) / hardware.bandwidth);
  if (shape.weight_pass) schedule.seconds += slab_seconds(problem, schedule.splits, hardware);
  return true;
}

Program program_of(const Schedule& schedule, const Problem& problem, const Hardware& hardware) {
  const auto& [shape, arguments, splits, seconds] = schedule;
  const std::string config =
      "Pointwise" + braced(shape.weight_pass, shape.reversed, gemm::literal(shape.crew),
                           shape.columns, shape.left_vector, shape.right_vector,
                           shape.result_vector);
  const int threads = shape.crew.threads();
  Program program{
      .options = concat("tile=", shape.crew.rows(), 'x', shape.columns),
      .launches = {{.source = instantiate({"pointwise.cuh", "pointwise", "PointwiseArguments",
                                           problem.dtype, config, threads}),
                    .blocks = std::min(arguments.jobs, hardware.multiprocessors),
                    .threads = threads,
                    .shared_bytes = shape.shared_bytes(),
                    .arguments = as_bytes(arguments)}}};
  if (shape.weight_pass) finish_with_slabs(program, problem, splits, hardware);
  program.cost = seconds;
  return program;
}

}  // namespace

Proposal propose_pointwise(const Problem& problem, const Hardware& hardware) {
  if (hardware.capability != 90) return Proposal::decline("it needs sm_90a");
  if (std::string reason = obstacle(problem); !reason.empty()) return Proposal::decline(reason);
  const bool weight_pass = problem.pass == Pass::weight;
  const bool reversed = problem.pass == Pass::data;
  const Problem merged = with_merged_axes(problem);
  const auto left = access_of(merged, weight_pass ? Operand::y : Operand::w);
  const auto right = access_of(merged, reversed ? Operand::y : Operand::x);
  const auto result = weight_pass ? right : access_of(merged, written(problem));
  if (spatial_rank(merged) > 1 || !left || !right || !result) {
    return Proposal::decline(
        "it needs planes and filters that are contiguous and aligned in pairs");
  }

  std::vector<Schedule> schedules;
  for (const int matrices : {1, 2}) {
    for (const int columns : {64, 128, 192, 256}) {
      Schedule schedule{
          .shape = {.weight_pass = weight_pass,
                    .reversed = reversed,
                    .crew = {.warpgroups = true, .consumers = 2, .matrices = matrices},
                    .columns = columns,
                    .left_vector = left->vector,
                    .right_vector = right->vector,
                    .result_vector = result->vector},
          .arguments = {.left = left->sheet,
                        .right = right->sheet,
                        .result = result->sheet,
                        .bias_stride = problem.bias_stride,
                        .bias = problem.bias != Bias::none}};
      if (share_resources(schedule.shape, hardware) && divide_work(schedule, problem, hardware)) {
        schedules.push_back(schedule);
      }
    }
  }
  return shortlist(std::move(schedules), [&](const Schedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
