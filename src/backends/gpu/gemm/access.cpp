#include "backends/gpu/gemm/access.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/gpu/walk.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::Gemm;
using kernels::Panel;
using kernels::PanelAxis;

/// The chunks that cover all banks.
constexpr int kBankChunks = 8;
/// More would need too many registers.
constexpr int kMostChunksInUnit = 4;
/// By how much a row may grow so that its ends are aligned.
constexpr double kMostWidening = 1.25;

/// Holds what `cells` windows, a period apart, reach.
PanelAxis covering(int cells, int period, int reach) {
  return {
      .extent = cells + (reach - 1) / period, .period = period, .phases = std::min(period, reach)};
}

int reach_of(const Gemm& gemm, int a) { return (gemm.part[a] - 1) * gemm.dilation[a] + 1; }

/// Tries to read the source's rows in aligned runs of `vector` columns.
bool align_source_rows(Tiling& tiling, int vector) {
  Gemm& gemm = tiling.gemm;
  const LoweredAxis& width = tiling.lowering->axes[kWidth];
  const int fold = gemm.source.fold;
  const auto early = static_cast<int>(floor_mod(-width.pad, vector));
  const int box_step = tiling.boxes(kWidth) > 1 ? gemm.box[kWidth] * width.step : 0;
  const int part_step =
      tiling.parts(kWidth) > 1 ? gemm.part[kWidth] * gemm.dilation[kWidth] * fold : 0;
  if (early % fold != 0 || (box_step | part_step) % vector != 0) return false;

  PanelAxis axis =
      covering(gemm.box[kWidth], width.step / fold, reach_of(gemm, kWidth) + early / fold);
  if (axis.phases < axis.period && ((axis.phases * fold) | width.step) % vector != 0) return false;
  while (axis.held() * fold % vector != 0) ++axis.extent;
  if (axis.extent > kMostWidening * gemm.source.axes[kWidth].extent) return false;

  gemm.source.axes[kWidth] = axis;
  gemm.source.vector = vector;
  gemm.lead = early / fold;
  return true;
}

/// Spreads the chunks that neighbouring threads write over the banks.
void skew_planes(Panel& panel, int least_pitch) {
  const int run = std::max(panel.unit_columns() / panel.fold / panel.axes[kWidth].phases, 1);
  panel.plane_lanes = panel.channels_last ? panel.planes : std::gcd(panel.planes, run);
  const int skew =
      panel.channels_last && kBankChunks % panel.planes == 0 ? kBankChunks / panel.planes : 1;
  panel.pitch = least_pitch + static_cast<int>(floor_mod(skew - least_pitch, kBankChunks));
}

}  // namespace

Grain Grain::of(const Problem& problem, Operand operand, int channels) {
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

void lay_out_source(Tiling& tiling, const Grain& grain) {
  Gemm& gemm = tiling.gemm;
  Panel& panel = gemm.source;
  panel.samples = gemm.samples;
  for (int a = 0; a < 3; ++a) {
    const int period = tiling.lowering->axes.at(a).step / (a == kWidth ? panel.fold : 1);
    panel.axes[a] = covering(gemm.box[a], period, reach_of(gemm, a));
  }
  gemm.lead = 0;
  panel.channels_last = grain.channels_last;
  panel.vector = grain.channels_last ? std::min(grain.vector, panel.width) : 1;
  if (!grain.channels_last) {
    int vector = std::min(grain.vector, kMostChunksInUnit * panel.fold);
    while (vector > 1 && !align_source_rows(tiling, vector)) vector /= 2;
  }
  skew_planes(panel, panel.places());
  if (panel.verbatim) panel.pitch = panel.planes | 1;

  // The weight pass reads wide elements from four places of two planes at once.
  if (tiling.weight_pass() && tiling.problem->dtype == DType::f32) {
    panel.pitch = panel.places() + static_cast<int>(floor_mod(4 - panel.places(), kBankChunks));
    panel.plane_lanes = std::gcd(panel.plane_lanes, 2);
  }
}

void lay_out_target(Tiling& tiling, const Grain& grain) {
  Gemm& gemm = tiling.gemm;
  const LoweredAxis& width = tiling.lowering->axes[kWidth];
  Panel& panel = gemm.target;
  panel = {.samples = gemm.samples,
           .width = chunk_size(tiling.problem->dtype),
           .along_places = tiling.problem->dtype == DType::f32,
           .channels_last = grain.channels_last,
           .vector = grain.vector};
  panel.planes = gemm.columns.channels / panel.width;
  for (int a = 0; a < 3; ++a) {
    panel.axes[a] = covering(gemm.box[a], gemm.columns.cell[a], gemm.columns.cell[a]);
  }
  if (!grain.channels_last) {
    panel.vector = dividing_power_of_two(grain.vector | width.shift | panel.axes[kWidth].held(),
                                         kMostChunksInUnit);
  }
  skew_planes(panel, tiling.steps() * 2 * panel.width);
  if (panel.along_places) {
    panel.pitch = gemm.columns.count + 1;
    panel.plane_lanes = grain.channels_last ? 2 : 1;
  }
}

void plan_stores(Tiling& tiling, const Grain& grain) {
  Gemm& gemm = tiling.gemm;
  kernels::Columns& columns = gemm.columns;
  const int along_cell = columns.cell[kWidth] | tiling.lowering->axes[kWidth].shift;
  columns.channels_last = grain.channels_last;
  columns.run = dividing_power_of_two(
      (grain.channels_last ? columns.channels : along_cell) | (columns.count / 4), grain.vector);
  gemm.paired = !grain.channels_last && gemm.period[kWidth] == 1 && grain.vector > 1 &&
                gemm.box[kWidth] % 2 == 0;
}

bool is_compact(const Tiling& tiling) {
  const Gemm& gemm = tiling.gemm;
  const Layout& source = member(*tiling.problem, tiling.lowering->source());
  const Layout& target = member(*tiling.problem, tiling.lowering->target());
  double reach = 0;
  const auto add = [&](double count, int64_t stride) {
    reach += count * std::abs(static_cast<double>(stride));
  };
  add(gemm.samples - 1, source.outer);
  add(gemm.samples - 1, target.outer);
  add(gemm.source.planes * gemm.source.width, source.channel);
  add(gemm.columns.channels, target.channel);
  for (int a = 0; a < 3; ++a) {
    const PanelAxis& axis = gemm.source.axes[a];
    add(1.0 * axis.extent * axis.period * (a == kWidth ? gemm.source.fold : 1) - 1,
        source.spatial.at(a));
    add(gemm.box[a] * gemm.period[a] - 1, target.spatial.at(a));
  }
  return reach * size_of(tiling.problem->dtype) < std::numeric_limits<int>::max();
}

}  // namespace faltung::gpu::gemm
