// The forward and data passes with one channel in each group, of any rank, stride and dilation.
// Groups of a few channels are taken as so many depthwise filters: see diagonals.hpp.
//
// Lanes hold adjacent channels, so that no size of image wastes any; a channels-first tile is then
// transposed on its way in and out. Or they hold a stretch of a row, which spares a large image
// that. A task owns a few channels over a box of positions. Most multiplies by padding are skipped.
// Memory bounds it up to 3x3, and then the multipliers do.
#include <bit>

#include "backends/cpu/families/depthwise/chains.hpp"
#include "backends/cpu/families/depthwise/diagonals.hpp"
#include "backends/cpu/families/depthwise/kernel.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/passes/weight_guard.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/tiles/epilogue.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

struct Scheme : TiledProblem {
  bool planar = false;   ///< Vectors run along the width.
  bool direct = false;   ///< Sums go straight to the tensor.
  bool clipped = false;  ///< Chains leave the padding out, so that the source is read in place.

  [[nodiscard]] int width() const { return group_width(stencil); }
  /// What one vector holds of the lanes' axis: positions, or whole groups.
  [[nodiscard]] int granule() const { return groups_in_vector(stencil, lanes()); }

  /// Whether the last vector along the lanes' axis is partly filled.
  [[nodiscard]] bool is_ragged() const {
    return stencil.extents[planar ? kPositions + kWidth : int{kGroups}] % granule() != 0;
  }
  /// Written in place such a vector steps back, and would add twice.
  [[nodiscard]] bool may_write_in_place() const {
    return !is_ragged() || !(problem.accumulate || problem.residual);
  }

  [[nodiscard]] SourceFormat source_format() const {
    if (planar) return {.order = kPlanar, .unit_step = true};
    // Each round reads the source again, so it had better stay in L1.
    const bool stays = width() == 1 || !crowds_cache(stencil.source, stencil.dtype);
    return {.order = kPixelMajor,
            .group_granule = granule(),
            .in_place = stays && fills_vectors(stencil, stencil.source, lanes()) &&
                        (direct || !is_ragged()),
            .clipped = clipped};
  }
  [[nodiscard]] TargetFormat target_format() const {
    return {.vectors = planar ? kSpace : kGroup, .granule = granule(), .in_place = direct};
  }
  [[nodiscard]] WeightFormat weight_format() const {
    return planar ? WeightFormat{} : WeightFormat{.vectors = kGroup, .granule = granule()};
  }

  /// The most taps in a run. A filter's are cut into as few as may be, of nearly equal length.
  [[nodiscard]] int run() const {
    const Sweep& along = stencil.axes[Walk(planar).along];
    const int64_t taps = ceil_div(along.kernel, std::max(along.source_step, along.target_step));
    return static_cast<int>(
        std::max<int64_t>(ceil_div(taps, ceil_div(taps, limits().run())), SlideLimits::kShortRun));
  }

  /// The most positions in a chain. In a plane each is another row of memory. Where memory is the
  /// bound, that makes long chains slower.
  [[nodiscard]] int chain() const {
    constexpr int kStreamingChain = 12;
    const int longest = limits().chain(run());
    return planar && taps(problem) <= 9 ? std::min(longest, kStreamingChain) : longest;
  }

  [[nodiscard]] SlideLimits limits() const { return {processor.registers, lanes()}; }

  /// Short chains would leave registers idle, which costs more than sharing loads saves.
  [[nodiscard]] int64_t link() const {
    constexpr int64_t kShortestChain = 6;
    const int along = Walk(planar).along;
    const int64_t link = link_of(stencil.axes[along]);
    return grid.tile[kPositions + along] / link >= kShortestChain ? link : 1;
  }

