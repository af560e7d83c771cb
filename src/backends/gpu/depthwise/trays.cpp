#include "backends/gpu/depthwise/trays.hpp"

#include <algorithm>
#include <set>

#include "backends/gpu/shares.hpp"
#include "backends/gpu/walk.hpp"

namespace faltung::gpu::depthwise {
namespace {

using kernels::Bands;
using kernels::kChunkColumns;
using kernels::kMatrixRows;
using kernels::Tray;

/// Limits that keep a warp's operands and sums in registers.
constexpr int kMostChunks = 12;
constexpr int kMostWindow = 40;
constexpr int kMostBlocksOfSums = 24;
constexpr int kMostWarps = 16;
/// Elements of one channel in a block's two trays.
constexpr int64_t kMostElements = 32 << 10;

bool is_channels_last(const Problem& problem, Operand operand) {
  const Layout& layout = member(problem, operand);
  return layout.channel == 1 && std::abs(layout.spatial[kWidth]) > 1;
}

class Enumeration {
 public:
  Enumeration(const Problem& problem, const std::function<void(const Bands&)>& visit)
      : problem_(problem),
        source_(view(problem, source_of(problem))),
        target_(view(problem, target_of(problem))),
        visit_(visit) {
    const kernels::Stencil stencil = untiled(problem);
    bands_.reversed = stencil.reversed;
    bands_.accumulate = problem.accumulate && problem.pass != Pass::weight;
    for (int a = 0; a < 3; ++a) {
      bands_.axes[a] = {stencil.axes[a].kernel, stencil.axes[a].dilation, stencil.axes[a].pad};
    }
  }

  void widths() {
    const int64_t chunks = ceil_div(target_.sizes[4], kChunkColumns);
    const int64_t source_chunks = ceil_div(source_.sizes[4], kChunkColumns);
    if (chunks <= kMostChunks && source_chunks <= kMostWindow) {
      bands_.chunks = static_cast<int>(chunks);
      set_width(false, chunks, source_chunks);
      return;
    }
    // Segments of an odd number of chunks lie in different banks.
    for (const int length : {3, 5, 7, 9}) {
      bands_.chunks = length;
      bands_.axes[kWidth].haloed = true;
      const int64_t segments = ceil_div(chunks, length);
      const bool sequence = spatial_rank(problem_) == 1;
      for (const int count :
           sequence ? shares_of(segments, {16, 32, 64, 128}) : shares_of(segments, {1, 2})) {
        set_width(true, int64_t{count} * length, int64_t{count} * length + bands_.offsets() - 1);
      }
    }
  }

 private:
  void set_width(bool haloed, int64_t target_chunks, int64_t source_chunks) {
    bands_.axes[kWidth].haloed = haloed;
    for (const auto& [tray, chunks] :
         {std::pair(&bands_.target, target_chunks), std::pair(&bands_.source, source_chunks)}) {
      tray->extent[kWidth] = static_cast<int>(chunks * kChunkColumns);
      tray->pitch = static_cast<int>((chunks | 1) * kChunkColumns);
    }
    if (bands_.offsets() < 1 || bands_.window() > kMostWindow) return;
    for (const int height : shares_of(target_.sizes[3], {8, 16, 32, 48, 64, 96})) {
      for (const int depth : shares_of(target_.sizes[2], {1, 2, 4, 8, 16})) {
        set_extent(kHeight, height);
        set_extent(kDepth, depth);
        const bool whole = height == target_.sizes[3] && depth == target_.sizes[2];
        for (const int samples : shares_of(whole ? problem_.batch : 1, {1, 2, 4, 8, 16})) {
          bands_.source.samples = bands_.target.samples = samples;
          channels();
        }
      }
    }
  }

