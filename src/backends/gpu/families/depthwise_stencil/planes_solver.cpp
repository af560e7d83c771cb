// The solver for planes_kernel.cuh: depthwise problems on channels-first tensors.
#include <algorithm>
#include <span>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/depthwise_stencil/boxes.hpp"
#include "backends/gpu/families/depthwise_stencil/schedule.hpp"
#include "backends/gpu/model/shortlist.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(Staging, cut, target)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace stencil {
namespace {

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/depthwise_stencil/hopper_planes_costs.inc"
};

constexpr int kInstructionsPerAccess = 2;
constexpr int kChunkBytes = 16;
/// Instructions for locating a job's boxes, starting a run, and moving a chunk.
constexpr double kJobInstructions = 70;
constexpr double kCutInstructions = 40;
constexpr double kRunInstructions = 30;
constexpr double kChunkInstructions = 8;

struct PlanesSchedule : Schedule {
  BoxPlan plan;
  bool staged_target = true;
};

/// Whether each sample is dense, and starts where an aligned chunk may.
bool has_dense_samples(const Problem& problem, Operand operand) {
  const Layout& layout = member(problem, operand);
  Layout dense = dense_layout(problem, operand, Channels::first);
  if (layout.outer * size_of(problem.dtype) % kChunkBytes == 0) dense.outer = layout.outer;
  return layout == dense;
}

std::vector<Tiling> tilings_of(const Problem& problem, const Recipe& wanted) {
  const int chunk = kChunkBytes / size_of(problem.dtype);
  const int64_t source_width = view(problem, source_of(problem)).sizes[4];
  const int64_t target_width = view(problem, target_of(problem)).sizes[4];
  std::vector<Tiling> tilings;
  for_each_tiling(problem, untiled(problem), wanted, [&](kernels::Stencil stencil) {
    if (const kernels::StencilAxis& width = stencil.axes[kWidth]; width.step == 1) {
      const int64_t moves =
          width.outputs / width.up * width.down | (width.tap_blocks() > 1 ? width.advance() : 0);
      stencil.source_run = dividing_power_of_two(source_width | moves, chunk);
      stencil.target_run = dividing_power_of_two(target_width | width.outputs, chunk);
    }
    tilings.emplace_back(problem, stencil, kInstructionsPerAccess);
  });
  return most_promising(std::move(tilings), kScheduledTilings);
}

/// The cycles that the first warp's accesses of `run` elements take, bank conflicts included.
int access_cycles(const PlanesSchedule& schedule, bool of_source, int element_size) {
  const kernels::Stencil& s = schedule.tiling->stencil;
  const BoxPlan& plan = schedule.plan;
  const StagedBox& box = of_source ? plan.source : plan.target;
  const std::array pitches{box.slice, box.row, int64_t{1}};
  const int words = std::max(1, (of_source ? s.source_run : s.target_run) * element_size / 4);

  int cycles = 0;
  for (int first = 0; first < kWarp; first += kWarp / words) {
    std::array<int64_t, kWarp> units{};  // Of one access's width.
    std::array<int, kBanks> depth{};
    for (int lane = 0; lane < kWarp / words; ++lane) {
      int64_t rest = first + lane;
      int64_t tile = rest % schedule.lanes.tiles;
      rest /= schedule.lanes.tiles;
      int64_t block = of_source ? rest % schedule.lanes.tap_blocks : 0;
      int64_t offset = rest / schedule.lanes.tap_blocks * box.plane;
      for (int a = 2; a >= 0; --a) {
        const kernels::StencilAxis& axis = s.axes[a];
        const int position = axis.position(static_cast<int>(tile % plan.tiles.at(a)));
        const int64_t at = of_source ? position / axis.up * axis.down : position;
        offset += (at + block % axis.tap_blocks() * axis.advance()) * pitches.at(a);
        tile /= plan.tiles.at(a);
        block /= axis.tap_blocks();
      }
      const int64_t unit = units.at(lane) = offset * element_size / (4LL * words);
      if (std::count(units.begin(), units.begin() + lane, unit) == 0)
        ++depth.at(unit % (kBanks / words));
    }
    cycles += *std::max_element(depth.begin(), depth.end());
  }
  return cycles;
}

/// The threads that share one of a box's runs.
int64_t run_lanes(const StagedBox& box, int threads) {
  return std::max<int64_t>(threads / std::min<int64_t>(box.elements() / box.run, threads / 4), 1);
}

