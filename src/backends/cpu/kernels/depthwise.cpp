// The forward and data passes with one channel in each group, of any rank, stride and dilation.
//
// Lanes hold adjacent channels, so no size of image wastes any; a channels-first tile is turned on
// its way in and out. A task owns a few vectors of channels over a box of positions. Filter rows
// and runs of taps that meet only padding are skipped. Memory bounds it up to 3x3, and then the
// multipliers do.
#include "backends/cpu/kernels/candidate.hpp"
#include "backends/cpu/kernels/chains.hpp"
#include "backends/cpu/kernels/kernels.hpp"
#include "backends/cpu/kernels/lines.hpp"
#include "backends/cpu/simd/slide.hpp"
#include "backends/cpu/tiles/target.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {
namespace {

struct Scheme {
  Problem problem;
  Processor processor;
  Stencil stencil;
  bool direct = false;  ///< Sums go straight to the tensor.
  Grid grid;

  [[nodiscard]] int lanes() const { return processor.lanes(stencil.dtype); }
  [[nodiscard]] SourceFormat source_format() const {
    return {
        .order = kPixelMajor, .group_granule = lanes(), .in_place = whole_vectors(stencil.source)};
  }
  [[nodiscard]] TargetFormat target_format() const {
    return {.vectors = kGroup, .granule = lanes(), .in_place = direct};
  }
  [[nodiscard]] bool whole_vectors(const Index& strides) const {
    return has_whole_vectors(stencil, strides, lanes());
  }

  /// Short chains would leave registers idle, which costs more than sharing loads saves.
  [[nodiscard]] int64_t link(const Nest& tile) const {
    constexpr int64_t kShortestChain = 6;
    const int64_t link = link_of(stencil.axes[kWidth]);
    return tile[kPositions + kWidth] / link >= kShortestChain ? link : 1;
  }

  /// Tasks follow the source through memory.
  [[nodiscard]] std::array<int, 5> task_loops() const {
    const auto [width, height, depth, batch] = kPixelLoops;
    if (std::abs(stencil.source[kGroup]) == 1) return {kGroups, width, height, depth, batch};
    return {width, height, depth, kGroups, batch};
  }
};

Tiling tile(const Scheme& scheme) {
  constexpr double kCopiesInCache = 2.5;  // The tile, where it came from, and part of the next.
  const Stencil& stencil = scheme.stencil;
  const SourceModel source(stencil, scheme.source_format());
  const double taps = stencil.mean_taps();
  const auto phases = static_cast<double>(stencil.phases());

  return choose_tiling(stencil.extents, {1, scheme.lanes(), 1, 1, 1, 1, 1}, [&](const Grid& grid) {
    const Nest& tile = grid.tile;
    const TargetLayout target(stencil, scheme.target_format(), tile);
    const WeightLayout weights(stencil, {.vectors = kGroup, .granule = scheme.lanes()}, tile);
    const int64_t width = tile[kPositions + kWidth];
    const auto vectors = static_cast<double>(ceil_div(tile[kGroups], scheme.lanes()));
    const auto chains_in_row = static_cast<double>(ceil_div(width, Chain::kMaxLength));
    const double chains = static_cast<double>(grid.pixels() / width) * chains_in_row;
    const double length = static_cast<double>(width) / chains_in_row;
    const double tap_cycles = std::max(0.55 * length, 4.0);
    const double arithmetic =
        chains * (phases * 15 + vectors * (taps * tap_cycles + phases * (length + 8)));
    return Estimate{
        .tasks = grid.count(scheme.task_loops()),
        .task_cycles = 500 + 30 * chains_in_row + source.cycles(tile) + target.cycles(tile) +
                       weights.transfer(tile).cycles(stencil.dtype) + arithmetic,
        .bytes =
            kCopiesInCache * source.bytes(tile) +
            static_cast<double>(2 * target.elements() + weights.elements()) * stencil.sum_bytes()};
  });
}

template <class T>
class Depthwise {
 public:
  explicit Depthwise(Scheme scheme)
      : scheme_(std::move(scheme)),
        source_(scheme_.stencil, scheme_.source_format(), scheme_.grid.tile),
        target_(scheme_.stencil, scheme_.target_format(), scheme_.grid.tile),
        weights_(scheme_.stencil, {.vectors = kGroup, .granule = scheme_.lanes()},
                 scheme_.grid.tile),
        bias_(scheme_.problem, scheme_.stencil, scheme_.grid.tile),
        link_(scheme_.link(scheme_.grid.tile)) {
    const auto& [depth, height, width] = scheme_.stencil.axes;
    for (const Band& in_depth : depth.bands) {
      for (const Band& in_height : height.bands) sheets_.push_back(sheet_of(in_depth, in_height));
    }
    for (const Band& band : width.bands) phases_.push_back(phase_of(band));
  }