  /// Tasks follow the source through memory, unless there are diagonals to keep.
  [[nodiscard]] std::array<int, 5> task_loops() const {
    const auto [width, height, depth, batch] = kPixelLoops;
    if (group_width(stencil) > 1) return {width, height, depth, batch, kGroups};
    if (std::abs(stencil.source[kGroup]) == 1) return {kGroups, width, height, depth, batch};
    return {width, height, depth, kGroups, batch};
  }
};

std::vector<Tiling> tilings_of(const Scheme& scheme) {
  constexpr double kCopiesInCache = 2.5;  // The tile, where it came from, and part of the next.
  const Stencil& stencil = scheme.stencil;
  const SourceModel source(stencil, scheme.source_format());
  const auto rounds = static_cast<double>(scheme.width());
  const double taps = stencil.mean_taps();
  const auto phases = static_cast<double>(stencil.phases());
  const int along = kPositions + Walk(scheme.planar).along;
  const int in_lanes = scheme.planar ? kPositions + kWidth : int{kGroups};
  const Nest granules = scheme.planar ? Nest{1, 1, 1, 1, 1, 1, stencil.extents[in_lanes]}
                                      : channel_granules(stencil, scheme.lanes(), scheme.direct);

  const auto model = [&](const Grid& grid) {
    const Nest& tile = grid.tile;
    const TargetLayout target(stencil, scheme.target_format(), tile);
    const WeightLayout weights(stencil, scheme.weight_format(), tile);
    Nest chains = tile;
    chains[along] = ceil_div(tile[along], scheme.chain());
    chains[in_lanes] = ceil_div(tile[in_lanes], scheme.granule());
    const double count =
        static_cast<double>(Grid{.tile = chains}.pixels()) * static_cast<double>(chains[kGroups]);
    const double length = static_cast<double>(tile[along]) / static_cast<double>(chains[along]);
    const double tap_cycles = std::max((scheme.planar ? 0.65 : 0.55) * length, 4.0);
    const double set_up = scheme.planar ? static_cast<double>(tile[kGroups]) * (taps + 60) : 0;
    double packing = weights.transfer(tile).cycles(stencil.dtype);
    if (rounds > 1) {
      // Diagonals cost more to make, but serve a thread's next tasks too.
      packing += static_cast<double>(weights.elements());
      packing /= std::max(static_cast<double>(grid.count(kPixelLoops)) / 2, 1.0);
    }
    const double copies = kCopiesInCache - (source.in_place(tile) ? 1 : 0);
    return Estimate{
        .tasks = grid.count(scheme.task_loops()),
        .task_cycles = 500 + 30 * static_cast<double>(chains[along]) + source.cycles(tile) +
                       target.cycles(tile) + packing + set_up +
                       count * (rounds * (taps * tap_cycles + phases * 12) + phases * length),
        .bytes =
            copies * source.bytes(tile) +
            static_cast<double>(2 * target.elements() + weights.elements()) * stencil.sum_bytes()};
  };
  return list_tilings(stencil.extents, granules, model, scheme.runners_up);
}

template <class T>
class Depthwise {
 public:
  explicit Depthwise(Scheme scheme)
      : scheme_(std::move(scheme)),
        source_(scheme_.stencil, scheme_.source_format(), scheme_.grid.tile),
        target_(scheme_.stencil, scheme_.target_format(), scheme_.grid.tile),
        weights_(scheme_.stencil, scheme_.weight_format(), scheme_.grid.tile),
        bias_(scheme_.problem, scheme_.stencil, scheme_.grid.tile),
        walk_(scheme_.planar),
        link_(scheme_.link()),
        spread_(scheme_.planar ? scheme_.lanes() : 1) {
    const auto& axes = scheme_.stencil.axes;
    for (const Band& depth : axes[kDepth].bands) {
      for (const Band& across : axes[walk_.across].bands)
        sheets_.push_back(sheet_of(depth, across));
    }
    for (const Band& band : axes[walk_.along].bands) phases_.push_back(phase_of(band));
  }

  [[nodiscard]] std::size_t workspace_size() const { return 0; }

