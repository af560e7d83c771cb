// The weight pass of 3x3 and 3x3x3 layers in f32, by Winograd's F(4x4, 3x3) run backwards.
//
// A task owns a tile of the gradient. For each region it turns x and y into points, and 36 matrix
// products sum those over the patches. Only at the end do the sums become filters. The multipliers
// bound it on wide layers, and the transforms on narrow ones.
#include <atomic>
#include <cmath>

#include "backends/cpu/families/bias/gradient.hpp"
#include "backends/cpu/families/gemm/offset_tables.hpp"
#include "backends/cpu/families/winograd/common.hpp"
#include "backends/cpu/passes/split_k.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {
namespace {

std::vector<Tiling> tilings(const PatchScheme& scheme) {
  const Stencil& stencil = scheme.stencil;
  const Stencil reader = reading_patches(stencil);
  const SourceModel x(stencil, kPatchFormat);
  const SourceModel y(reader, kPatchFormat);
  const int64_t depth_taps = std::ssize(scheme.depth_taps());
  const double square_bytes = 4.0 * kPoints * scheme.lanes();

  return scheme.tilings([&](const Grid& grid) {
    const Nest& tile = grid.tile;
    const auto count = [&](int loop) { return static_cast<double>(tile[loop]); };
    const auto patches = static_cast<double>(grid.pixels());
    const int64_t rows = depth_taps * tile[kSources];
    const int64_t columns = ceil_div(tile[kTargets], scheme.lanes());

    // Squares of vectors: in x and y together, and in the sums.
    const double slices = 1 + static_cast<double>(depth_taps - 1) / count(kPositions + kDepth);
    const double factors =
        patches * count(kGroups) * (slices * count(kSources) + count(kTargets)) / scheme.lanes();
    const double sums = count(kGroups) * static_cast<double>(rows) * static_cast<double>(columns);
    const double spilled =
        std::clamp((factors + sums) * square_bytes / cache_bytes() - 1, 0.0, 1.0);

    const WeightLayout filters(stencil, scheme.weight_format(), tile);
    const int64_t splits = SplitSum::splits_for(grid);
    const double region_cycles =
        1000 + x.cycles(tile) + y.cycles(swap_channels(tile)) + factors * kTransformCycles +
        (2 * factors + sums) * spilled * kSpillCycles +
        kPoints * count(kGroups) * product_cycles(scheme.processor, rows, columns, patches);
    Estimate estimate =
        SplitSum::estimate(grid, splits,
                           {.region_cycles = region_cycles,
                            .store_cycles = filters.transfer(tile).cycles(DType::f32),
                            .partial_bytes = sums * square_bytes / 4});
    estimate.task_cycles += sums * (0.6 * kTransformCycles + spilled * kSpillCycles);
    estimate.bytes = (factors + sums) * square_bytes / 8;
    return estimate;
  });
}

class WinogradWeight {
 public:
  explicit WinogradWeight(PatchScheme scheme)
      : scheme_(std::move(scheme)),
        tile_(scheme_.grid.tile),
        x_(scheme_.stencil, tile_, scheme_.lanes()),
        y_(reading_patches(scheme_.stencil), swap_channels(tile_), scheme_.lanes()),
        filters_(scheme_.stencil, scheme_.weight_format(), tile_),
        sums_(tile_[kGroups] * tile_[kSources] * std::ssize(scheme_.depth_taps()),
              round_up(tile_[kTargets], scheme_.lanes())),
        sum_(scheme_.grid, SplitSum::splits_for(scheme_.grid), filters_.elements()) {
    for (int64_t c = 0; c < tile_[kSources]; ++c) {
      for (const Tap& tap : scheme_.depth_taps()) {
        const int64_t row = std::ssize(rows_) * sums_.row;
        rows_.push_back({c + (tap.offset - scheme_.depth_taps().front().offset) * x_.slice(), row});
        filter_squares_.push_back(
            step_of(row, c * filters_.stride(kChannel) + tap.index * filters_.tap_stride(kDepth)));
      }
    }
  }

  [[nodiscard]] std::size_t workspace_size() const { return sum_.workspace_size<float>(); }

  /// False if a result was not finite.
  bool run(const Operands& operands, std::byte* workspace, const Context& context) const {
    std::atomic<bool> finite = true;
    sum_.run<float>(
        workspace, context, [&] { return Worker(*this, operands); },
        [&](const Region& tile, const float* filters) {
          if (!all_finite(tile, filters)) finite = false;
          filters_.transfer(tile.size).store(filters, filters_.corner(operands.w, tile), false);
        });
    return finite;
  }

 private:
  [[nodiscard]] std::size_t rows_of(const Region& region) const {
    return region.size[kSources] * scheme_.depth_taps().size();
  }
  [[nodiscard]] int64_t group_stride() const { return std::ssize(rows_) * sums_.row; }

