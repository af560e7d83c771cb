#include "backends/gpu/families/depthwise_toeplitz/tilings.hpp"

#include <algorithm>
#include <set>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/model/even_sizes.hpp"

namespace faltung::gpu::toeplitz {
namespace {

using kernels::kChunkColumns;
using kernels::kMatrixRows;
using kernels::SmemPlanes;
using kernels::ToeplitzConfig;

/// Limits that keep a warp's operands and sums in registers.
constexpr int kMaxChunks = 12;
constexpr int kMaxWindow = 40;
constexpr int kMaxBlocksOfSums = 24;
constexpr int kMaxWarps = 16;
/// Elements of one channel in a block's two boxes.
constexpr int64_t kMaxElements = 32 << 10;

bool is_channels_last(const Problem& problem, Operand operand) {
  const Layout& layout = member(problem, operand);
  return layout.channel == 1 && std::abs(layout.spatial[kWidth]) > 1;
}

class Enumeration {
 public:
  Enumeration(const Problem& problem, const Recipe& wanted,
              const std::function<void(const ToeplitzConfig&)>& visit)
      : problem_(problem),
        source_(view(problem, source_of(problem))),
        target_(view(problem, target_of(problem))),
        wanted_(wanted),
        visit_(visit) {
    config_.reversed = problem.pass == Pass::data;
    config_.accumulate = problem.accumulate && problem.pass != Pass::weight;
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = problem.axes.at(a);
      const int64_t pad = config_.reversed ? span(axis) - 1 - axis.pad : axis.pad;
      config_.axes[a] = {static_cast<int>(axis.kernel), static_cast<int>(axis.dilation),
                         static_cast<int>(pad)};
    }
  }

  void widths() {
    const int64_t chunks = ceil_div(target_.sizes[4], kChunkColumns);
    const int64_t source_chunks = ceil_div(source_.sizes[4], kChunkColumns);
    if (chunks <= kMaxChunks && source_chunks <= kMaxWindow) {
      config_.chunks = static_cast<int>(chunks);
      const bool haloed = config_.axes[kWidth].haloed = has_border(kWidth);
      set_width(haloed, chunks, haloed ? chunks + config_.offsets() - 1 : source_chunks);
      return;
    }
    // Segments of an odd number of chunks lie in different banks.
    for (const int length : {3, 5, 7, 9}) {
      config_.chunks = length;
      config_.axes[kWidth].haloed = true;
      const int64_t segments = ceil_div(chunks, length);
      const bool sequence = spatial_rank(problem_) == 1;
      for (const int count :
           sequence ? even_sizes(segments, {16, 32, 64, 128}) : even_sizes(segments, {1, 2})) {
        set_width(true, int64_t{count} * length, int64_t{count} * length + config_.offsets() - 1);
      }
    }
  }

 private:
  [[nodiscard]] bool has_border(int a) const {
    return problem_.axes.at(a).padding_mode != PaddingMode::zeros;
  }

  void set_width(bool haloed, int64_t target_chunks, int64_t source_chunks) {
    config_.axes[kWidth].haloed = haloed;
    for (const auto& [planes, chunks] :
         {std::pair(&config_.target, target_chunks), std::pair(&config_.source, source_chunks)}) {
      planes->extent[kWidth] = static_cast<int>(chunks * kChunkColumns);
      planes->pitch = static_cast<int>((chunks | 1) * kChunkColumns);
    }
    if (config_.offsets() < 1 || config_.window() > kMaxWindow) return;
    for (const int height : even_sizes(target_.sizes[3], {8, 16, 32, 48, 64, 96})) {
      for (const int depth : even_sizes(target_.sizes[2], {1, 2, 4, 8, 16})) {
        set_extent(kHeight, height);
        set_extent(kDepth, depth);
        const bool whole = height == target_.sizes[3] && depth == target_.sizes[2];
        for (const int samples : even_sizes(whole ? problem_.batch : 1, {1, 2, 4, 8, 16})) {
          config_.source.samples = config_.target.samples = samples;
          channels();
        }
      }
    }
  }

  void set_extent(int a, int extent) {
    kernels::ToeplitzAxis& axis = config_.axes[a];
    axis.haloed = extent < target_.sizes.at(2 + a) || has_border(a);
    const int64_t reach = extent + int64_t{axis.kernel - 1} * axis.dilation;
    config_.target.extent[a] = extent;
    config_.source.extent[a] = static_cast<int>(axis.haloed ? reach : source_.sizes.at(2 + a));
  }