/// What one warp does for one job.
Workload count_job(const PlanesSchedule& schedule, const Problem& problem) {
  const Tiling& tiling = *schedule.tiling;
  const BoxPlan& plan = schedule.plan;
  const int size = size_of(problem.dtype);
  const int threads = schedule.lanes.threads();
  const auto rounds = static_cast<double>(ceil_div(plan.tile_count(), schedule.lanes.tiles));
  Workload job = schedule.workload;
  job.multiply_adds = rounds * tiling.multiply_adds;
  job.instructions = rounds * (tiling.instructions - tiling.multiply_adds);
  job.copying_instructions =
      kJobInstructions + kCutInstructions * (plan.cut + spatial_rank(problem) > 2);
  job.shared_cycles =
      rounds * (tiling.source_loads * access_cycles(schedule, true, size) + tiling.weight_loads);

  const auto add_copy = [&](const StagedBox& box) {
    const int64_t lanes = run_lanes(box, threads);
    const auto runs = static_cast<double>(ceil_div(box.elements() / box.run, threads / lanes));
    const auto chunks = static_cast<double>(ceil_div(box.run * size, lanes * kChunkBytes));
    job.copying_instructions += runs * (kRunInstructions + chunks * kChunkInstructions);
    job.shared_cycles += 4 * runs * chunks;
  };
  const double target_accesses = tiling.target_accesses / (problem.dw ? 2 : 1);
  const auto stage_target = [&] {
    add_copy(plan.target);
    job.shared_cycles += rounds * target_accesses * access_cycles(schedule, false, size);
  };
  add_copy(plan.source);
  if (problem.dw) stage_target();  // For x.
  if (schedule.staged_target) {
    stage_target();
  } else {
    // Stores from registers are as scattered as the tiles' rows.
    const int sectors = std::min(kWarp, tiling.stencil.axes[kWidth].outputs * size + 4);
    job.shared_cycles += rounds * target_accesses * sectors / 2;
  }

  const auto staged = static_cast<double>(plan.source.elements() / plan.source.planes *
                                          plan.boxes[0] * plan.boxes[1] * plan.boxes[2]);
  const View source = view(problem, source_of(problem));
  const double halo =
      staged / static_cast<double>(source.sizes[2] * source.sizes[3] * source.sizes[4]) - 1;
  job.waits = 1;
  const auto runs_in = [](const StagedBox& box) {
    return static_cast<double>(box.elements() / box.run);
  };
  job.runs = (runs_in(plan.source) + runs_in(plan.target)) *
             static_cast<double>(schedule.jobs * schedule.channel_groups(problem));
  job.loaded_bytes = 1.0 * kWarp / threads * size *
                     static_cast<double>(plan.source.elements() +
                                         (sums_gradients(problem) ? plan.target.elements() : 0));
  job.reread_bytes = std::max(halo, 0.0) * static_cast<double>(source.elements()) * size;
  return job;
}

/// Where the buffers lie in shared memory, in elements.
struct Places {
  std::array<int64_t, 2> source;
  std::array<int64_t, 2> target;
  int64_t bytes;
};

Places places_of(const PlanesSchedule& schedule, const Problem& problem) {
  const int size = size_of(problem.dtype);
  int64_t next = weight_bytes(problem, *schedule.tiling, schedule.lanes) / size;
  const auto take = [&](int64_t elements, bool twice) {
    const std::array places{next, twice ? next + elements : next};
    next = places[1] + elements;
    return places;
  };
  const bool prefetch = schedule.jobs_per_split > 1;
  Places places{.source = take(schedule.plan.source.size, prefetch),
                .target = take(schedule.staged_target || problem.dw ? schedule.plan.target.size : 0,
                               prefetch && sums_gradients(problem))};
  places.bytes =
      std::max<int64_t>(next * size, exchange_bytes(problem, *schedule.tiling, schedule.lanes));
  return places;
}

void add_schedules(const Problem& problem, const Hardware& hardware, PlanesSchedule schedule,
                   std::vector<PlanesSchedule>& schedules) {
  const auto fits = [&] {
    const int64_t bytes = places_of(schedule, problem).bytes;
    schedule.workload.shared_bytes =
        static_cast<int>(std::min<int64_t>(bytes, hardware.shared_bytes + 1));
    return bytes <= hardware.shared_bytes;
  };
  const auto& boxes = schedule.plan.boxes;
  schedule.jobs = schedule.jobs_per_split = problem.batch * boxes[0] * boxes[1] * boxes[2];
  schedule.workload = {.costs = &kCosts,
                       .threads = schedule.lanes.threads(),
                       .resident_threads = schedule.tiling->resident_threads};
  std::vector<int64_t> lengths =
      fits() ? schedule.split_lengths(problem, hardware, 1) : std::vector<int64_t>();
  if ((lengths.empty() || lengths.back() > 1) && schedule.jobs <= kMaxBlocks / 2)
    lengths.push_back(1);

  const Workload job = count_job(schedule, problem);
  for (const int64_t length : lengths) {
    schedule.jobs_per_split = length;
    schedule.workload = job;
    schedule.workload.jobs = static_cast<double>(length);
    if (!fits()) continue;
    schedule.estimate(problem, hardware);
    if (schedule.workload.blocks <= kMaxBlocks) schedules.push_back(schedule);
  }
}

