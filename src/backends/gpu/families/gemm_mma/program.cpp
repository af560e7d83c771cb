#include "backends/gpu/families/gemm_mma/program.hpp"

#include <span>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/gemm_mma/cost.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(SmemAxis, extent, period, phases)
FALTUNG_LITERAL(SmemTile, samples, axes, planes, width, fold, pitch, cp_async, along_places,
                channels_last, vector, plane_lanes, far_channels)
FALTUNG_LITERAL(Columns, cell, channels, count, channels_last, run)
FALTUNG_LITERAL(GemmConfig, reversed, samples, box, part, dilation, period, lead, source, target,
                columns, pipeline, paired, accumulate, gaps)
FALTUNG_LITERAL(GemmPacking, reversed, part, planes, width, fold, columns, pace)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::gemm {
namespace {

using kernels::GemmConfig;
using kernels::kLongestRun;

constexpr int kWeightThreads = kernels::kSplitKThreads;
/// Blocks that have nothing to pack still do their part of the prefetch.
constexpr int64_t kFewestPackingBlocks = 128;

std::string options_of(const Tiling& tiling, int64_t splits) {
  const GemmConfig& g = tiling.gemm;
  const auto axes = [&](const int (&values)[3]) {
    return join(std::span(values).last(spatial_rank(*tiling.problem)), "x");
  };
  const int shift = tiling.lowering->axes[kWidth].shift;
  return concat(
      tiling.weight_pass() && g.reversed ? "reversed," : "",
      tiling.lowering->bundle > 1 ? concat("bundle=", tiling.lowering->bundle, ',') : "",
      g.source.fold > 1 ? concat("fold=", g.source.fold, ',') : "",
      g.columns.positions() > 1 ? concat("cell=", axes(g.columns.cell), ',') : "",
      shift > 0 ? concat("shift=", shift, ',') : "",  //
      g.source.cp_async ? "async," : "", "box=", g.samples, 'x', axes(g.box),
      ",stage=", axes(g.part), 'x', g.source.planes * g.source.width, ",tile=", g.pipeline.rows(),
      'x', g.columns.count, ",teams=", tiling.resident_blocks, 'x', g.pipeline.consumers,
      g.pipeline.ping_pong ? "alternating" : "", '+', g.pipeline.producers, ",splits=", splits);
}

kernels::GemmArguments arguments_of(const Tiling& tiling, int64_t splits) {
  const Problem& problem = *tiling.problem;
  const Lowering& lowering = *tiling.lowering;
  return {.problem = device_problem(problem),
          .source = tensor_ref(problem, lowering.source()),
          .target = tensor_ref(problem, lowering.target()),
          .axes = {lowering.axes[0], lowering.axes[1], lowering.axes[2]},
          .bundle = lowering.bundle,
          .source_channels = lowering.source_channels / lowering.bundle,
          .target_channels = lowering.target_channels / lowering.bundle,
          .column_blocks = tiling.column_blocks(),
          .bundles = tiling.bundles(),
          .plane_blocks = tiling.plane_blocks(),
          .parts = {tiling.parts(0), tiling.parts(1), tiling.parts(2)},
          .k_tiles = tiling.k_tiles(),
          .boxes = {tiling.boxes(0), tiling.boxes(1), tiling.boxes(2)},
          .jobs = static_cast<int>(tiling.jobs()),
          .splits = static_cast<int>(splits)};
}

Launch packing(const Tiling& tiling, const kernels::GemmArguments& work) {
  const GemmConfig& g = tiling.gemm;
  const Layout& w = tiling.problem->w;
  const std::array strides{std::abs(w.spatial[kWidth]), std::abs(g.reversed ? w.outer : w.channel),
                           std::abs(g.reversed ? w.channel : w.outer)};
  kernels::GemmPacking shape{.reversed = g.reversed,
                             .part = {g.part[0], g.part[1], g.part[2]},
                             .planes = g.source.planes,
                             .width = g.source.width,
                             .fold = g.source.fold,
                             .columns = g.columns};
  kernels::GemmPackArguments arguments{.work = work, .target_channels = work.target_channels};
  for (int i = 0; i < 3; ++i) {
    arguments.dilations[i] = work.problem.axes[i].dilation;
    for (int other = 0; other < 3; ++other)
      shape.pace[i] += std::pair(strides.at(other), other) < std::pair(strides.at(i), i) ? 1 : 0;
  }
  const int64_t threads =
      tiling.blocks_per_split() * tiling.k_tiles() * g.columns.count * shape.taps() * shape.planes;
  return {.source = instantiate({"families/gemm_mma/pack.cuh", "pack_weights", "GemmPackArguments",
                                 tiling.problem->dtype, literal(shape)}),
          .blocks = std::max(ceil_div(threads, kWeightThreads), kFewestPackingBlocks),
          .threads = kWeightThreads,
          .arguments = as_bytes(arguments)};
}

Launch unpacking(const Tiling& tiling, const kernels::GemmArguments& work) {
  const GemmConfig& g = tiling.gemm;
  // A run lies in one block of columns.
  const int run = work.bundle == 1 || work.target_channels % kLongestRun == 0 ? kLongestRun : 1;
  const int64_t runs = ceil_div(work.target_channels, run);
  const int64_t all_runs = work.problem.weights() / work.target_channels * runs;
  const int lanes = split_k_lanes(all_runs, work.splits);
  const int rows = g.chunks() * g.source.width * g.source.fold;
  kernels::GemmUnpackArguments arguments{
      .work = work,
      .reversed = g.reversed,
      .taps_first = lanes == 1 && tiling.problem->w.channel != 1,
      .run = run,
      .lanes = lanes,
      .positions = g.columns.positions(),
      .rows = rows,
      .columns = g.columns.count,
      .split_size = int64_t{rows} * g.columns.count * tiling.blocks_per_split(),
      .taps = work.problem.taps(),
      .source_channels = work.source_channels,
      .runs = runs,
      .bundle = work.bundle,
      .planes = g.source.planes,
      .plane_width = g.source.width,
      .fold = g.source.fold,
      .column_channels = g.columns.channels};
  for (int a = 0; a < 3; ++a) {
    const auto& axis = work.problem.axes[a];
    arguments.axes[a] = {axis.kernel, axis.stride, g.columns.cell[a], g.part[a],
                         work.axes[a].dilation};
  }
  return {
      .source = instantiate({"families/gemm_mma/unpack.cuh", "unpack_gradient",
                             "GemmUnpackArguments", tiling.problem->dtype, "", 3 * kWeightThreads}),
      .blocks = ceil_div(all_runs, kWeightThreads / lanes),
      .threads = kWeightThreads,
      .shared_bytes =
          kernels::kResolverBytes + kLongestRun * kWeightThreads * sum_size(tiling.problem->dtype),
      .arguments = as_bytes(arguments),
      .waits_itself = true};
}

}  // namespace

Program program_of(const Tiling& tiling, int64_t splits) {
  const GemmConfig& g = tiling.gemm;
  const kernels::GemmArguments work = arguments_of(tiling, splits);
  const std::string worker = tiling.weight_pass() ? ", GemmWeightGrad" : ", GemmForward";
  const Launch product{
      .source = instantiate({"families/gemm_mma/kernel.cuh", "gemm", "GemmArguments",
                             tiling.problem->dtype, literal(g) + worker,
                             tiling.resident_blocks * g.pipeline.threads()}),
      .blocks = splits * tiling.blocks_per_split(),
      .threads = g.pipeline.threads(),
      .shared_bytes = g.shared_bytes(tiling.weight_pass()),
      .arguments = as_bytes(work),
      .waits_itself = !tiling.weight_pass()};
  return {.options = options_of(tiling, splits),
          .launches = tiling.weight_pass() ? std::vector{product, unpacking(tiling, work)}
                                           : std::vector{packing(tiling, work), product},
          .workspace_size = static_cast<std::size_t>(workspace_bytes(tiling, splits)),
          .tf32 = tiling.problem->dtype == DType::f32};
}

}  // namespace faltung::gpu::gemm