  void channels() {
    const SmemPlanes& box = config_.target;
    const int rank = spatial_rank(problem_);
    for (int i = 0; i <= rank; ++i) {
      if (!wanted_.allows("box", i < rank ? box.extent[kWidth - i] : box.samples, i)) return;
    }
    double elements = 0;
    for (const SmemPlanes& planes : {config_.source, config_.target}) {
      elements += 1.0 * planes.samples * planes.extent[0] * planes.extent[1] * planes.pitch;
    }
    if (elements > kMaxElements) return;
    const bool last =
        is_channels_last(problem_, Operand::x) || is_channels_last(problem_, Operand::y);
    std::set<int> counts;
    for (const int count : last ? std::vector{4, 8, 16} : std::vector{1, 2, 4, 8}) {
      counts.insert(static_cast<int>(std::min<int64_t>(count, problem_.groups)));
    }
    for (const int count : counts) {
      if (!wanted_.allows("warps", count, 2) || !wanted_.allows("tile", config_.chunks)) continue;
      set_units(config_.source, source_of(problem_), count);
      set_units(config_.target, target_of(problem_), count);
      if (problem_.pass == Pass::weight) {
        weight_grad_warps();
      } else {
        forward_warps();
      }
    }
  }

  void set_units(SmemPlanes& planes, Operand operand, int channels) const {
    const Layout& layout = member(problem_, operand);
    const int64_t outer_strides = layout.outer | layout.spatial[kDepth] | layout.spatial[kHeight];
    const int most = layout.alignment / 2;
    planes.channels = channels;
    planes.channels_last = is_channels_last(problem_, operand);
    if (planes.channels_last) {
      planes.unit_columns = 2;
      planes.unit_channels = dividing_power_of_two(
          outer_strides | layout.spatial[kWidth] | problem_.groups | channels, most);
    } else {
      planes.unit_columns = dividing_power_of_two(
          outer_strides | layout.channel | view(problem_, operand).sizes[4], most);
      if (operand == source_of(problem_) &&
          !allows_runs(problem_.axes[kWidth], planes.unit_columns))
        planes.unit_columns = 1;
      planes.unit_channels = dividing_power_of_two(channels, kChunkColumns / planes.unit_columns);
    }
  }

  /// Calls `visit_` with each useful number of warps for `tiles` tiles.
  void tile_warps(int64_t tiles) {
    for (const int rounds : even_sizes(tiles, {1, 2, 3, 4, 8, 64})) {
      config_.tile_warps = static_cast<int>(ceil_div(tiles, rounds));
      if (config_.threads() <= 32 * kMaxWarps) visit_(config_);
    }
  }

  void forward_warps() {
    const int64_t matrices = ceil_div(config_.matrix_rows(), kMatrixRows);
    for (const int together : even_sizes(matrices, {1, 2, 4})) {
      config_.matrices = together;
      config_.pairs = config_.filter_rows();
      if (together * config_.chunks <= 16) tile_warps(ceil_div(matrices, together));
    }
  }

  void weight_grad_warps() {
    const int64_t pairs = ceil_div(config_.filter_rows(), 2);
    const int most = std::max(kMaxBlocksOfSums / config_.offsets(), 1);
    for (const int together : even_sizes(pairs, {most, (2 * most + 2) / 3, (most + 2) / 3, 2})) {
      config_.pairs = together;
      config_.tap_warps =
          *even_sizes(ceil_div(pairs, together), {kMaxWarps / config_.target.channels}).begin();
      tile_warps(ceil_div(config_.matrix_rows(), kMatrixRows));
    }
  }

  const Problem& problem_;
  View source_;
  View target_;
  const Recipe& wanted_;
  const std::function<void(const ToeplitzConfig&)>& visit_;
  ToeplitzConfig config_;
};

}  // namespace

bool can_load_planes(const Problem& problem, Operand operand) {
  const bool one_column = view(problem, operand).sizes[4] == 1;
  return is_channels_last(problem, operand) || one_column ||
         member(problem, operand).spatial[kWidth] == 1;
}

void for_each_config(const Problem& problem, const Recipe& wanted,
                     const std::function<void(const ToeplitzConfig&)>& visit) {
  Enumeration(problem, wanted, visit).widths();
}

}  // namespace faltung::gpu::toeplitz
