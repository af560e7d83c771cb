// What the two Winograd kernels share: the problems that they take, a stencil whose positions are
// 4x4 patches, and the arrays of points.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/families/winograd/kernel.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/tiles/source.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {

/// Why Winograd's method cannot take a problem, or null.
const char* winograd_refusal(const Problem& problem);

/// The problem's stencil, with a position for each patch of the target, whose elements are its
/// phases. Its taps in height and width are the six rows and columns that a patch reads.
Stencil patch_stencil(const Problem& problem);
/// Reads the target of a patch stencil, patch by patch.
Stencil reading_patches(const Stencil& stencil);

struct PatchScheme : TiledProblem {
  explicit PatchScheme(const Problem& problem) : TiledProblem(problem, patch_stencil(problem)) {}

  [[nodiscard]] const std::vector<Tap>& depth_taps() const {
    return stencil.axes[kDepth].bands.front().taps;
  }
  [[nodiscard]] WeightFormat weight_format() const {
    return {.vectors = kOuter, .granule = lanes()};
  }

  /// The tilings worth timing. Where a tile of several groups reads longer runs of memory, a tile
  /// of one may still be faster, since its points stay nearer to the multipliers.
  [[nodiscard]] std::vector<Tiling> tilings(
      const std::function<Estimate(const Grid&)>& model) const;
};

/// What tells a later one of those tilings from the first.
inline constexpr const char* kOneGroup = "groups=1";

inline constexpr SourceFormat kPatchFormat{.order = kPixelMajor};

/// 36 matrices, one for each point.
struct PointsLayout {
  PointsLayout(int64_t rows, int64_t columns)
      : row(pitch(columns, sizeof(float))), plane(pitch(rows * row, sizeof(float))) {}

  [[nodiscard]] int64_t elements() const { return kPoints * plane + kLineBytes / sizeof(float); }
  [[nodiscard]] Transform::Strides strides() const { return {kPointsSide * plane, plane}; }

  int64_t row;
  int64_t plane;
};

/// The points of a tile of patches, with a row for each patch of each slice that the tile reads.
class PatchPoints {
 public:
  PatchPoints(const Stencil& stencil, const Nest& tile, int lanes);

  [[nodiscard]] const SourceLayout& source() const { return source_; }
  [[nodiscard]] const PointsLayout& points() const { return points_; }
  /// From one slice in depth to the next.
  [[nodiscard]] int64_t slice() const {
    return tile_[kPositions + kHeight] * tile_[kPositions + kWidth] * points_.row;
  }

  /// Calls `visit(n, d, h, w, offset of its row)` for each patch of a region, and of `extra` more
  /// slices.
  template <class Visitor>
  void each_patch(const Region& region, int64_t extra, Visitor visit) const {
    const auto& [batch, groups, targets, sources, depth, height, width] = region.size;
    for (int64_t n = 0; n < batch; ++n) {
      for (int64_t d = 0; d < depth + extra; ++d) {
        const int64_t first = (n * (tile_[kPositions + kDepth] + halo_) + d) * slice();
        for (int64_t h = 0; h < height; ++h) {
          for (int64_t w = 0; w < width; ++w) {
            visit(n, d, h, w, first + (h * tile_[kPositions + kWidth] + w) * points_.row);
          }
        }
      }
    }
  }

  /// Loads a region and transforms it. `squares` is scratch.
  void compute(void (*transform)(const Transform&), SourceTile& tile, const Region& region,
               std::vector<Step>& squares, float* points) const;

 private:
  Nest tile_;
  int lanes_;
  int64_t halo_;  ///< Slices that a tile reads beyond its own.
  SourceLayout source_;
  PointsLayout points_;
};

/// Estimated cycles to transform one vector of one square, and to send its points through L3.
inline constexpr double kTransformCycles = 110;
inline constexpr double kSpillCycles = 60;

/// A transform spreads an Inf or a NaN over its whole patch. So a kernel's `run` returns false if
/// it met one, and the candidate then does the whole problem again by the cheapest of `direct`.
template <class Kernel, class Scheme>
Candidate winograd_candidate(const std::string& recipe, double seconds, const Scheme& scheme,
                             Offer (*direct)(const Request&)) {
  return {.recipe = recipe, .traits = {.transform = true}, .cost = seconds, .build = [=] {
            const auto kernel = std::make_shared<const Kernel>(scheme);
            const std::vector<Candidate> others = direct({scheme.problem}).candidates;
            const Executable again = std::ranges::min(others, {}, &Candidate::cost).build().value();
            const auto run = [=](const Operands& operands, std::byte* workspace,
                                 const Context& context) {
              if (!kernel->run(operands, workspace, context))
                again.run(operands, workspace, context);
            };
            return Executable{run, std::max(kernel->workspace_size(), again.workspace_size)};
          }};
}

}  // namespace faltung::cpu
