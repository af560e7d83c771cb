// The weight pass with one channel in each group, of any rank, stride and dilation. Groups of
// a few channels take one such pass for each of a group's channels of y.
//
// The filter is cut into patches of at most twelve taps, whose sums stay in registers while a block
// of y slides past x. Lanes hold adjacent channels, or else a stretch of a
// row, and are then summed at the end. Positions at which a patch meets only padding are skipped.
// Memory bounds it up to 3x3, and then the multipliers do.
#include "backends/cpu/families/depthwise/chains.hpp"
#include "backends/cpu/families/depthwise/kernel.hpp"
#include "backends/cpu/passes/weight_pass.hpp"
#include "backends/cpu/solvers.hpp"

namespace faltung::cpu {
namespace {

/// Positions that every patch visits before the next are begun.
constexpr int64_t kBlockPositions = 1024;
/// Each combination of bands has patches of its own.
constexpr int64_t kMaxTapsToTrim = 27;

/// Some rows of the filter by one run of taps.
struct Patch {
  std::vector<Step> filter_rows;
  int taps = 0;
  int64_t sums_step = 0;
  std::array<Range, 3> reach;  ///< The positions at which it meets x.
  Range inside;                ///< Those along the chains at which its first tap does.
};

/// A filter's patches.
template <class T>
class Patches {
 public:
  Patches(const WeightLayouts& layouts, bool planar)
      : layouts_(layouts),
        walk_(planar),
        link_(std::min(link_of(layouts.scheme.stencil.axes[walk_.along]),
                       layouts.scheme.grid.tile[kPositions + walk_.along])),
        spread_(planar ? layouts.scheme.lanes() : 1) {
    const Stencil& stencil = layouts.scheme.stencil;
    for (const Piece& piece : pieces_of(stencil)) {
      for (const std::vector<Tap>& run : runs_of(*piece[walk_.along], stencil, walk_.along,
                                                 layouts.x, link_, Correlation<T>::kMaxSums)) {
        add(piece, run);
      }
    }
  }

  [[nodiscard]] int64_t link() const { return link_; }

  /// Calls `visit(patch, a correlation that lacks only its positions)` for the patches that meet x
  /// in one slice of a region.
  template <class Visitor>
  void each(const Region& region, int64_t d, const WeightTiles<T>& tiles, Visitor visit) const {
    for (const Patch& patch : patches_) {
      if (!within(region, kDepth, patch.reach[kDepth]).contains({d, d + 1})) continue;
      visit(patch, Correlation<T>{.x = tiles.x,
                                  .y = tiles.y,
                                  .sums = tiles.sums,
                                  .filter_rows = patch.filter_rows,
                                  .taps = patch.taps,
                                  .x_step = link_ * layouts_.x.step(walk_.along),
                                  .y_step = link_ * layouts_.y.step(walk_.along),
                                  .sums_step = patch.sums_step,
                                  .lookahead = tiles.lookahead});
    }
  }

 private:
  /// Stacks as many filter rows on a run of taps as there are registers for.
  void add(const Piece& piece, std::span<const Tap> run) {
    const auto reach = [&](int axis, std::span<const Tap> taps) {
      return intersection(reach_of(taps, layouts_.scheme.stencil.axes[axis]),
                          piece[axis]->positions);
    };
    const auto most_rows = std::min<std::size_t>(Correlation<T>::kMaxSums / run.size(),
                                                 Correlation<T>::kMaxFilterRows);
    const int64_t gap = run.size() == 1 ? 0 : run[1].index - run[0].index;
    Patch empty{.taps = static_cast<int>(run.size()),
                .sums_step = spread_ * gap * layouts_.sums.tap_stride(walk_.along)};
    empty.reach[walk_.along] = reach(walk_.along, run);
    empty.inside = layouts_.scheme.stencil.axes[walk_.along].inside(run.front().offset);
    std::size_t rows = 0;
    for (const Tap& d : piece[kDepth]->taps) {
      for (const Tap& beside : piece[walk_.across]->taps) {
        if (rows++ % most_rows == 0) patches_.push_back(empty);
        Patch& patch = patches_.back();
        const std::array<Tap, 3> taps = walk_.taps(d, beside, run[0]);
        patch.filter_rows.push_back(
            step_of(layouts_.x.tap(taps), spread_ * layouts_.sums.tap(taps)));
        for (const int axis : {int{kDepth}, walk_.across}) {
          patch.reach[axis] = hull(patch.reach[axis], reach(axis, {&taps[axis], 1}));
        }
      }
    }
  }

