// The forward and data passes of 3x3 and 3x3x3 layers in f32, by Winograd's F(4x4, 3x3): a quarter
// of the multiplies. Taps in depth are summed with the channels.
//
// A task owns some patches and a few vectors of target channels, and runs 36 matrix products on
// them. Tasks that differ only in those channels follow one another, and share the source's points.
// The filters' points are made once, in the workspace, or by each task where there are so few
// patches that reading them back would cost more. The multipliers bound it on wide layers, and the
// transforms on narrow ones.
#include <atomic>
#include <cmath>

#include "backends/cpu/families/gemm/offset_tables.hpp"
#include "backends/cpu/families/winograd/common.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/tiles/epilogue.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

constexpr std::array<int, 6> kTaskLoops{
    kTargets, kPositions + kWidth, kPositions + kHeight, kPositions + kDepth, kBatch, kGroups};

struct Scheme : PatchScheme {
  bool shared_filters = false;

  [[nodiscard]] TargetFormat target_format() const { return {.granule = lanes()}; }
};

/// Estimated cycles to write or read the points of one vector, in a workspace of this size.
double trip_cycles(double workspace_bytes) {
  constexpr double kShareOfL3 = 6 << 20;
  constexpr double kMemoryCycles = 4 * kSpillCycles;
  const double beyond = std::clamp(workspace_bytes / kShareOfL3 - 1, 0.0, 1.0);
  return std::lerp(kSpillCycles, kMemoryCycles, beyond);
}

std::vector<Tiling> tilings(const Scheme& scheme) {
  const Stencil& stencil = scheme.stencil;
  const SourceModel source(stencil, kPatchFormat);
  const auto depth_taps = static_cast<double>(scheme.depth_taps().size());
  const double vector_bytes = 4.0 * scheme.lanes();

  return scheme.tilings([&](const Grid& grid) {
    const Nest& tile = grid.tile;
    const auto count = [&](int loop) { return static_cast<double>(tile[loop]); };
    const auto patches = static_cast<double>(grid.pixels());
    const auto chunks = static_cast<double>(grid.count(kSources));
    const int64_t tasks = grid.count(kTaskLoops);
    const int64_t columns = ceil_div(tile[kTargets], scheme.lanes());

    // Squares of vectors: in one chunk of the source and of the filters, and in the target.
    const double sources = patches * (1 + (depth_taps - 1) / count(kPositions + kDepth)) *
                           count(kGroups) * count(kSources) / scheme.lanes();
    const double filters =
        count(kGroups) * depth_taps * count(kSources) * static_cast<double>(columns);
    const double targets = patches * count(kGroups) * static_cast<double>(columns);
    const double passing_bytes = (filters + targets + sources) * kPoints * vector_bytes;
    const double spilled = std::clamp(
        (passing_bytes + (chunks - 1) * sources * kPoints * vector_bytes) / cache_bytes() - 1, 0.0,
        1.0);

    const auto sharers = static_cast<double>(
        std::clamp<int64_t>(tasks / (4 * planned_threads()), 1, grid.count(kTargets)));
    double filter_cycles =
        filters * 0.6 * kTransformCycles +
        WeightLayout(stencil, scheme.weight_format(), tile).transfer(tile).cycles(DType::f32);
    if (scheme.shared_filters) {
      const double all_filters = filters * static_cast<double>(grid.count(kFilterLoops));
      const double trip = filters * trip_cycles(all_filters * kPoints * vector_bytes);
      filter_cycles =
          (filter_cycles + 2 * trip) / static_cast<double>(grid.count(kPixelLoops)) + trip;
    }
    const double chunk_cycles =
        (source.cycles(tile) + sources * (kTransformCycles + spilled * kSpillCycles)) / sharers +
        sources * spilled * kSpillCycles * 0.5 + filter_cycles +
        kPoints * count(kGroups) *
            product_cycles(scheme.processor, grid.pixels(), columns, depth_taps * count(kSources));
    return Estimate{
        .tasks = tasks,
        .task_cycles = 1000 + chunks * chunk_cycles + targets * kTransformCycles +
                       TargetLayout(stencil, scheme.target_format(), tile).cycles(tile),
        .bytes = (targets + (scheme.shared_filters ? 0 : filters) + chunks * sources / 8) *
                 kPoints * vector_bytes};
  });
}

class Winograd {
 public:
  explicit Winograd(Scheme scheme)
      : scheme_(std::move(scheme)),
        tile_(scheme_.grid.tile),
        columns_(round_up(tile_[kTargets], scheme_.lanes())),
        source_(scheme_.stencil, tile_, scheme_.lanes()),
        target_(scheme_.stencil, scheme_.target_format(), tile_),
        weights_(scheme_.stencil, scheme_.weight_format(), tile_),
        bias_(scheme_.problem, scheme_.stencil, tile_, scheme_.lanes()),
        filters_(tile_[kGroups] * tile_[kSources] * std::ssize(scheme_.depth_taps()), columns_),
        sums_(scheme_.grid.pixels(), tile_[kGroups] * columns_) {
    int64_t row = 0;
    for (int64_t c = 0; c < tile_[kSources]; ++c) {
      for (const Tap& tap : scheme_.depth_taps()) {
        const int64_t slices = tap.offset - scheme_.depth_taps().front().offset;
        steps_.push_back(step_of(c + slices * source_.slice(), row * filters_.row));
        filter_squares_.push_back(
            step_of(c * weights_.stride(kChannel) + tap.index * weights_.tap_stride(kDepth),
                    row * filters_.row));
        ++row;
      }
    }
  }