  [[nodiscard]] std::size_t workspace_size() const { return 0; }

  void run(const Operands& operands, std::byte* /*workspace*/, const Context& context) const {
    const Grid& grid = scheme_.grid;
    const Problem& problem = scheme_.problem;
    const auto loops = scheme_.task_loops();
    share_tasks(grid.count(loops), context, [&](Tasks& tasks) {
      const Roles roles(problem.pass, operands);
      SourceTile source(source_, roles.source);
      const TargetTile<T> target(target_, roles.target, problem.accumulate);
      WeightTile<T> weights(weights_, operands.w);
      BiasTile<T> bias(bias_, problem, operands);
      std::vector<Chain> chains;
      Lookahead lookahead;
      while (const auto task = tasks.next()) {
        const Region region = grid.select(grid.whole(), loops, *task);
        const std::optional<Region> next = grid.select(grid.whole(), loops, tasks.peek());
        lookahead.restart();
        target.announce(region, next, lookahead);
        if (next) source.announce(*next, lookahead);
        lookahead.set_pace();
        list_chains(region, chains);
        compute(region, {.source = source.load<T>(region),
                         .weights = weights.load(region),
                         .bias = bias.load(region),
                         .target = target.sums(region),
                         .chains = chains,
                         .source_step = link_ * source_.step(kWidth),
                         .target_step = link_ * target_.step(kWidth),
                         .source_row = source_.step(kHeight),
                         .target_row = target_.step(kHeight),
                         .vectors = ceil_div(region.size[kGroups], scheme_.lanes()),
                         .add = target.adds(),
                         .lookahead = &lookahead});
        target.store(region);
      }
    });
  }

 private:
  /// The rows of the target that have the same rows of the filter.
  struct Sheet {
    Range depth;
    Range height;
    int64_t target = 0;  ///< The offset of their phase.
    std::vector<Step> filter_rows;
  };

  /// One phase of the width.
  struct Phase {
    const Band* band;
    std::vector<TapRun> runs;
    std::vector<Range> reaches;  ///< Where each run meets the source.
  };

  [[nodiscard]] Sheet sheet_of(const Band& depth, const Band& height) const {
    Sheet sheet{depth.positions, height.positions,
                depth.phases.begin * target_.phase_stride(kDepth) +
                    height.phases.begin * target_.phase_stride(kHeight)};
    for (const Tap& d : depth.taps) {
      for (const Tap& h : height.taps) {
        sheet.filter_rows.push_back(
            step_of(source_.tap(kDepth, d.offset) + source_.tap(kHeight, h.offset),
                    weights_.tap({d, h, Tap{}})));
      }
    }
    return sheet;
  }

  [[nodiscard]] Phase phase_of(const Band& band) const {
    const Sweep& width = scheme_.stencil.axes[kWidth];
    const auto long_runs = runs_of(band, width, source_, link_);
    std::vector<std::span<const Tap>> runs;
    for (std::span<const Tap> left : long_runs) {
      while (!left.empty()) {
        runs.push_back(
            left.first(ceil_div(std::ssize(left), ceil_div(std::ssize(left), TapRun::kMaxLength))));
        left = left.subspan(runs.back().size());
      }
    }
    std::ranges::sort(runs, {}, [](std::span<const Tap> run) { return run.front().offset; });

    Phase phase{&band};
    for (const std::span<const Tap> taps : runs) {
      TapRun run{.source = static_cast<std::int32_t>(source_.tap(kWidth, taps.front().offset))};
      for (const Tap& tap : taps) {
        run.weights[run.length++] =
            static_cast<std::int32_t>(tap.index * weights_.tap_stride(kWidth));
      }
      phase.runs.push_back(run);
      phase.reaches.push_back(reach_of(taps, width));
    }
    return phase;
  }