  const WeightLayouts& layouts_;
  Walk walk_;
  int64_t link_;
  int64_t spread_;  ///< Lanes that share a tap.
  std::vector<Patch> patches_;
};

/// The arithmetic where lanes hold adjacent channels.
template <class T>
class ChannelsInLanes {
 public:
  struct Tables {
    std::vector<Step> rows;
    std::vector<Correlation<T>> patches;
  };

  explicit ChannelsInLanes(const WeightLayouts& layouts)
      : layouts_(layouts), patches_(layouts, false), link_(patches_.link()) {}

  void add(const Region& region, const WeightTiles<T>& tiles, Tables& tables) const {
    std::vector<Step>& rows = tables.rows;
    const int64_t width = region.size[kPositions + kWidth];
    const int64_t height = region.size[kPositions + kHeight];
    // With fewer, the tiles are copies, which have room for a whole vector.
    const int64_t channels =
        std::max<int64_t>(region.size[kGroups] * groups_.width, layouts_.scheme.lanes());
    for (int64_t w = 0; w < width;) {
      // Whole links while there are any, and then the positions that are left, as chains of one.
      const int64_t chains = std::min(link_, width - w);
      const int64_t length = std::min((width - w) / chains, kBlockPositions);
      const int64_t rows_in_block = ceil_div(
          height, ceil_div(height, std::max<int64_t>(kBlockPositions / (length * chains), 1)));
      rows.clear();
      for (int64_t h = 0; h < rows_in_block; ++h) {
        for (int64_t chain = 0; chain < chains; ++chain) {
          rows.push_back(
              step_of(layouts_.x.position(0, 0, h, chain), layouts_.y.position(0, 0, h, chain)));
        }
      }
      for (int64_t n = 0; n < region.size[kBatch]; ++n) {
        for (int64_t d = 0; d < region.size[kPositions + kDepth]; ++d) {
          for (int64_t h = 0; h < height; h += rows_in_block) {
            list_patches(region, tiles,
                         {n, d, {h, std::min(h + rows_in_block, height)}, w, chains, length, rows},
                         tables.patches);
            kernels_.correlate(tables.patches, channels, groups_);
          }
        }
      }
      w += length * chains;
    }
  }

 private:
  /// Some rows of one slice of a region, each with `chains` chains of `length` from position `w`.
  struct Block {
    int64_t n;
    int64_t d;
    Range height;
    int64_t w;
    int64_t chains;
    int64_t length;
    std::span<const Step> rows;
  };

  /// The parts of the patches that lie in a block.
  void list_patches(const Region& region, const WeightTiles<T>& tiles, const Block& block,
                    std::vector<Correlation<T>>& list) const {
    list.clear();
    patches_.each(region, block.d, tiles, [&](const Patch& patch, Correlation<T> part) {
      const Range height =
          intersection(within(region, kHeight, patch.reach[kHeight]), block.height);
      Range links = within(region, kWidth, patch.reach[kWidth]).shifted(-block.w);
      if (link_ > 1) links = {floor_div(links.begin, link_), ceil_div(links.end, link_)};
      links = intersection(links, {0, block.length});
      if (height.empty() || links.empty()) return;

      const int64_t w = block.w + links.begin * link_;
      part.x += layouts_.x.position(block.n, block.d, height.begin, w);
      part.y += layouts_.y.position(block.n, block.d, height.begin, w);
      part.rows = block.rows.first(height.size() * block.chains);
      part.length = links.size();
      if (skips_padding_) {
        const Range inside = patch.inside.shifted(-region.first[kPositions + kWidth] - w);
        part.begin = inside.begin;
        part.end = inside.end;
      }
      list.push_back(part);
    });
  }