  [[nodiscard]] std::size_t workspace_size() const {
    if (!scheme_.shared_filters) return 0;
    return scheme_.grid.count(kFilterLoops) * filters_.elements() * sizeof(float);
  }

  /// False if a result was not finite.
  bool run(const Operands& operands, std::byte* workspace, const Context& context) const {
    const Grid& grid = scheme_.grid;
    auto* shared = reinterpret_cast<float*>(workspace);
    if (scheme_.shared_filters) {
      share_tasks(grid.count(kFilterLoops), context, [&](Tasks& tasks) {
        const Scratch<float> weights(weights_.elements());
        while (const auto task = tasks.next()) {
          transform_filters(operands.w, grid.select(grid.whole(), kFilterLoops, *task),
                            weights.data(), shared + *task * filters_.elements());
        }
      });
    }
    std::atomic<bool> finite = true;
    share_tasks(grid.count(kTaskLoops), context, [&](Tasks& tasks) {
      Worker worker(*this, operands, shared);
      for (auto task = tasks.next(); task && finite; task = tasks.next()) {
        if (!worker.compute(grid.select(grid.whole(), kTaskLoops, *task),
                            grid.select(grid.whole(), kTaskLoops, tasks.peek())))
          finite = false;
      }
    });
    return finite;
  }

 private:
  [[nodiscard]] std::size_t rows_of(const Region& region) const {
    return region.size[kSources] * scheme_.depth_taps().size();
  }
  [[nodiscard]] int64_t filter_group_stride() const { return std::ssize(steps_) * filters_.row; }

  void transform_filters(void* tensor, const Region& region, float* weights, float* points) const {
    // Lanes past the last channel are tested for NaN with the rest, so they must not hold garbage.
    if (region.size[kTargets] != columns_) std::fill_n(weights, weights_.elements(), 0.0F);
    weights_.transfer(region.size).load(weights_.corner(tensor, region), weights);

    Transform::Strides strides{weights_.tap_stride(kHeight), weights_.tap_stride(kWidth)};
    if (scheme_.problem.pass == Pass::data) {  // Which reads the filter backwards.
      weights += 2 * (strides.row + strides.column);
      strides = {-strides.row, -strides.column};
    }
    for (int64_t g = 0; g < region.size[kGroups]; ++g) {
      transforms_.filter_to_points({.from = weights + g * weights_.stride(kGroup),
                                    .to = points + g * filter_group_stride(),
                                    .from_strides = strides,
                                    .to_strides = filters_.strides(),
                                    .squares = std::span(filter_squares_).first(rows_of(region)),
                                    .vectors = ceil_div(region.size[kTargets], scheme_.lanes())});
    }
  }

  class Worker {
   public:
    Worker(const Winograd& plan, const Operands& operands, const float* shared_filters)
        : plan_(plan),
          grid_(plan.scheme_.grid),
          weights_tensor_(operands.w),
          shared_filters_(shared_filters),
          source_(plan.source_.source(), member(operands, source_of(plan.scheme_.problem))),
          epilogue_(plan.target_, plan.bias_, plan.scheme_.problem, operands),
          weights_(plan.weights_.elements()),
          source_points_(grid_.count(kSources) * plan.source_.points().elements()),
          own_filters_(plan.scheme_.shared_filters ? 0 : plan.filters_.elements()),
          sums_(plan.sums_.elements()) {}

    bool compute(const Region& task, const std::optional<Region>& next) {
      Region patches = task;
      patches.first[kTargets] = patches.size[kTargets] = 0;
      const bool same_patches = patches == held_;
      held_ = patches;
      if (!same_patches) list_patches(task);
      ColumnCover cover(columns_, plan_.scheme_.lanes(), Ragged::overshoot);
      cover.add(0, 0, task.size[kTargets]);
      cover.flush();

      for (int64_t chunk = 0; chunk < grid_.count(kSources); ++chunk) {
        const Region region = grid_.select(task, kChunkLoop, chunk);
        float* points = source_points_.data() + chunk * plan_.source_.points().elements();
        if (!same_patches)
          plan_.source_.compute(plan_.transforms_.source_to_points, source_, region, squares_,
                                points);
        const float* filter_points = filters(region);
        look_ahead(task, chunk, next);
        multiply(region, points, filter_points);
      }
      return finish(task);
    }

