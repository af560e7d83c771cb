#include "backends/gpu/families/gemm_mma/access.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/gpu/codegen/fusion.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::GemmConfig;
using kernels::SmemAxis;
using kernels::SmemTile;

/// The chunks that cover all banks.
constexpr int kBankChunks = 8;
/// More would need too many registers.
constexpr int kMaxChunksInUnit = 4;
/// By how much a row may grow so that its ends are aligned.
constexpr double kMaxWidening = 1.25;

/// Holds what `cells` windows, a period apart, reach.
SmemAxis covering(int cells, int period, int reach) {
  return {
      .extent = cells + (reach - 1) / period, .period = period, .phases = std::min(period, reach)};
}

int reach_of(const GemmConfig& gemm, int a) { return (gemm.part[a] - 1) * gemm.dilation[a] + 1; }

/// Tries to read the source's rows in aligned runs of `vector` columns.
bool align_source_rows(Tiling& tiling, int vector) {
  GemmConfig& gemm = tiling.gemm;
  const LoweredAxis& width = tiling.lowering->axes[kWidth];
  const int fold = gemm.source.fold;
  const auto early = static_cast<int>(floor_mod(-width.pad, vector));
  const int box_step = tiling.boxes(kWidth) > 1 ? gemm.box[kWidth] * width.step : 0;
  const int part_step =
      tiling.parts(kWidth) > 1 ? gemm.part[kWidth] * gemm.dilation[kWidth] * fold : 0;
  if (early % fold != 0 || (box_step | part_step) % vector != 0 ||
      !allows_runs(tiling.problem->axes[kWidth], vector)) {
    return false;
  }

  SmemAxis axis =
      covering(gemm.box[kWidth], width.step / fold, reach_of(gemm, kWidth) + early / fold);
  if (axis.phases < axis.period && ((axis.phases * fold) | width.step) % vector != 0) return false;
  while (axis.held() * fold % vector != 0) ++axis.extent;
  if (axis.extent > kMaxWidening * gemm.source.axes[kWidth].extent) return false;

  gemm.source.axes[kWidth] = axis;
  gemm.source.vector = vector;
  gemm.lead = early / fold;
  return true;
}

/// Spreads the chunks that neighbouring threads write over the banks.
void skew_planes(SmemTile& tile, int least_pitch) {
  const int run = std::max(tile.unit_columns() / tile.fold / tile.axes[kWidth].phases, 1);
  tile.plane_lanes = tile.channels_last ? tile.planes : std::gcd(tile.planes, run);
  const int skew =
      tile.channels_last && kBankChunks % tile.planes == 0 ? kBankChunks / tile.planes : 1;
  tile.pitch = least_pitch + static_cast<int>(floor_mod(skew - least_pitch, kBankChunks));
}

}  // namespace

AccessWidth AccessWidth::of(const Problem& problem, Operand operand, int channels) {
  const Layout& layout = member(problem, operand);
  const View shape = view(problem, operand);
  const int most = layout.alignment / size_of(problem.dtype);
  const int64_t rows = layout.outer | layout.spatial[kDepth] | layout.spatial[kHeight];
  if (layout.channel == 1) {
    return {true,
            dividing_power_of_two(rows | layout.spatial[kWidth] | shape.sizes[1] | channels, most)};
  }
  if (layout.spatial[kWidth] != 1) return {};
  return {false, dividing_power_of_two(rows | layout.channel | shape.sizes[4], most)};
}

