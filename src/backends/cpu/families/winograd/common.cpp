#include "backends/cpu/families/winograd/common.hpp"

namespace faltung::cpu {
namespace {

Sweep patch_sweep(int64_t source_extent, int64_t target_extent, int64_t first_offset, int taps) {
  Sweep sweep{.source_extent = source_extent,
              .target_extent = target_extent,
              .source_step = kPatchSide,
              .target_step = kPatchSide,
              .kernel = 3};
  Band band{.phases = {0, sweep.phases()}, .positions = {0, sweep.positions()}};
  for (int i = 0; i < taps; ++i) band.taps.push_back({.offset = first_offset + i});
  sweep.bands.push_back(std::move(band));
  return sweep;
}

}  // namespace

const char* winograd_refusal(const Problem& problem) {
  constexpr int64_t kMinChannels = 8;
  const auto& [depth, height, width] = problem.axes;
  if (problem.dtype != DType::f32) return "takes f32";
  if (height.kernel != 3 || width.kernel != 3 || depth.kernel > 3) return "takes 3x3 and 3x3x3";
  for (const Axis& axis : problem.axes) {
    if (axis.stride != 1 || axis.dilation != 1) return "takes no stride or dilation";
    if (axis.pad >= axis.kernel) return "takes less padding than the filter is wide";
  }
  if (std::min(height.out, width.out) < kPatchSide || std::min(height.in, width.in) < kPatchSide ||
      depth.out < depth.kernel) {
    return "the image is smaller than a patch";
  }
  if (std::min(problem.in_channels, problem.out_channels) < kMinChannels) {
    return "with under 8 channels in a group, the transforms cost more than they save";
  }
  return nullptr;
}

Stencil patch_stencil(const Problem& problem) {
  Stencil stencil = stencil_of(problem);
  for (const int i : {kHeight, kWidth}) {
    const Axis& axis = problem.axes[i];
    stencil.axes[i] = problem.pass == Pass::data
                          ? patch_sweep(axis.out, axis.in, axis.pad - 2, kPointsSide)
                          : patch_sweep(axis.in, axis.out, -axis.pad, kPointsSide);
    stencil.extents[kPositions + i] = stencil.axes[i].positions();
  }
  return stencil;
}

Stencil reading_patches(const Stencil& stencil) {
  Stencil reader = reading_target(stencil);
  for (const int i : {kHeight, kWidth}) {
    const int64_t extent = stencil.axes[i].target_extent;
    reader.axes[i] = patch_sweep(extent, extent, 0, kPatchSide);
  }
  return reader;
}

std::vector<Tiling> PatchScheme::tilings(const std::function<Estimate(const Grid&)>& model) const {
  const Nest granules{1, 1, 2 * lanes(), lanes(), 1, 1, 1};
  const Tiling best = choose_tiling(stencil.extents, granules, model);
  if (best.grid.tile[kGroups] == 1) return {best};

  Nest one_group = stencil.extents;
  one_group[kGroups] = 1;
  Tiling narrow = choose_tiling(
      one_group, granules, [&](const Grid& part) { return model({stencil.extents, part.tile}); });
  narrow.grid.extents = stencil.extents;
  return {best, narrow};
}

PatchPoints::PatchPoints(const Stencil& stencil, const Nest& tile, int lanes)
    : tile_(tile),
      lanes_(lanes),
      halo_(std::ssize(stencil.axes[kDepth].bands.front().taps) - 1),
      source_(stencil, kPatchFormat, tile),
      points_(tile[kBatch] * (tile[kPositions + kDepth] + halo_) * tile[kPositions + kHeight] *
                  tile[kPositions + kWidth],
              round_up(tile[kGroups] * tile[kSources], lanes)) {}

void PatchPoints::compute(void (*transform)(const Transform&), SourceTile& tile,
                          const Region& region, std::vector<Step>& squares, float* points) const {
  squares.clear();
  each_patch(region, halo_, [&](int64_t n, int64_t d, int64_t h, int64_t w, int64_t row) {
    squares.push_back(step_of(source_.position(n, d, h, w), row));
  });
  const int64_t channels = (region.size[kGroups] - 1) * tile_[kSources] + region.size[kSources];
  transform(
      {.from = tile.load<float>(region),
       .to = points,
       .from_strides = {source_.step(kHeight) / kPatchSide, source_.step(kWidth) / kPatchSide},
       .to_strides = points_.strides(),
       .squares = squares,
       .vectors = ceil_div(channels, lanes_)});
}

}  // namespace faltung::cpu