  const WeightLayouts& layouts_;
  Patches<T> patches_;
  int64_t link_;
  LaneGroups groups_{group_width(layouts_.scheme.stencil), layouts_.sums.stride(kOuter)};
  /// With longer links the chains of a row would each meet the padding at a place of their own.
  bool skips_padding_ = link_of(layouts_.scheme.stencil.axes[kWidth]) == 1 &&
                        layouts_.scheme.stencil.axes[kWidth].reads_zeros();
  SlideKernels<T> kernels_ = slide_kernels<T>();
};

/// The arithmetic where lanes hold a stretch of a row. A row that vectors do not fill ends with one
/// that steps back. It has sums of its own, of which the lanes that it repeats are left out.
template <class T>
class RowsInLanes {
 public:
  using Tables = std::vector<Correlation<T>>;

  explicit RowsInLanes(const WeightLayouts& layouts)
      : layouts_(layouts),
        patches_(layouts, true),
        lanes_(layouts.scheme.lanes()),
        width_(layouts.scheme.grid.tile[kPositions + kWidth]),
        taps_(layouts.sums.stride(kGroup)) {
    for (int64_t w = 0; w < width_; w += lanes_) {
      const int64_t first = std::min(w, width_ - lanes_);
      (first == w ? whole_ : ragged_).push_back(step_of(first, first));
    }
  }

  void add(const Region& region, const WeightTiles<T>& tiles, Tables& parts) const {
    const int64_t height = region.size[kPositions + kHeight];
    const int64_t most_rows = std::max(kBlockPositions * lanes_ / width_, 12 * patches_.link());
    const int64_t rows = ceil_div(height, ceil_div(height, most_rows));
    const Scratch<T> spread(2 * taps_ * lanes_);
    for (int64_t g = 0; g < region.size[kGroups]; ++g) {
      std::fill_n(spread.data(), 2 * taps_ * lanes_, T{});
      const WeightTiles<T> channel{tiles.x + g * layouts_.x.stride(kGroup),
                                   tiles.y + g * layouts_.y.stride(kGroup), spread.data(),
                                   tiles.lookahead};
      for (int64_t n = 0; n < region.size[kBatch]; ++n) {
        for (int64_t h = 0; h < height; h += rows) {
          for (int64_t d = 0; d < region.size[kPositions + kDepth]; ++d) {
            list_patches(region, channel, n, d, {h, h + rows}, parts);
            kernels_.correlate(parts, lanes_, {});
          }
        }
      }
      add_lanes(spread.data(), tiles.sums + g * taps_);
    }
  }

 private:
  void list_patches(const Region& region, const WeightTiles<T>& tiles, int64_t n, int64_t d,
                    Range rows, Tables& parts) const {
    const int64_t link = patches_.link();
    parts.clear();
    patches_.each(region, d, tiles, [&](const Patch& patch, const Correlation<T>& whole) {
      const Range height = intersection(within(region, kHeight, patch.reach[kHeight]), rows);
      for (int64_t h = height.begin; h < std::min(height.end, height.begin + link); ++h) {
        Correlation<T> chain = whole;
        chain.x += layouts_.x.position(n, d, h, 0);
        chain.y += layouts_.y.position(n, d, h, 0);
        chain.length = ceil_div(height.end - h, link);
        chain.rows = whole_;
        parts.push_back(chain);
        chain.rows = ragged_;
        chain.sums += taps_ * lanes_;
        if (!ragged_.empty()) parts.push_back(chain);
      }
    });
  }

  void add_lanes(const T* spread, T* sums) const {
    const T* ragged = spread + taps_ * lanes_;
    for (int64_t r = 0; r < taps_; ++r) {
      const int64_t end = (r + 1) * lanes_;
      sums[r] += std::reduce(spread + end - lanes_, spread + end) +
                 std::reduce(ragged + end - width_ % lanes_, ragged + end);
    }
  }