  void set_extent(int a, int extent) {
    kernels::BandAxis& axis = bands_.axes[a];
    axis.haloed = extent < target_.sizes.at(2 + a);
    const int64_t reach = extent + int64_t{axis.kernel - 1} * axis.dilation;
    bands_.target.extent[a] = extent;
    bands_.source.extent[a] = static_cast<int>(axis.haloed ? reach : source_.sizes.at(2 + a));
  }

  void channels() {
    double elements = 0;
    for (const Tray& tray : {bands_.source, bands_.target}) {
      elements += 1.0 * tray.samples * tray.extent[0] * tray.extent[1] * tray.pitch;
    }
    if (elements > kMostElements) return;
    const bool last =
        is_channels_last(problem_, Operand::x) || is_channels_last(problem_, Operand::y);
    std::set<int> counts;
    for (const int count : last ? std::vector{4, 8, 16} : std::vector{1, 2, 4, 8}) {
      counts.insert(static_cast<int>(std::min<int64_t>(count, problem_.groups)));
    }
    for (const int count : counts) {
      set_units(bands_.source, source_of(problem_), count);
      set_units(bands_.target, target_of(problem_), count);
      if (problem_.pass == Pass::weight) {
        gradient_warps();
      } else {
        correlator_warps();
      }
    }
  }

  void set_units(Tray& tray, Operand operand, int channels) const {
    const Layout& layout = member(problem_, operand);
    const int64_t outer_strides = layout.outer | layout.spatial[kDepth] | layout.spatial[kHeight];
    const int most = layout.alignment / 2;
    tray.channels = channels;
    tray.channels_last = is_channels_last(problem_, operand);
    if (tray.channels_last) {
      tray.unit_columns = 2;
      tray.unit_channels = dividing_power_of_two(
          outer_strides | layout.spatial[kWidth] | problem_.groups | channels, most);
    } else {
      tray.unit_columns = dividing_power_of_two(
          outer_strides | layout.channel | view(problem_, operand).sizes[4], most);
      tray.unit_channels = dividing_power_of_two(channels, kChunkColumns / tray.unit_columns);
    }
  }

  /// Calls `visit_` with each useful number of warps for `tiles` tiles.
  void tile_warps(int64_t tiles) {
    for (const int rounds : shares_of(tiles, {1, 2, 3, 4, 8, 64})) {
      bands_.tile_warps = static_cast<int>(ceil_div(tiles, rounds));
      if (bands_.threads() <= 32 * kMostWarps) visit_(bands_);
    }
  }

  void correlator_warps() {
    const int64_t matrices = ceil_div(bands_.matrix_rows(), kMatrixRows);
    for (const int together : shares_of(matrices, {1, 2, 4})) {
      bands_.matrices = together;
      bands_.pairs = bands_.filter_rows();
      if (together * bands_.chunks <= 16) tile_warps(ceil_div(matrices, together));
    }
  }

  void gradient_warps() {
    const int64_t pairs = ceil_div(bands_.filter_rows(), 2);
    const int most = std::max(kMostBlocksOfSums / bands_.offsets(), 1);
    for (const int together : shares_of(pairs, {most, (2 * most + 2) / 3, (most + 2) / 3, 2})) {
      bands_.pairs = together;
      bands_.tap_warps =
          *shares_of(ceil_div(pairs, together), {kMostWarps / bands_.target.channels}).begin();
      tile_warps(ceil_div(bands_.matrix_rows(), kMatrixRows));
    }
  }

  const Problem& problem_;
  View source_;
  View target_;
  const std::function<void(const Bands&)>& visit_;
  Bands bands_;
};

}  // namespace

bool fills_trays(const Problem& problem, Operand operand) {
  const bool one_column = view(problem, operand).sizes[4] == 1;
  return is_channels_last(problem, operand) || one_column ||
         member(problem, operand).spatial[kWidth] == 1;
}

void for_each_bands(const Problem& problem, const std::function<void(const Bands&)>& visit) {
  Enumeration(problem, visit).widths();
}

}  // namespace faltung::gpu::depthwise
