#include "backends/gpu/families/depthwise_toeplitz/tilings.hpp"

#include <algorithm>
#include <set>

#include "backends/gpu/families/depthwise_toeplitz/boxes.hpp"
#include "backends/gpu/model/even_sizes.hpp"

namespace faltung::gpu::toeplitz {
namespace {

using enum kernels::BoxAxis;
using kernels::kChunkColumns;
using kernels::ToeplitzConfig;

/// Limits that keep a warp's operands and sums in registers.
constexpr int kMaxChunks = 12;
constexpr int kMaxWindowColumns = 320;
constexpr int kMaxBlocksOfSums = 30;
constexpr int kMaxWarps = 16;
/// A thread's accesses to a box are unrolled, and take time to compile.
constexpr int kMaxRounds = 64;
/// More would not stay in the instruction cache.
constexpr int kMaxUnrolledProducts = 1000;

/// Each step chooses one thing, and calls the next for each choice.
class Enumeration {
 public:
  Enumeration(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
              const std::function<void(const ToeplitzConfig&)>& visit)
      : problem_(problem),
        source_(view(problem, source_of(problem))),
        target_(view(problem, target_of(problem))),
        shared_bytes_(hardware.shared_bytes),
        may_use_tma_(suits_tma(problem, hardware)),
        wanted_(wanted),
        visit_(visit) {
    config_.weight_pass = problem.pass == Pass::weight;
    config_.accumulate = problem.accumulate && !config_.weight_pass;
    config_.element_bytes = size_of(problem.dtype);
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = problem.axes.at(a);
      const int64_t pad = problem.pass == Pass::data ? span(axis) - 1 - axis.pad : axis.pad;
      config_.axes[a] = {static_cast<int>(axis.kernel), static_cast<int>(axis.dilation),
                         static_cast<int>(pad)};
    }
  }

  void widths() {
    const int64_t chunks = ceil_div(target_.sizes[kColumnAxis], kChunkColumns);
    if (chunks > kMaxChunks && target_.sizes[kDepthAxis] * target_.sizes[kRowAxis] == 1) {
      // Segments of an odd number of chunks lie in different banks.
      for (const int length : {5, 7, 9}) {
        for (const int segments : even_sizes(ceil_div(chunks, length), {4, 8, 16, 32, 64}))
          leads(length, segments);
      }
      return;
    }
    for (const int length : even_sizes(chunks, {4, 8, kMaxChunks})) leads(length, 1);
  }

 private:
  [[nodiscard]] bool needs_halo(int a, int64_t extent) const {
    return extent < target_.sizes.at(kDepthAxis + a) ||
           problem_.axes.at(a).padding_mode != PaddingMode::zeros;
  }

  /// The band crosses fewer blocks if the windows start where a block does. But the source box then
  /// starts off the alignment of its rows, and takes narrower accesses.
  void leads(int chunks, int segments) {
    const int columns = chunks * segments * kChunkColumns;
    if (!wanted_.allows("box", columns) || !wanted_.allows("line", chunks)) return;
    config_.chunks = chunks;
    config_.target.extent[kColumnAxis] = columns;
    config_.axes[kWidth].haloed = needs_halo(kWidth, columns) || config_.is_halved() ||
                                  source_.sizes[kColumnAxis] > kMaxWindowColumns;

    const int run = widest_run(problem_, source_of(problem_));
    const int narrowest = std::min(run, 4 / config_.element_bytes);
    std::vector<int> alignments;
    int fewest = std::numeric_limits<int>::max();
    for (int alignment = config_.block(); alignment >= narrowest; alignment /= 2) {
      if (!align_source(alignment) || band_blocks(config_) >= fewest) continue;
      fewest = band_blocks(config_);
      if (alignment >= run) alignments.clear();
      alignments.push_back(alignment);
    }
    for (const int alignment : alignments) {
      align_source(alignment);
      if (wanted_.allows("lead", std::abs(config_.axes[kWidth].lead))) rows();
    }
  }