  const WeightLayouts& layouts_;
  Patches<T> patches_;
  int64_t lanes_;
  int64_t width_;
  int64_t taps_;             ///< Room for one channel's.
  std::vector<Step> whole_;  ///< Where each vector of a row starts.
  std::vector<Step> ragged_;
  SlideKernels<T> kernels_ = slide_kernels<T>();
};

/// Cycles for one vector of positions, in chains of this length.
double cycles_per_vector(double taps, double length) {
  return std::max(taps / 9, 0.8) * (5.5 + 12 / length);
}

double taps_without_padding(const Stencil& stencil) {
  double taps = 1;
  for (Sweep sweep : stencil.axes) {
    sweep.trim();
    taps *= sweep.mean_taps();
  }
  return taps;
}

std::vector<Candidate> pixel_major_candidates(WeightScheme scheme, bool clipped) {
  const Stencil& stencil = scheme.stencil;
  const int lanes = scheme.lanes();
  const int granule = groups_in_vector(stencil, lanes);
  scheme.x = scheme.y = {.order = kPixelMajor, .group_granule = granule};
  // Ragged channels are read in place only with the padding left out, since they cannot be cut.
  const bool in_place = clipped || stencil.extents[kGroups] % granule == 0;
  scheme.x.in_place = in_place && fills_vectors(stencil, stencil.source, lanes);
  scheme.x.clipped = clipped;
  scheme.y.in_place = in_place && fills_vectors(stencil, stencil.target, lanes) &&
                      !crowds_cache(stencil.target, stencil.dtype);
  scheme.sums = {.vectors = kGroup, .granule = granule};
  const double taps = taps_without_padding(stencil);
  const auto cycles = [&](const Grid& grid) {
    const auto vectors =
        static_cast<double>(ceil_div(grid.tile[kGroups], granule) * group_width(stencil));
    const auto width = static_cast<double>(grid.tile[kPositions + kWidth]);
    const double block = std::min<double>(
        width * static_cast<double>(grid.tile[kPositions + kHeight]), kBlockPositions);
    return static_cast<double>(grid.pixels()) * vectors *
           (cycles_per_vector(taps, width) + std::max(taps / 9, 0.8) * (20 + 40 / vectors) / block);
  };
  return weight_candidates(scheme,
                           {.recipe = clipped ? "vectors=channels,clipped" : "vectors=channels",
                            .granules = channel_granules(stencil, lanes, in_place),
                            .cycles = cycles,
                            .candidate = candidate_for<WeightPass<ChannelsInLanes>::Kernel>});
}

std::vector<Candidate> planar_candidates(WeightScheme scheme) {
  const Stencil& stencil = scheme.stencil;
  const int64_t width = stencil.extents[kPositions + kWidth];
  scheme.x = {.order = kPlanar, .unit_step = true};
  scheme.y = {.order = kPlanar, .in_place = stencil.target[kSpace + kWidth] == 1};
  const double taps = taps_without_padding(stencil);
  const auto cycles = [&](const Grid& grid) {
    const auto height = static_cast<double>(grid.tile[kPositions + kHeight]);
    const auto rows = static_cast<double>(grid.pixels()) / static_cast<double>(width);
    const auto vectors = static_cast<double>(ceil_div(width, scheme.lanes()));
    return static_cast<double>(grid.tile[kGroups]) *
           (1.15 * rows * vectors * cycles_per_vector(taps, height) +
            taps * (12 * rows / height + 20));
  };
  return weight_candidates(scheme, {.recipe = "vectors=width",
                                    .granules = {1, 1, 1, 1, 1, 1, width},
                                    .cycles = cycles,
                                    .candidate = candidate_for<WeightPass<RowsInLanes>::Kernel>});
}

}  // namespace

Offer offer_depthwise_weight(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass != Pass::weight) return Offer::decline("takes the weight pass");
  if (const char* reason = depthwise_refusal(problem)) return Offer::decline(reason);
  if (const char* reason = stencil_refusal(problem)) return Offer::decline(reason);
  const Stencil stencil = stencil_of(problem);

  WeightScheme scheme{{request, stencil}};
  Offer offer{pixel_major_candidates(scheme, false)};
  const auto more = std::back_inserter(offer.candidates);
  if (suits_planar(stencil, scheme.lanes())) std::ranges::move(planar_candidates(scheme), more);

  const Sweep& width = stencil.axes[kWidth];
  if (fills_vectors(stencil, stencil.source, scheme.lanes()) && has_narrow_borders(width) &&
      link_of(width) == 1 && taps(problem) <= kMaxTapsToTrim) {
    for (const int axis : {kDepth, kHeight}) scheme.stencil.axes[axis].trim();
    std::ranges::move(pixel_major_candidates(scheme, true), more);
  }
  return offer;
}

}  // namespace faltung::cpu