  /// Between them, the four corners of a filter draw on every point.
  [[nodiscard]] bool all_finite(const Region& tile, const float* filters) const {
    const int64_t down = 2 * filters_.tap_stride(kHeight);
    const int64_t across = 2 * filters_.tap_stride(kWidth);
    int faults = 0;
    for (int64_t g = 0; g < tile.size[kGroups]; ++g) {
      for (const Step square : std::span(filter_squares_).first(rows_of(tile))) {
        const float* w = filters + g * filters_.stride(kGroup) + square.b;
        for (int64_t k = 0; k < tile.size[kTargets]; ++k) {
          faults |=
              std::isfinite(w[k] + w[k + across] + w[k + down] + w[k + down + across]) ? 0 : 1;
        }
      }
    }
    return faults == 0;
  }

  class Worker {
   public:
    Worker(const WinogradWeight& plan, const Operands& operands)
        : plan_(plan),
          x_(plan.x_.source(), operands.x),
          y_(plan.y_.source(), operands.y),
          x_points_(plan.x_.points().elements()),
          y_points_(plan.y_.points().elements()),
          sums_(plan.sums_.elements()) {}

    void add(const Region& region, const std::optional<Region>& next, float* /*filters*/) {
      plan_.x_.compute(plan_.transforms_.source_to_points, x_, region, squares_, x_points_.data());
      plan_.y_.compute(plan_.transforms_.target_to_points, y_, swap_channels(region), squares_,
                       y_points_.data());
      announce_factors(x_, y_, next, lookahead_);
      list_patches(region);
      ColumnCover cover(columns_, plan_.scheme_.lanes(), Ragged::overshoot);
      cover.add(0, 0, region.size[kTargets]);
      cover.flush();
      for (int64_t g = 0; g < region.size[kGroups]; ++g) {
        multiply_in_blocks(plan_.multiply_,
                           {.a = x_points_.data() + g * plan_.tile_[kSources],
                            .b = y_points_.data() + g * plan_.tile_[kTargets],
                            .c = sums_.data() + g * plan_.group_stride(),
                            .rows = std::span(plan_.rows_).first(plan_.rows_of(region)),
                            .columns = columns_,
                            .steps = patches_,
                            .add = begun_,
                            .batch = {kPoints, plan_.x_.points().plane, plan_.y_.points().plane,
                                      plan_.sums_.plane},
                            .lookahead = &lookahead_});
      }
      begun_ = true;
    }

    void finish(const Region& tile, float* filters) {
      const WeightLayout& layout = plan_.filters_;
      for (int64_t g = 0; g < tile.size[kGroups]; ++g) {
        plan_.transforms_.points_to_filter(
            {.from = sums_.data() + g * plan_.group_stride(),
             .to = filters + g * layout.stride(kGroup),
             .from_strides = plan_.sums_.strides(),
             .to_strides = {layout.tap_stride(kHeight), layout.tap_stride(kWidth)},
             .squares = std::span(plan_.filter_squares_).first(plan_.rows_of(tile)),
             .vectors = std::ssize(columns_)});
      }
      begun_ = false;
    }

   private:
    void list_patches(const Region& region) {
      patches_.clear();
      plan_.x_.each_patch(region, 0, [&](int64_t, int64_t, int64_t, int64_t, int64_t row) {
        patches_.push_back(step_of(row, 0));
      });
      auto patch = patches_.begin();
      plan_.y_.each_patch(region, 0, [&](int64_t, int64_t, int64_t, int64_t, int64_t row) {
        *patch = step_of(patch->a, row);
        ++patch;
      });
    }

    const WinogradWeight& plan_;
    SourceTile x_;
    SourceTile y_;
    Scratch<float> x_points_;
    Scratch<float> y_points_;
    Scratch<float> sums_;
    Lookahead lookahead_;
    bool begun_ = false;  ///< Whether sums_ holds anything.
    std::vector<Step> squares_;
    std::vector<Step> patches_;
    std::vector<Line> columns_;
  };

  PatchScheme scheme_;
  Nest tile_;
  PatchPoints x_;
  PatchPoints y_;
  WeightLayout filters_;
  PointsLayout sums_;
  SplitSum sum_;
  std::vector<Line> rows_;
  std::vector<Step> filter_squares_;
  Transforms transforms_ = winograd_transforms();
  Multiply<float> multiply_ = multiply_kernel<float>();
};

}  // namespace

Offer offer_winograd_weight(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass != Pass::weight) return Offer::decline("takes the weight pass");
  if (const char* reason = winograd_refusal(problem)) return Offer::decline(reason);

  PatchScheme scheme(problem);
  scheme.problem.bias = Bias::none;
  Offer offer;
  for (const Tiling& tiling : tilings(scheme)) {
    scheme.grid = tiling.grid;
    Candidate candidate = winograd_candidate<WinogradWeight>(
        offer.candidates.empty() ? "" : kOneGroup, tiling.seconds, scheme, offer_gemm_weight);
    if (problem.bias != Bias::none) {
      candidate = followed_by(candidate, bias_gradient(problem, true));
    }
    offer.candidates.push_back(std::move(candidate));
  }
  return offer;
}

}  // namespace faltung::cpu