  /// The runs of a phase, without those at either end that these positions have no use for.
  static std::span<const TapRun> runs_for(const Phase& phase, Range positions) {
    std::size_t begin = 0;
    std::size_t end = phase.runs.size();
    while (begin < end && intersection(phase.reaches[begin], positions).empty()) ++begin;
    while (begin < end && intersection(phase.reaches[end - 1], positions).empty()) --end;
    return std::span(phase.runs).subspan(begin, end - begin);
  }

  /// Covers one row of a region with chains of nearly equal length.
  void list_chains(const Region& region, std::vector<Chain>& chains) const {
    chains.clear();
    for (const Phase& phase : phases_) {
      const Range width = within(region, kWidth, phase.band->positions);
      for (int64_t start = width.begin; start < std::min(width.end, width.begin + link_); ++start) {
        int64_t left = ceil_div(width.end - start, link_);
        for (int64_t w = start, parts = ceil_div(left, Chain::kMaxLength); parts > 0; --parts) {
          const int64_t length = ceil_div(left, parts);
          const Range positions =
              Range{w, w + (length - 1) * link_ + 1}.shifted(region.first[kPositions + kWidth]);
          chains.push_back({.source = w * source_.step(kWidth),
                            .target = w * target_.step(kWidth) +
                                      phase.band->phases.begin * target_.phase_stride(kWidth),
                            .length = static_cast<int>(length),
                            .runs = runs_for(phase, positions)});
          w += length * link_;
          left -= length;
        }
      }
    }
  }

  void compute(const Region& region, const Slide<T>& tiles) const {
    Slide<T> rows = tiles;
    for (int64_t n = 0; n < region.size[kBatch]; ++n) {
      for (const Sheet& sheet : sheets_) {
        const Range depth = within(region, kDepth, sheet.depth);
        const Range height = within(region, kHeight, sheet.height);
        if (height.empty()) continue;
        rows.rows = height.size();
        rows.filter_rows = sheet.filter_rows;
        for (int64_t d = depth.begin; d < depth.end; ++d) {
          rows.source = tiles.source + source_.position(n, d, height.begin, 0);
          rows.target = tiles.target + target_.position(n, d, height.begin, 0) + sheet.target;
          kernels_.slide(rows);
        }
      }
    }
  }

  Scheme scheme_;
  SourceLayout source_;
  TargetLayout target_;
  WeightLayout weights_;
  BiasLayout bias_;
  int64_t link_;
  std::vector<Sheet> sheets_;
  std::vector<Phase> phases_;
  SlideKernels<T> kernels_ = slide_kernels<T>();
};

}  // namespace

Offer offer_depthwise(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass == Pass::weight) return Offer::decline("takes the forward and data passes");
  if (const char* reason = depthwise_refusal(problem)) return Offer::decline(reason);
  std::optional<Stencil> stencil = stencil_of(problem);
  if (!stencil) return Offer::decline(kNoStencil);

  // Trimming makes a table of filter rows for each pair of bands, so it is kept to plain sizes.
  constexpr int64_t kMostRowsToTrim = 128;
  auto& [depth, height, width] = stencil->axes;
  for (Sweep& sweep : stencil->axes) sweep.separate_phases();
  if (depth.kernel * height.kernel <= kMostRowsToTrim) {
    depth.trim();
    height.trim();
  }

  Offer offer;
  const auto add = [&](const char* recipe, Scheme scheme) {
    const Tiling tiling = tile(scheme);
    scheme.grid = tiling.grid;
    offer.candidates.push_back(
        candidate_for<Depthwise>(recipe, problem.dtype, tiling.seconds, scheme));
  };
  Scheme scheme{problem, current_processor(), *stencil};
  add("", scheme);
  if (!scheme.whole_vectors(stencil->target)) return offer;
  scheme.direct = true;
  add("direct", scheme);
  if (scheme.whole_vectors(stencil->source) && has_narrow_borders(width)) {
    scheme.stencil.axes[kWidth].trim();
    add("direct,trimmed", scheme);
  }
  return offer;
}

}  // namespace faltung::cpu