  /// False if no kernel can have such a window.
  bool align_source(int alignment) {
    kernels::ToeplitzAxis& axis = config_.axes[kWidth];
    axis.lead = static_cast<int>(-floor_div(-axis.pad, alignment) * alignment);
    if (!axis.haloed) axis.lead &= config_.block() - 1;
    const int64_t columns = axis.haloed
                                ? (config_.segments() - 1) * config_.chunks * kChunkColumns +
                                      config_.window() * config_.block() +
                                      (config_.is_halved() ? config_.half_columns() : 0)
                                : axis.lead + source_.sizes[kColumnAxis];
    config_.source.extent[kColumnAxis] = static_cast<int>(round_up(columns, config_.block()));
    return config_.offsets() >= 1 && config_.window() * config_.block() <= kMaxWindowColumns;
  }

  void rows() {
    const int64_t height = target_.sizes[kRowAxis];
    std::set<int> counts{1};
    if (config_.filter_pairs() > 1)
      counts.merge(even_sizes(ceil_div(height, config_.row_step()), {3, 5, 8}));
    for (const int count : counts) {
      if (count * config_.chunks > kMaxBlocksOfSums || !wanted_.allows("line", count, 1)) continue;
      config_.rows = count;
      const int64_t pairs =
          std::min<int64_t>(config_.filter_pairs(), source_.sizes[kRowAxis] / 2 + 1);
      const int64_t products = count * pairs * band_blocks(config_) * config_.element_bytes / 2;
      if (count > 1 && !config_.weight_pass && products > kMaxUnrolledProducts) continue;
      const int least = count > 1 ? count * config_.row_step() : 1;
      for (const int parts : even_sizes(ceil_div(height, least), {8 / least, 16 / least, 32 / least,
                                                                  64 / least, 96 / least})) {
        for (const int depth : even_sizes(target_.sizes[kDepthAxis], {1, 2, 4, 8, 16}))
          samples(depth, parts * least);
      }
    }
  }

  void samples(int depth, int height) {
    const int rank = spatial_rank(problem_);
    if ((rank > 1 && !wanted_.allows("box", height, 1)) ||
        (rank > 2 && !wanted_.allows("box", depth, 2)))
      return;
    set_extent(kDepth, depth);
    set_extent(kHeight, height);
    for (int count = 1; count <= kernels::kMatrixLines && count < 2 * problem_.batch; count *= 2) {
      config_.source.extent[kSampleAxis] = config_.target.extent[kSampleAxis] = count;
      // Lines of an even number of rows share banks, unless samples lie between them.
      const bool conflicts = config_.rows % 2 == 0 && count < 4;
      const bool is_thin = 2 * config_.lines() <= config_.matrix_lines() &&
                           count < problem_.batch && count < kernels::kMatrixLines;
      if (!conflicts && !is_thin && wanted_.allows("box", count, rank)) channels();
      if (config_.lines() >= 4 * kernels::kMatrixLines) break;
    }
  }

  void set_extent(int a, int extent) {
    kernels::ToeplitzAxis& axis = config_.axes[a];
    axis.haloed = needs_halo(a, extent);
    axis.lead = axis.haloed ? axis.pad : 0;
    const int64_t reach = extent + int64_t{axis.kernel - 1} * axis.dilation;
    config_.target.extent[kDepthAxis + a] = extent;
    config_.source.extent[kDepthAxis + a] =
        static_cast<int>(axis.haloed ? reach : source_.sizes.at(kDepthAxis + a));
  }