  void run(const Operands& operands, std::byte* /*workspace*/, const Context& context) const {
    const Grid& grid = scheme_.grid;
    const Problem& problem = scheme_.problem;
    const auto loops = scheme_.task_loops();
    share_tasks(grid.count(loops), context, [&](Tasks& tasks) {
      SourceTile source(source_, member(operands, source_of(problem)));
      Diagonals<T> weights(weights_, scheme_.width(), operands.w);
      const Epilogue<T> epilogue(target_, bias_, problem, operands);
      Tables tables;
      Lookahead lookahead;
      while (const auto task = tasks.next()) {
        const Region region = grid.select(grid.whole(), loops, *task);
        const std::optional<Region> next = grid.select(grid.whole(), loops, tasks.peek());
        lookahead.restart();
        epilogue.announce(region, next, lookahead);
        if (next) source.announce(*next, lookahead);
        lookahead.set_pace();
        list_chains(region, tables);
        epilogue.start(region);
        compute(region, {.source = source.load<T>(region),
                         .weights = weights.load(region),
                         .bias = epilogue.bias(region),
                         .target = epilogue.sums(region),
                         .chains = tables.chains,
                         .runs = tables.runs,
                         .source_step = link_ * source_.step(walk_.along),
                         .target_step = link_ * target_.step(walk_.along),
                         .groups = {scheme_.width(), weights_.stride(kOuter)},
                         .planar = scheme_.planar,
                         .add = epilogue.adds(),
                         .lookahead = &lookahead});
        epilogue.finish(region);
      }
    });
  }

 private:
  /// The positions, in depth and across the chains, that have the same rows of the filter.
  struct Sheet {
    Range depth;
    Range across;
    int64_t target = 0;  ///< The offset of their phase.
    std::vector<Step> filter_rows;
  };

  /// One band along the chains.
  struct Phase {
    const Band* band;
    std::vector<TapRun> runs;
    std::vector<Range> reaches;  ///< Where each run meets the source.
    std::vector<Range> insides;  ///< Where its first tap does.
  };

  /// One thread's chains.
  struct Tables {
    std::vector<Chain> chains;
    std::vector<TapRun> runs;  ///< Of each chain in turn.
    Range positions;           ///< That they cover.
  };

  [[nodiscard]] Sheet sheet_of(const Band& depth, const Band& across) const {
    Sheet sheet{depth.positions, across.positions,
                depth.phases.begin * target_.phase_stride(kDepth) +
                    across.phases.begin * target_.phase_stride(walk_.across)};
    for (const Tap& d : depth.taps) {
      for (const Tap& beside : across.taps) {
        sheet.filter_rows.push_back(
            step_of(source_.tap(kDepth, d.offset) + source_.tap(walk_.across, beside.offset),
                    spread_ * weights_.tap(walk_.taps(d, beside, {}))));
      }
    }
    return sheet;
  }

  [[nodiscard]] Phase phase_of(const Band& band) const {
    const int along = walk_.along;
    Phase phase{&band};
    for (const std::vector<Tap>& taps :
         runs_of(band, scheme_.stencil, along, source_, link_, scheme_.run())) {
      TapRun run{.source = static_cast<std::int32_t>(source_.tap(along, taps.front().offset))};
      for (const Tap& tap : taps) {
        run.weights[run.length++] =
            static_cast<std::int32_t>(spread_ * tap.index * weights_.tap_stride(along));
      }
      phase.runs.push_back(run);
      phase.reaches.push_back(reach_of(taps, scheme_.stencil.axes[along]));
      phase.insides.push_back(scheme_.stencil.axes[along].inside(taps.front().offset));
    }
    return phase;
  }

