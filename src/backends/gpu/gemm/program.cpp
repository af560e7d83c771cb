#include "backends/gpu/gemm/program.hpp"

#include <algorithm>
#include <span>

#include "backends/gpu/gemm/cost.hpp"
#include "backends/gpu/slabs.hpp"
#include "core/text.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::Gemm;
using kernels::kLongestRun;

constexpr int kWeightThreads = kernels::kSlabThreads;

std::string literal(const int (&values)[3]) { return braced(values[0], values[1], values[2]); }

std::string literal(const kernels::Panel& p) {
  const auto axis = [&](int a) {
    return braced(p.axes[a].extent, p.axes[a].period, p.axes[a].phases);
  };
  return braced(p.samples, braced(axis(0), axis(1), axis(2)), p.planes, p.width, p.fold, p.pitch,
                p.verbatim, p.along_places, p.channels_last, p.vector, p.plane_lanes);
}

std::string literal(const kernels::Columns& c) {
  return braced(literal(c.cell), c.channels, c.count, c.channels_last, c.run);
}

std::string literal(const Gemm& g) {
  return "Gemm" + braced(g.reversed, g.samples, literal(g.box), literal(g.part),
                         literal(g.dilation), literal(g.period), g.lead, literal(g.source),
                         literal(g.target), literal(g.columns), gemm::literal(g.crew), g.paired,
                         g.accumulate, g.gaps);
}

std::string options_of(const Tiling& tiling, int64_t splits) {
  const Gemm& g = tiling.gemm;
  const auto axes = [&](const int (&values)[3]) {
    return join(std::span(values).last(spatial_rank(*tiling.problem)), "x");
  };
  const int shift = tiling.lowering->axes[kWidth].shift;
  return concat(tiling.weight_pass() && g.reversed ? "reversed," : "",
                tiling.lowering->bundle > 1 ? concat("bundle=", tiling.lowering->bundle, ',') : "",
                g.source.fold > 1 ? concat("fold=", g.source.fold, ',') : "",
                g.columns.positions() > 1 ? concat("cell=", axes(g.columns.cell), ',') : "",
                shift > 0 ? concat("shift=", shift, ',') : "",  //
                g.source.verbatim ? "async," : "", "box=", g.samples, 'x', axes(g.box),
                ",stage=", axes(g.part), 'x', g.source.planes * g.source.width,
                ",tile=", g.crew.rows(), 'x', g.columns.count, ",teams=", tiling.resident_blocks,
                'x', g.crew.consumers, g.crew.alternating ? "alternating" : "", '+',
                g.crew.producers, ",splits=", splits);
}

kernels::GemmArguments arguments_of(const Tiling& tiling, int64_t splits) {
  const Problem& problem = *tiling.problem;
  const Lowering& lowering = *tiling.lowering;
  return {.geometry = geometry_of(problem),
          .source = side_of(problem, lowering.source()),
          .target = side_of(problem, lowering.target()),
          .axes = {lowering.axes[0], lowering.axes[1], lowering.axes[2]},
          .bundle = lowering.bundle,
          .source_channels = lowering.source_channels / lowering.bundle,
          .target_channels = lowering.target_channels / lowering.bundle,
          .column_blocks = tiling.column_blocks(),
          .bundles = tiling.bundles(),
          .plane_blocks = tiling.plane_blocks(),
          .parts = {tiling.parts(0), tiling.parts(1), tiling.parts(2)},
          .stages = tiling.stages(),
          .boxes = {tiling.boxes(0), tiling.boxes(1), tiling.boxes(2)},
          .jobs = static_cast<int>(tiling.jobs()),
          .splits = static_cast<int>(splits)};
}

Launch packing(const Tiling& tiling, const kernels::GemmArguments& work) {
  const Gemm& g = tiling.gemm;
  const Layout& w = tiling.problem->w;
  const std::array strides{std::abs(w.spatial[kWidth]), std::abs(g.reversed ? w.outer : w.channel),
                           std::abs(g.reversed ? w.channel : w.outer)};
  kernels::GemmWeightsArguments arguments{.work = work, .gemm = g};
  for (int i = 0; i < 3; ++i) {
    for (int other = 0; other < 3; ++other) {
      arguments.pace[i] +=
          std::pair(strides.at(other), other) < std::pair(strides.at(i), i) ? 1 : 0;
    }
  }
  const int64_t threads = tiling.blocks_per_split() * tiling.stages() * g.columns.count *
                          round_up(int64_t{2} * g.steps(), g.source.planes);
  return {.source = instantiate(
              {"gemm_weights.cuh", "pack_weights", "GemmWeightsArguments", tiling.problem->dtype}),
          .blocks = ceil_div(threads, kWeightThreads),
          .threads = kWeightThreads,
          .arguments = as_bytes(arguments)};
}

Launch unpacking(const Tiling& tiling, const kernels::GemmArguments& work) {
  // A run lies in one block of columns.
  const int run = work.bundle == 1 || work.target_channels % kLongestRun == 0 ? kLongestRun : 1;
  const int64_t runs =
      work.geometry.weights() / work.target_channels * ceil_div(work.target_channels, run);
  const int lanes = slab_lanes(runs, work.splits);
  const bool taps_first = lanes == 1 && tiling.problem->w.channel != 1;
  return {
      .source = instantiate({"gemm_weights.cuh", "unpack_gradient", "GemmWeightsArguments",
                             tiling.problem->dtype, "", 3 * kWeightThreads}),
      .blocks = ceil_div(runs, kWeightThreads / lanes),
      .threads = kWeightThreads,
      .shared_bytes =
          kernels::kSettlingBytes + kLongestRun * kWeightThreads * sum_size(tiling.problem->dtype),
      .arguments = as_bytes(kernels::GemmWeightsArguments{
          .work = work, .gemm = tiling.gemm, .run = run, .lanes = lanes, .taps_first = taps_first}),
      .eager = true};
}

}  // namespace

std::string literal(const kernels::Crew& crew) {
  return braced(crew.warpgroups, crew.consumers, crew.alternating, crew.producers, crew.matrices,
                crew.steps_at_once, crew.held_words, crew.consumer_registers,
                crew.producer_registers, crew.slots, crew.resident_stages);
}

Program program_of(const Tiling& tiling, int64_t splits) {
  const Gemm& g = tiling.gemm;
  const kernels::GemmArguments work = arguments_of(tiling, splits);
  const std::string worker = tiling.weight_pass() ? ", GemmGradient" : ", GemmCorrelator";
  const Launch product{
      .source = instantiate({"gemm.cuh", "gemm", "GemmArguments", tiling.problem->dtype,
                             literal(g) + worker, tiling.resident_blocks * g.crew.threads()}),
      .blocks = splits * tiling.blocks_per_split(),
      .threads = g.crew.threads(),
      .shared_bytes = g.shared_bytes(tiling.weight_pass()),
      .arguments = as_bytes(work),
      .eager = !tiling.weight_pass()};
  return {.options = options_of(tiling, splits),
          .launches = tiling.weight_pass() ? std::vector{product, unpacking(tiling, work)}
                                           : std::vector{packing(tiling, work), product},
          .workspace_size = static_cast<std::size_t>(workspace_bytes(tiling, splits)),
          .tf32 = tiling.problem->dtype == DType::f32};
}

}  // namespace faltung::gpu::gemm