void lay_out_source(Tiling& tiling, const AccessWidth& access) {
  GemmConfig& gemm = tiling.gemm;
  SmemTile& tile = gemm.source;
  tile.samples = gemm.samples;
  for (int a = 0; a < 3; ++a) {
    const int period = tiling.lowering->axes.at(a).step / (a == kWidth ? tile.fold : 1);
    tile.axes[a] = covering(gemm.box[a], period, reach_of(gemm, a));
  }
  gemm.lead = 0;
  tile.channels_last = access.channels_last;
  tile.vector = access.channels_last ? std::min(access.vector, tile.width) : 1;
  if (!access.channels_last) {
    int vector = std::min(access.vector, kMaxChunksInUnit * tile.fold);
    while (vector > 1 && !align_source_rows(tiling, vector)) vector /= 2;
  }
  skew_planes(tile, tile.places());
  if (tile.cp_async) tile.pitch = tile.planes | 1;

  // The weight pass reads wide elements from four places of two planes at once.
  if (tiling.weight_pass() && tiling.problem->dtype == DType::f32) {
    tile.pitch = tile.places() + static_cast<int>(floor_mod(4 - tile.places(), kBankChunks));
    tile.plane_lanes = std::gcd(tile.plane_lanes, 2);
  }
}

void lay_out_target(Tiling& tiling, const AccessWidth& access) {
  GemmConfig& gemm = tiling.gemm;
  const LoweredAxis& width = tiling.lowering->axes[kWidth];
  SmemTile& tile = gemm.target;
  tile = {.samples = gemm.samples,
          .width = chunk_size(tiling.problem->dtype),
          .along_places = tiling.problem->dtype == DType::f32,
          .channels_last = access.channels_last,
          .vector = access.vector};
  tile.planes = gemm.columns.channels / tile.width;
  for (int a = 0; a < 3; ++a) {
    tile.axes[a] = covering(gemm.box[a], gemm.columns.cell[a], gemm.columns.cell[a]);
  }
  if (!access.channels_last) {
    tile.vector = dividing_power_of_two(access.vector | width.shift | tile.axes[kWidth].held(),
                                        kMaxChunksInUnit);
  }
  skew_planes(tile, tiling.steps() * 2 * tile.width);
  if (tile.along_places) {
    tile.pitch = gemm.columns.count + 1;
    tile.plane_lanes = access.channels_last ? 2 : 1;
  }
}

void plan_stores(Tiling& tiling, const AccessWidth& access) {
  GemmConfig& gemm = tiling.gemm;
  kernels::Columns& columns = gemm.columns;
  const int along_cell = columns.cell[kWidth] | tiling.lowering->axes[kWidth].shift;
  columns.channels_last = access.channels_last;
  columns.run = dividing_power_of_two(
      (access.channels_last ? columns.channels : along_cell) | (columns.count / 4), access.vector);
  gemm.paired = !access.channels_last && gemm.period[kWidth] == 1 && access.vector > 1 &&
                gemm.box[kWidth] % 2 == 0;
}

bool is_compact(const Tiling& tiling) {
  const GemmConfig& gemm = tiling.gemm;
  const Layout& source = member(*tiling.problem, tiling.lowering->source());
  const Layout& target = member(*tiling.problem, tiling.lowering->target());
  double reach = 0;
  const auto add = [&](double count, int64_t stride) {
    reach += count * std::abs(static_cast<double>(stride));
  };
  add(gemm.samples - 1, source.outer);
  add(gemm.samples - 1, target.outer);
  if (gemm.source.far_channels) {
    add(1, std::max(std::abs(source.channel), std::abs(target.channel)));
  } else {
    add(gemm.source.planes * gemm.source.width, source.channel);
    add(gemm.columns.channels, target.channel);
  }
  for (int a = 0; a < 3; ++a) {
    const SmemAxis& axis = gemm.source.axes[a];
    add(1.0 * axis.extent * axis.period * (a == kWidth ? gemm.source.fold : 1) - 1,
        source.spatial.at(a));
    // A border may repeat any part of its axis.
    const Axis& whole = tiling.problem->axes.at(a);
    if (whole.padding_mode != PaddingMode::zeros)
      add(static_cast<double>(whole.in), source.spatial.at(a));
    add(gemm.box[a] * gemm.period[a] - 1, target.spatial.at(a));
  }
  return reach * size_of(tiling.problem->dtype) < std::numeric_limits<int>::max();
}

}  // namespace faltung::gpu::gemm