  /// Appends the runs that a chain has a use for.
  void list_runs(const Phase& phase, int64_t first, int64_t length,
                 std::vector<TapRun>& runs) const {
    for (std::size_t i = 0; i < phase.runs.size(); ++i) {
      if (intersection(phase.reaches[i], {first, first + (length - 1) * link_ + 1}).empty())
        continue;
      TapRun& run = runs.emplace_back(phase.runs[i]);
      if (scheme_.stencil.axes[walk_.along].padding_mode != PaddingMode::zeros) continue;
      const auto padding = padding_of(phase.insides[i], first, link_, length + run.length - 1);
      // A copy holds zeros there, and one vector of them is quicker to multiply than to skip.
      if (scheme_.clipped || std::popcount(padding) > 1) run.padding = padding;
    }
  }

  /// Covers a region from end to end with chains of nearly equal length.
  void list_chains(const Region& region, Tables& tables) const {
    const int along = walk_.along;
    const int64_t first = region.first[kPositions + along];
    const Range positions{first, first + region.size[kPositions + along]};
    if (std::exchange(tables.positions, positions) == positions) return;
    tables.chains.clear();
    tables.runs.clear();
    for (const Phase& phase : phases_) {
      const Range range = within(region, along, phase.band->positions);
      for (int64_t start = range.begin; start < std::min(range.end, range.begin + link_); ++start) {
        int64_t left = ceil_div(range.end - start, link_);
        for (int64_t j = start, parts = ceil_div(left, chain_); parts > 0; --parts) {
          const int64_t length = ceil_div(left, parts);
          const std::size_t begin = tables.runs.size();
          list_runs(phase, first + j, length, tables.runs);
          tables.chains.push_back({.source = j * source_.step(along),
                                   .target = j * target_.step(along) +
                                             phase.band->phases.begin * target_.phase_stride(along),
                                   .length = static_cast<int>(length),
                                   .first_run = begin,
                                   .runs = tables.runs.size() - begin});
          j += length * link_;
          left -= length;
        }
      }
    }
  }

  void compute(const Region& region, const Slide<T>& tiles) const {
    if (scheme_.planar) return compute_planes(region, tiles);
    Slide<T> rows = tiles;
    rows.source_row = source_.step(kHeight);
    rows.target_row = target_.step(kHeight);
    rows.elements =
        round_up(region.size[kGroups] * scheme_.width(), scheme_.direct ? 1 : scheme_.lanes());
    each_sheet(region, [&](int64_t n, const Sheet& sheet, Range depth, Range height) {
      rows.filter_rows = sheet.filter_rows;
      rows.rows = height.size();
      for (int64_t d = depth.begin; d < depth.end; ++d) {
        rows.source = tiles.source + source_.position(n, d, height.begin, 0);
        rows.target = tiles.target + target_.position(n, d, height.begin, 0) + sheet.target;
        kernels_.slide(rows);
      }
    });
  }

  /// Takes one channel at a time, with each of its weights spread over a vector. The kernel's rows
  /// are the slices in depth.
  void compute_planes(const Region& region, const Slide<T>& tiles) const {
    const int64_t taps = weights_.stride(kGroup);
    const Scratch<T> spread((taps + 1) * spread_);
    T* bias = spread.data() + taps * spread_;
    Slide<T> planes = tiles;
    planes.weights = spread.data();
    planes.bias = tiles.bias ? bias : nullptr;
    planes.source_row = source_.step(kDepth);
    planes.target_row = target_.step(kDepth);
    for (int64_t g = 0; g < region.size[kGroups]; ++g) {
      for (int64_t r = 0; r < taps; ++r) {
        std::fill_n(spread.data() + r * spread_, spread_, tiles.weights[g * taps + r]);
      }
      if (tiles.bias) std::fill_n(bias, spread_, tiles.bias[g * bias_.group_stride()]);
      each_sheet(region, [&](int64_t n, const Sheet& sheet, Range depth, Range width) {
        planes.filter_rows = sheet.filter_rows;
        planes.rows = depth.size();
        planes.elements = scheme_.direct ? width.size() : round_up(width.size(), spread_);
        planes.source =
            tiles.source + g * source_.stride(kGroup) + source_.position(n, depth.begin, 0, 0);
        planes.target = tiles.target + g * target_.stride(kGroup) +
                        target_.position(n, depth.begin, 0, 0) + sheet.target;
        kernels_.slide(planes);
      });
    }
  }