  void channels() {
    double bytes = 0;
    for (const int* extent : {config_.source.extent, config_.target.extent}) {
      bytes += 1.0 * config_.element_bytes * extent[kSampleAxis] * extent[kDepthAxis] *
               extent[kRowAxis] * extent[kColumnAxis];
    }
    if (bytes > shared_bytes_) return;

    const bool last = adjacent_axis(problem_, Operand::x) == kChannelAxis ||
                      adjacent_axis(problem_, Operand::y) == kChannelAxis;
    const int fewest = last ? 8 / config_.element_bytes : 1;
    for (int most = fewest; most <= (last ? kMaxWarps : 4); most *= 2) {
      const auto count = static_cast<int>(std::min<int64_t>(most, problem_.groups));
      if (count * bytes > shared_bytes_) break;
      config_.source.extent[kChannelAxis] = config_.target.extent[kChannelAxis] = count;
      if (wanted_.allows("warps", count, 2)) loaders();
      if (count == problem_.groups) break;
    }
  }

  void loaders() {
    const ToeplitzConfig unlaid = config_;
    if (may_use_tma_ && suits_tma(config_) && wanted_.allows("tma", 1)) {
      config_.tma = true;
      interleave_boxes(config_);
      filter_parts();
      config_ = unlaid;
    }
    if (!wanted_.allows("tma", 0)) return;
    pad_boxes(config_);
    set_units(config_, problem_);
    filter_parts();
    config_ = unlaid;
  }

  void filter_parts() {
    const int depth = config_.axes[kDepth].kernel;
    config_.slices = depth;
    config_.pairs = config_.filter_pairs();
    if (!config_.weight_pass) return tile_warps();

    const int most = std::max(kMaxBlocksOfSums / config_.offsets(), 1);
    std::set<std::pair<int, int>> parts;
    for (const int limit : {most, (most + 1) / 2, (most + 3) / 4}) {
      const int pairs = *even_sizes(config_.filter_pairs(), {limit}).begin();
      parts.emplace(*even_sizes(depth, {limit / pairs}).begin(), pairs);
    }
    for (const auto& [slices, pairs] : parts) {
      if (!wanted_.allows("taps", pairs) || !wanted_.allows("taps", slices, 1)) continue;
      config_.slices = slices;
      config_.pairs = pairs;
      config_.tap_warps = *even_sizes(ceil_div(depth, slices) * config_.pair_blocks(),
                                      {kMaxWarps / config_.channels()})
                               .begin();
      tile_warps();
    }
  }

  void tile_warps() {
    const int matrices = config_.matrices();
    int before = 0;
    for (const int most : {1, 2, 4, 8, kMaxWarps}) {
      config_.tile_warps = static_cast<int>(ceil_div(matrices, ceil_div(matrices, most)));
      if (config_.threads() > 32 * kMaxWarps) break;
      if (std::exchange(before, config_.tile_warps) == config_.tile_warps ||
          !wanted_.allows("warps", config_.tile_warps))
        continue;
      if (!config_.tma) {
        spread_threads(config_);
        if (std::max(config_.source.rounds(), config_.target.rounds()) > kMaxRounds) continue;
      }
      for (config_.stages = 1; config_.stages <= 2; ++config_.stages) {
        if (wanted_.allows("stages", config_.stages)) visit_(config_);
      }
    }
  }

  const Problem& problem_;
  View source_;
  View target_;
  int shared_bytes_;
  bool may_use_tma_;
  const Recipe& wanted_;
  const std::function<void(const ToeplitzConfig&)>& visit_;
  ToeplitzConfig config_;
};

}  // namespace

int band_blocks(const ToeplitzConfig& config) {
  const int window = config.window();
  const int offsets = config.offsets();
  int blocks = 0;
  for (int chunk = 0, met = config.met(0, 0); chunk < config.chunks;
       ++chunk, met += config.blocks_in_chunk()) {
    blocks += std::clamp(window - met, 0, offsets) - std::clamp(-met, 0, offsets);
  }
  return blocks;
}

void for_each_config(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                     const std::function<void(const ToeplitzConfig&)>& visit) {
  Enumeration(problem, hardware, wanted, visit).widths();
}

}  // namespace faltung::gpu::toeplitz
