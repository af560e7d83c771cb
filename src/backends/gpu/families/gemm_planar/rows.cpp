#include "backends/gpu/families/gemm_planar/rows.hpp"

#include <algorithm>

#include "backends/gpu/codegen/mapping.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;
using kernels::RowRoute;
using kernels::RowTile;

/// With fewer, nearly all of each product is wasted.
constexpr int kFewestChannels = 8;
constexpr int kLongestStride = 8;
constexpr int64_t kMostElements = 1 << 17;
/// Asynchronous copies move at least so many bytes.
constexpr int kShortestCopy = 4;
constexpr int kCacheRoom = 32 << 10;

int64_t odd_multiple(int64_t least, int of) { return (ceil_div(least, of) | 1) * of; }

}  // namespace

std::string refusal(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take f64";
  if (std::max(problem.in_channels, problem.out_channels) < kFewestChannels ||
      (problem.groups > 1 && std::min(problem.in_channels, problem.out_channels) < kFewestChannels))
    return "it needs 8 channels on one side, and with groups on both";
  for (const Operand operand : {Operand::x, Operand::y}) {
    const View shape = view(problem, operand);
    if (shape.strides[4] != 1 && shape.sizes[4] > 1) return "x and y must be channels-first";
    if (std::abs(shape.strides[1]) > kMaxCount || shape.sizes[1] > kMaxCount ||
        shape.elements() / shape.sizes[1] > kMaxCount) {
      return "it counts channels, positions and the stride between channels up to 2^28";
    }
  }
  if (view(problem, Operand::w).elements() > kMaxCount) return "it counts weights up to 2^28";
  for (const Axis& axis : problem.axes) {
    if (axis.stride > kLongestStride) return "it takes strides up to 8";
    if (std::max({span(axis), std::abs(axis.pad), axis.out * axis.stride}) > kMaxCount)
      return "it counts a window and its padding up to 2^28";
  }
  return {};
}

int vector_of(const Problem& problem, Operand operand) {
  const auto [sizes, strides] = view(problem, operand);
  return dividing_power_of_two(
      strides[0] | strides[1] | strides[2] | strides[3] | sizes[4],
      std::min(member(problem, operand).alignment, kChunkBytes) / size_of(problem.dtype));
}

Source::Source(const Problem& problem)
    : element_bytes_(size_of(problem.dtype)),
      vector_(vector_of(problem, source_of(problem))),
      group_channels_(problem.pass == Pass::data ? problem.out_channels : problem.in_channels),
      is_grouped_(problem.groups > 1),
      width_(view(problem, source_of(problem)).sizes[4]),
      mapping_(mapping_of(problem, source_of(problem), Channels::first)) {}

std::optional<RowTile> Source::tile_for(const RowDemand& demand) const {
  RowTile tile{.vector = dividing_power_of_two(demand.starts, vector_),
               .channels = demand.channels,
               .access_bytes = demand.access_bytes};
  const int64_t width =
      round_up(floor_mod(demand.first, tile.vector) + demand.columns, tile.vector);
  if (std::max(width, demand.rows) > kMostElements ||
      width * demand.rows * demand.channels > kMostElements) {
    return {};
  }
  tile.rows = static_cast<int>(demand.rows);
  tile.width = static_cast<int>(width);
  const int vector_bytes = tile.vector * element_bytes_;
  const auto pitch = static_cast<int>(odd_multiple(width * element_bytes_, demand.run_bytes));
  const bool keeps_to_group = !is_grouped_ || group_channels_ % demand.channels == 0;
  if (mapping_ && vector_bytes == kChunkBytes && (keeps_to_group || demand.may_pass_group) &&
      pitch <= TensorMapping::kLongestBox * element_bytes_) {
    tile.width = pitch / element_bytes_;
    tile.channel_pitch = pitch;
    tile.row_pitch = pitch * tile.channels;
    return tile;
  }
  tile.route = vector_bytes < kShortestCopy ? RowRoute::registers : RowRoute::copies;
  tile.row_pitch = static_cast<int>(round_up(width * element_bytes_, demand.access_bytes));
  tile.channel_pitch = static_cast<int>(odd_multiple(demand.rows * tile.row_pitch, demand.run_bytes));
  return tile;
}

TensorMapping Source::mapping(const RowTile& tile) const {
  TensorMapping mapped = mapping_.value();
  mapped.box = {static_cast<std::uint32_t>(tile.width), 1, 1,
                static_cast<std::uint32_t>(tile.channels), 1};
  mapped.swizzled = false;
  mapped.rounds_to_tf32 = true;
  return mapped;
}

void Source::count(double times, const RowTile& tile, int held_words, Counts& counts) const {
  const double lines = times * tile.rows * tile.channels;
  const double inside = 1.0 * group_channels_ / round_up(group_channels_, tile.channels);
  const double line_bytes = std::min<double>(tile.width, width_) * element_bytes_;
  counts.cached_bytes += inside * lines * (line_bytes + kSectorBytes / 2.0);
  counts.filled_bytes += lines * tile.width * element_bytes_;
  if (tile.route == RowRoute::tma) {
    counts.copied_boxes += times * tile.rows;
    counts.copied_lines += lines * ceil_div(tile.channel_pitch, kCacheLineBytes);
    return;
  }
  const int64_t rounds = ceil_div(tile.moves(), kernels::kWarpgroupThreads);
  counts.rounds += times * rounds;
  const double requests = times * tile.moves() * tile.channels_at_once() / kWarp;
  if (tile.route == RowRoute::copies) {
    counts.copies += requests;
  } else {
    counts.moves += requests;
    counts.trips += times * ceil_div(rounds, held_words / tile.channels_at_once());
  }
}

kernels::PipelineConfig pipeline_for(int consumers, RowRoute route) {
  // A block starts with at most 255 registers for each thread of two warpgroups, 168 of three, and
  // 128 of four.
  const int all = consumers == 2 ? 3 * 168 : 4 * 128;
  const int wanted = route == RowRoute::tma ? 32 : route == RowRoute::copies ? 56 : 104;
  const int each = (all - wanted) / consumers / 8 * 8;
  return {.wgmma = true,
          .consumers = consumers,
          .held_words = 64,
          .consumer_registers = consumers > 1 ? each : 0,
          .producer_registers = consumers > 1 ? all - consumers * each : 0};
}

int consumer_registers(const kernels::PipelineConfig& pipeline) {
  return pipeline.consumers > 1 ? pipeline.consumer_registers : 248;
}

int shared_room(const RowTile& tile, int element_bytes, const Hardware& hardware) {
  return hardware.shared_bytes - (tile.vector * element_bytes < kChunkBytes ? kCacheRoom : 0);
}

}  // namespace faltung::gpu::planar