/// Whether each box of the source has the elements that its share of the border repeats.
bool holds_borders(const Problem& problem, const Tiling& tiling, const BoxPlan& plan) {
  for (int a = 0; a <= plan.cut; ++a) {
    const Axis& axis = problem.axes.at(a);
    if (axis.padding_mode == PaddingMode::zeros || tiling.stencil.axes[a].folds) continue;
    if (axis.padding_mode == PaddingMode::circular || !has_narrow_border(axis)) return false;
  }
  return true;
}

/// The ways to share a box's tiles among a block.
std::vector<Lanes> lane_choices(const Tiling& tiling, const BoxPlan& plan) {
  const auto planes = static_cast<int>(plan.target.planes);
  std::vector<Lanes> choices;
  for (const int threads : {64, 128, 256}) {
    if (planes > threads) continue;
    for (const int blocks : block_lane_choices(tiling, threads / planes)) {
      const int64_t rounds = ceil_div(plan.tile_count(), threads / (planes * blocks));
      const Lanes lanes{planes, blocks, static_cast<int>(ceil_div(plan.tile_count(), rounds))};
      if (choices.empty() || choices.back().threads() != lanes.threads()) choices.push_back(lanes);
    }
  }
  return choices;
}

Program program_of(const PlanesSchedule& schedule, const Problem& problem,
                   const Hardware& hardware) {
  const BoxPlan& plan = schedule.plan;
  const auto buffer = [&](const StagedBox& box, const std::array<int64_t, 2>& start) {
    return kernels::PlanesArguments::Buffer{
        .start = {static_cast<int>(start[0]), static_cast<int>(start[1])},
        .plane = static_cast<int>(box.plane),
        .slice = static_cast<int>(box.slice),
        .row = static_cast<int>(box.row),
        .slices = plan.cut > kDepth ? box.extent[kDepth] : 1,
        .rows = plan.cut > kHeight ? box.extent[kHeight] : 1,
        .lanes = run_lanes(box, schedule.workload.threads)};
  };
  const Places places = places_of(schedule, problem);
  kernels::PlanesArguments arguments{.stencil = schedule.arguments(problem),
                                     .source = buffer(plan.source, places.source),
                                     .target = buffer(plan.target, places.target)};
  for (int a = 0; a < 3; ++a) {
    arguments.box[a] = static_cast<int>(plan.target.extent.at(a));
    arguments.boxes[a] = plan.boxes.at(a);
    arguments.tiles[a] = plan.tiles.at(a);
  }

  const std::string options =
      concat(",box=", join(std::span(plan.target.extent).last(spatial_rank(problem)), "x"),
             schedule.staged_target ? "" : ",unstaged");
  const std::string config = concat(schedule.config(problem), ", ",
                                    literal(kernels::Staging{plan.cut, schedule.staged_target}));
  return schedule.program(
      problem, hardware, options,
      {"families/depthwise_stencil/planes_kernel.cuh", "depthwise_planes", "PlanesArguments",
       problem.dtype, config, schedule.tiling->resident_threads},
      as_bytes(arguments));
}

}  // namespace
}  // namespace stencil

ProgramOffer offer_depthwise_planes(const Problem& asked, const Hardware& hardware,
                                    const Recipe& wanted) {
  using namespace stencil;
  if (std::string reason = refusal(asked); !reason.empty()) return ProgramOffer::decline(reason);
  const Problem problem = as_swept(asked);
  if (!has_dense_samples(problem, Operand::x) || !has_dense_samples(problem, Operand::y)) {
    return ProgramOffer::decline("x and y are not dense, aligned and channels-first");
  }

  const std::vector<Tiling> tilings = tilings_of(problem, wanted);
  std::vector<PlanesSchedule> schedules;
  for (const Tiling& tiling : tilings) {
    // Whole chunks can go out from registers. So must sums that are added to anything.
    const bool whole_chunks = tiling.stencil.target_run * size_of(problem.dtype) == kChunkBytes;
    const bool staged =
        problem.pass == Pass::weight || !(whole_chunks || problem.accumulate || problem.residual);
    for (const BoxPlan& plan : box_plans_of(problem, tiling)) {
      if (!holds_borders(problem, tiling, plan)) continue;
      for (const Lanes& lanes : lane_choices(tiling, plan)) {
        if (!lanes.suit(wanted)) continue;
        add_schedules(problem, hardware, {{&tiling, lanes}, plan, staged}, schedules);
      }
    }
  }

  return shortlist(std::move(schedules), wanted, [&](const PlanesSchedule& schedule) {
    return program_of(schedule, problem, hardware);
  });
}

}  // namespace faltung::gpu