  /// Calls `visit(n, sheet, its depth, its range across the chains)` for those within a region.
  template <class Visitor>
  void each_sheet(const Region& region, Visitor visit) const {
    for (int64_t n = 0; n < region.size[kBatch]; ++n) {
      for (const Sheet& sheet : sheets_) {
        const Range depth = within(region, kDepth, sheet.depth);
        const Range across = within(region, walk_.across, sheet.across);
        if (!depth.empty() && !across.empty()) visit(n, sheet, depth, across);
      }
    }
  }

  Scheme scheme_;
  SourceLayout source_;
  TargetLayout target_;
  WeightLayout weights_;
  BiasLayout bias_;
  Walk walk_;
  int64_t link_;
  int64_t chain_ = scheme_.chain();
  int64_t spread_;  ///< Lanes that share a weight.
  std::vector<Sheet> sheets_;
  std::vector<Phase> phases_;
  SlideKernels<T> kernels_ = slide_kernels<T>();
};

void add_candidate(Scheme scheme, std::string_view options, Offer& offer) {
  const std::string recipe = concat("vectors=", scheme.planar ? "width" : "channels", options);
  for (const Tiling& tiling : tilings_of(scheme)) {
    scheme.grid = tiling.grid;
    offer.candidates.push_back(
        with_weight_guard(candidate_for<Depthwise>(recipe + tiling.option, tiling.seconds, scheme),
                          scheme.problem, scheme.stencil));
  }
}

void add_planar(Scheme scheme, Offer& offer) {
  const Stencil& stencil = scheme.stencil;
  const Sweep& width = stencil.axes[kWidth];
  scheme.planar = true;
  add_candidate(scheme, "", offer);
  scheme.direct = stencil.native() && stencil.target[kSpace + kWidth] == 1 && width.phases() == 1 &&
                  scheme.may_write_in_place();
  if (scheme.direct) add_candidate(scheme, ",direct", offer);
}

void add_pixel_major(Scheme scheme, Offer& offer) {
  const Stencil& stencil = scheme.stencil;
  add_candidate(scheme, "", offer);
  scheme.direct =
      fills_vectors(stencil, stencil.target, scheme.lanes()) && scheme.may_write_in_place();
  if (!scheme.direct) return;
  add_candidate(scheme, ",direct", offer);
  if (scheme.source_format().in_place && has_narrow_borders(stencil.axes[kWidth])) {
    scheme.clipped = true;
    add_candidate(scheme, ",direct,clipped", offer);
  }
}

}  // namespace

Offer offer_depthwise(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass == Pass::weight) return Offer::decline("takes the forward and data passes");
  if (const char* reason = depthwise_refusal(problem)) return Offer::decline(reason);
  if (const char* reason = stencil_refusal(problem)) return Offer::decline(reason);
  const Stencil stencil = stencil_of(problem);

  Scheme scheme{{request, stencil}};
  auto& [depth, height, width] = scheme.stencil.axes;
  for (Sweep& sweep : scheme.stencil.axes) sweep.separate_phases();
  // Trimming makes a table of filter rows for each pair of bands, so it is kept to plain sizes.
  constexpr int64_t kMaxRowsToTrim = 128;
  const bool trim = depth.kernel * height.kernel <= kMaxRowsToTrim;

  Offer offer;
  if (trim) depth.trim();
  if (suits_planar(stencil, scheme.lanes())) add_planar(scheme, offer);
  if (trim) height.trim();
  add_pixel_major(scheme, offer);
  return offer;
}

}  // namespace faltung::cpu