   private:
    void list_patches(const Region& task) {
      rows_.clear();
      target_squares_.clear();
      plan_.source_.each_patch(
          task, 0, [&](int64_t n, int64_t d, int64_t h, int64_t w, int64_t row) {
            const int64_t sums = std::ssize(rows_) * plan_.sums_.row;
            rows_.push_back({row, sums});
            target_squares_.push_back(step_of(sums, plan_.target_.position(n, d, h, w)));
          });
    }

    void look_ahead(const Region& task, int64_t chunk, const std::optional<Region>& next) {
      lookahead_.restart();
      if (chunk + 1 == grid_.count(kSources)) epilogue_.announce(task, next, lookahead_);
      if (const std::optional<Region> coming = grid_.chunk_after(task, chunk, next)) {
        // Tasks with later targets find the source's points already made.
        if (coming->first[kTargets] == 0) source_.announce(*coming, lookahead_);
        if (!plan_.scheme_.shared_filters) {
          const WeightLayout& weights = plan_.weights_;
          weights.transfer(coming->size)
              .announce(weights.corner(weights_tensor_, *coming), lookahead_);
        }
      }
      lookahead_.set_pace();
    }

    const float* filters(const Region& region) {
      if (plan_.scheme_.shared_filters) {
        return shared_filters_ + grid_.number(region, kFilterLoops) * plan_.filters_.elements();
      }
      plan_.transform_filters(weights_tensor_, region, weights_.data(), own_filters_.data());
      return own_filters_.data();
    }

    void multiply(const Region& region, const float* source, const float* filters) {
      for (int64_t g = 0; g < region.size[kGroups]; ++g) {
        multiply_in_blocks(plan_.multiply_,
                           {.a = source + g * plan_.tile_[kSources],
                            .b = filters + g * plan_.filter_group_stride(),
                            .c = sums_.data() + g * plan_.columns_,
                            .rows = rows_,
                            .columns = columns_,
                            .steps = std::span(plan_.steps_).first(plan_.rows_of(region)),
                            .add = region.first[kSources] > 0,
                            .batch = {kPoints, plan_.source_.points().plane, plan_.filters_.plane,
                                      plan_.sums_.plane},
                            .lookahead = &lookahead_});
      }
    }

    bool finish(const Region& task) {
      const TargetLayout& target = plan_.target_;
      const float* bias = epilogue_.bias(task);
      // Whole groups follow one another with no gap, and are transformed as one.
      const bool joined = task.size[kTargets] == plan_.tile_[kTargets];
      bool finite = true;
      for (int64_t g = 0; g < (joined ? 1 : task.size[kGroups]); ++g) {
        finite &= plan_.transforms_.points_to_target(
            {.from = sums_.data() + g * plan_.columns_,
             .to = epilogue_.sums(task) + g * plan_.columns_,
             .from_strides = plan_.sums_.strides(),
             .to_strides = {target.phase_stride(kHeight), target.phase_stride(kWidth)},
             .squares = target_squares_,
             .vectors = std::ssize(columns_) * (joined ? task.size[kGroups] : 1),
             .bias = bias ? bias + g * plan_.columns_ : nullptr});
      }
      epilogue_.finish(task);
      return finite;
    }

    const Winograd& plan_;
    const Grid& grid_;
    void* weights_tensor_;
    const float* shared_filters_;
    SourceTile source_;
    Epilogue<float> epilogue_;
    Scratch<float> weights_;
    Scratch<float> source_points_;
    Scratch<float> own_filters_;
    Scratch<float> sums_;
    Lookahead lookahead_;
    Region held_;  ///< The patches whose points are in source_points_.
    std::vector<Line> rows_;
    std::vector<Line> columns_;
    std::vector<Step> squares_;
    std::vector<Step> target_squares_;
  };

  Scheme scheme_;
  Nest tile_;
  int64_t columns_;  ///< Target channels of one group of a tile, in whole vectors.
  PatchPoints source_;
  TargetLayout target_;
  WeightLayout weights_;
  BiasLayout bias_;
  PointsLayout filters_;
  PointsLayout sums_;
  std::vector<Step> steps_;
  std::vector<Step> filter_squares_;
  Transforms transforms_ = winograd_transforms();
  Multiply<float> multiply_ = multiply_kernel<float>();
};

}  // namespace

Offer offer_winograd(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass == Pass::weight) return Offer::decline("takes the forward and data passes");
  if (const char* reason = winograd_refusal(problem)) return Offer::decline(reason);

  Offer offer;
  for (const bool shared_filters : {true, false}) {
    Scheme scheme{PatchScheme(problem), shared_filters};
    std::string recipe = shared_filters ? "filters=shared" : "filters=own";
    for (const Tiling& tiling : tilings(scheme)) {
      scheme.grid = tiling.grid;
      offer.candidates.push_back(
          winograd_candidate<Winograd>(recipe, tiling.seconds, scheme, offer_gemm));
      recipe = concat(recipe, ',', kOneGroup);
    }
  }
  return offer;
}

}  // namespace faltung::cpu
