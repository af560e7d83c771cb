#include "backends/gpu/families/depthwise_stencil/boxes.hpp"

#include <algorithm>
#include <bit>

namespace faltung::gpu::stencil {
namespace {

using Extent = std::array<int64_t, 3>;

/// The bytes of source and target that a box aims at.
constexpr std::array<int64_t, 7> kBoxBytes{6 << 10,  9 << 10,  13 << 10, 18 << 10,
                                           26 << 10, 37 << 10, 54 << 10};
constexpr int64_t kMaxBoxBytes = 200 << 10;
constexpr int64_t kMaxPlanes = 256;

Extent extent_of(const View& shape) { return {shape.sizes[2], shape.sizes[3], shape.sizes[4]}; }

/// Lays out a box of a dense tensor whose planes have the extent `whole`.
StagedBox stage(const Extent& extent, int64_t planes, const Extent& whole, int cut, int chunk) {
  // A run's chunks overhang it by less than one at either end.
  const auto pitch = [&](int64_t least, int64_t stride) {
    return least + floor_mod(stride - least, chunk);
  };
  const int64_t slack = 2 * (chunk - 1);
  StagedBox box{.extent = extent, .planes = planes};
  box.row = pitch(extent[2] + (cut == kWidth ? slack : 0), whole[2]);
  box.slice = pitch(extent[1] * box.row + (cut == kHeight ? slack : 0), whole[1] * whole[2]);
  box.plane =
      pitch(extent[0] * box.slice + (cut == kDepth ? slack : 0), whole[0] * whole[1] * whole[2]);
  box.size = round_up(planes * box.plane + chunk - 1, chunk);
  const std::array runs{planes * box.plane, extent[0] * box.slice, extent[1] * box.row, extent[2]};
  box.run = runs.at(cut + 1);
  return box;
}

class BoxPlanner {
 public:
  BoxPlanner(const Problem& problem, const Tiling& tiling)
      : s_(tiling.stencil),
        source_(extent_of(view(problem, source_of(problem)))),
        target_(extent_of(view(problem, target_of(problem)))),
        channels_(view(problem, target_of(problem)).sizes[1]),
        size_(size_of(problem.dtype)) {}

  /// The largest box within a budget: several whole planes if they fit, else a part of one that is
  /// cut along as few axes as will do. `slices` caps the tiles along the depth of such a part.
  [[nodiscard]] BoxPlan largest(int64_t budget, int64_t slices) const {
    Extent box = target_;
    if (const int64_t whole = bytes(make(box, 1)); whole <= budget) {
      const int64_t most = std::min(budget / whole, kMaxPlanes);
      return make(box, ceil_div(channels_, ceil_div(channels_, most)));
    }
    for (int a = 0; a < 3; ++a) {
      const int64_t granule = int64_t{s_.axes[a].outputs} * s_.axes[a].step;
      const int64_t granules = ceil_div(target_.at(a), granule);
      const auto fits = [&](int64_t count) {
        box.at(a) = count * granule;
        return bytes(make(box, 1)) <= budget;
      };
      int64_t count = a == kDepth ? std::min(slices, granules) : 1;
      if (fits(count)) {
        for (int64_t jump = std::bit_floor(static_cast<std::uint64_t>(granules)); jump > 0;
             jump /= 2) {
          if (count + jump <= granules && fits(count + jump)) count += jump;
        }
      }
      const bool done = fits(ceil_div(granules, ceil_div(granules, count)));
      // Cutting rows costs alignment and overlap, so it is for rows that are long.
      if (done || (a == kHeight && 4 * target_[kWidth] * size_ < budget)) break;
    }
    return make(box, 1);
  }

  [[nodiscard]] int64_t bytes(const BoxPlan& plan) const {
    return (plan.source.size + plan.target.size) * size_;
  }

 private:
  [[nodiscard]] BoxPlan make(Extent target, int64_t planes) const {
    BoxPlan plan;
    for (int a = 0; a < 3; ++a) {
      target.at(a) = std::min(target.at(a), target_.at(a));
      if (target.at(a) < target_.at(a)) plan.cut = a;
      plan.boxes.at(a) = ceil_div(target_.at(a), target.at(a));
      plan.tiles.at(a) = tiles_along(s_.axes[a], target.at(a));
    }
    Extent source = source_;
    for (int a = 0; a <= plan.cut; ++a) {
      const int64_t reach = s_.axes[a].reach(static_cast<int>(target.at(a)));
      source.at(a) =
          std::min(source_.at(a), a == kWidth ? round_up(s_.lead() + reach, s_.source_run) : reach);
    }
    // A block's target channels need not begin where a source channel's do.
    const int64_t source_planes =
        s_.reversed ? planes * s_.multiplier : ceil_div(planes - 1, s_.multiplier) + 1;
    plan.source = stage(source, source_planes, source_, plan.cut, 16 / size_);
    plan.target = stage(target, planes, target_, plan.cut, 16 / size_);
    return plan;
  }

  const kernels::Stencil& s_;
  Extent source_;
  Extent target_;
  int64_t channels_;
  int size_;
};

}  // namespace

std::vector<BoxPlan> box_plans_of(const Problem& problem, const Tiling& tiling) {
  const BoxPlanner planner(problem, tiling);
  std::vector<BoxPlan> plans;
  const auto add = [&](const BoxPlan& plan) {
    const auto same = [&](const BoxPlan& other) {
      return other.target.extent == plan.target.extent && other.target.planes == plan.target.planes;
    };
    if (planner.bytes(plan) <= kMaxBoxBytes && std::none_of(plans.begin(), plans.end(), same)) {
      plans.push_back(plan);
    }
  };
  // A long filter's window comes on top of any budget.
  const int64_t least = planner.bytes(planner.largest(0, 1));
  for (const int64_t budget : kBoxBytes) {
    for (const int64_t slices : {1, 2, 4, 8}) {
      if (slices <= tiling.tiles[kDepth]) add(planner.largest(least + budget, slices));
    }
  }
  return plans;
}

}  // namespace faltung::gpu::stencil
