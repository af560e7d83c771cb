// The programs of the forward and data passes: packing the weights, and then the product.
#include <algorithm>

#include "backends/gpu/codegen/wgmma_text.hpp"
#include "backends/gpu/families/gemm_planar/panels.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(ThreadAxis, cells, taps, cell_step, tap_step, period, start)
FALTUNG_LITERAL(PlanarConfig, reversed, pipeline, height, width, row_gap, columns, steps, source,
                taps_at_once, result_vector, accumulate, ragged, skips_parts)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;
using kernels::PlanarConfig;
using kernels::RowRoute;

/// With these, two blocks that pack fit a multiprocessor.
constexpr int kMostPackingThreads = 512;

kernels::PlanarArguments arguments_of(const Problem& problem, const ForwardSchedule& schedule) {
  const PlanarConfig& config = schedule.config;
  const Panels panels(problem, schedule);
  const Source source(problem);
  const int size = size_of(problem.dtype);
  const bool by_runs = config.source.route == RowRoute::runs;
  const Axis& depth = problem.axes[kDepth];
  Cut width = cut_of(problem, kWidth, config.width.cells, config.width.taps);
  width.parts.first -= (config.width.start - width.thread.start) / config.width.period;
  const int sign = config.reversed ? -1 : 1;
  return {.problem = device_problem(problem),
          .source = tensor_ref(problem, source_of(problem)),
          .target = tensor_ref(problem, target_of(problem)),
          .axes = {{depth.kernel, static_cast<int>(-sign * depth.pad),
                    depth.kernel > 1 ? static_cast<int>(sign * depth.dilation) : 0},
                   cut_of(problem, kHeight, config.height.cells, config.height.taps).parts,
                   width.parts},
          .depth_step = config.reversed ? 1 : static_cast<int>(depth.stride),
          .depth_period = period_of(problem, kDepth),
          .strip_tiles = panels.strip_tiles,
          .tile_rows = panels.tile_rows,
          .strips = panels.strips,
          .depth = target_extent(problem, kDepth),
          .tiles = static_cast<int>(panels.tiles),
          .panel_rows = panels.rows(),
          .panel_bytes = by_runs ? static_cast<int>(panels.pitch(source, size) * size) : 0,
          .window_bytes = by_runs ? static_cast<int>(panels.window(source) * size) : 0,
          .pitches = config.source.pitches,
          .parts = static_cast<int>(taps(problem) / config.height.taps / config.width.taps),
          .source_channels = static_cast<int>(source_channels(problem)),
          .target_channels = static_cast<int>(target_channels(problem)),
          .channel_blocks = static_cast<int>(channel_blocks(problem, config)),
          .column_blocks = column_blocks(problem, config),
          .groups = problem.groups,
          .splits = static_cast<int>(schedule.splits)};
}

Launch packing(const PlanarConfig& config, const Problem& problem,
               const kernels::PlanarArguments& product) {
  const kernels::PlanarPackArguments arguments{
      .problem = product.problem,
      .reversed = config.reversed,
      .height = problem.axes[kHeight].kernel,
      .width = problem.axes[kWidth].kernel,
      .taps = taps(problem),
      .part_height = config.height.taps,
      .part_width = config.width.taps,
      .columns = config.columns,
      .column_blocks = product.column_blocks,
      .groups = product.groups,
      .steps = config.steps,
      .parts = {product.axes[0].parts.value, product.axes[1].parts.value,
                product.axes[2].parts.value},
      .channel_blocks = product.channel_blocks,
      .chunks = static_cast<int>(packed_bytes(problem, config) / kChunkBytes)};
  const int64_t threads = round_up(ceil_div(arguments.chunks, kernels::kPackingBlocks), kWarp);
  return {.source = instantiate({"families/gemm_planar/pack.cuh", "planar_pack",
                                 "PlanarPackArguments", problem.dtype}),
          .blocks = kernels::kPackingBlocks,
          .threads = static_cast<int>(std::min<int64_t>(threads, kMostPackingThreads)),
          .arguments = as_bytes(arguments)};
}

}  // namespace

Program program_of(const Problem& problem, const ForwardSchedule& schedule) {
  const PlanarConfig& config = schedule.config;
  const kernels::PlanarArguments arguments = arguments_of(problem, schedule);
  Launch product{.source = instantiate({"families/gemm_planar/forward.cuh", "planar_forward",
                                        "__grid_constant__ PlanarArguments", problem.dtype,
                                        compiled_literal(config), config.pipeline.threads()}),
                 .blocks = schedule.splits * problem.groups * arguments.column_blocks.value,
                 .threads = config.pipeline.threads(),
                 .shared_bytes = config.shared_bytes(),
                 .arguments = as_bytes(arguments),
                 .waits_itself = true};
  product.source.text.insert(0, product_from_registers(problem.dtype, config.columns));
  const bool by_rows = config.source.route == RowRoute::rows;
  if (by_rows) product.mappings = {Source(problem).mapping(config.source)};
  return {.options = concat(
              "cells=", config.height.cells, 'x', config.width.cells,
              by_rows ? concat(",strip=", schedule.strip_tiles * config.width.cells) : ",runs",
              ",part=", config.height.taps, 'x', config.width.taps, 'x', config.source.channels,
              ",tile=", config.pipeline.rows(), 'x', config.columns),
          .cost = schedule.seconds,
          .estimate = estimate_of<Costs>(schedule.counts),
          .launches = {packing(config, problem, arguments), product},
          .workspace_size =
              static_cast<std::size_t>(kernels::kPackingBlocks + packed_bytes(problem, config)),
          .tf32 = problem.dtype == DType::f32};
}

}  // namespace faltung::gpu::planar
