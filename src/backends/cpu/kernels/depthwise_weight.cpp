// The weight pass with one channel in each group, of any rank, stride and dilation.
//
// Lanes hold adjacent channels. The filter is cut into patches of at most twelve taps, whose sums
// stay in registers while a block of y, small enough for L1, slides past x. Positions at which a
// patch meets only padding are skipped. Memory bounds it up to 3x3, and then the multipliers do.
#include "backends/cpu/kernels/chains.hpp"
#include "backends/cpu/kernels/kernels.hpp"
#include "backends/cpu/kernels/lines.hpp"
#include "backends/cpu/kernels/weight_pass.hpp"
#include "backends/cpu/simd/slide.hpp"

namespace faltung::cpu {
namespace {

/// Positions that every patch visits before the next are begun.
constexpr int64_t kBlockPositions = 256;
/// Each combination of bands has patches of its own.
constexpr int64_t kMostTapsToTrim = 27;

template <class T>
class Patches {
 public:
  struct Tables {
    std::vector<Step> rows;
    std::vector<Correlation<T>> patches;
  };

  explicit Patches(const WeightLayouts& layouts)
      : layouts_(layouts),
        link_(std::min(link_of(layouts.scheme.stencil.axes[kWidth]),
                       layouts.scheme.grid.tile[kPositions + kWidth])) {
    const Sweep& width = layouts.scheme.stencil.axes[kWidth];
    for (const Piece& piece : pieces_of(layouts.scheme.stencil)) {
      for (const std::vector<Tap>& run : runs_of(*piece[kWidth], width, layouts.x, link_)) {
        for (std::span<const Tap> left = run; !left.empty();) {
          const int64_t taps =
              ceil_div(std::ssize(left), ceil_div(std::ssize(left), Correlation<T>::kMaxSums));
          add_patches(piece, left.first(taps));
          left = left.subspan(taps);
        }
      }
    }
  }

  void add(const Region& region, const WeightTiles<T>& tiles, Tables& tables) const {
    std::vector<Step>& rows = tables.rows;
    const int64_t width = region.size[kPositions + kWidth];
    const int64_t height = region.size[kPositions + kHeight];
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
            kernels_.correlate(tables.patches,
                               ceil_div(region.size[kGroups], layouts_.scheme.lanes()));
          }
        }
      }
      w += length * chains;
    }
  }

 private:
  struct Patch {
    std::vector<Step> filter_rows;
    int taps = 0;
    int64_t sums_step = 0;
    std::array<Range, 3> reach;  ///< The positions at which it meets x.
  };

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

  /// Stacks as many filter rows on a run of taps as there are registers for.
  void add_patches(const Piece& piece, std::span<const Tap> run) {
    const auto& [depth, height, width] = layouts_.scheme.stencil.axes;
    const auto most_rows = std::min<std::size_t>(Correlation<T>::kMaxSums / run.size(),
                                                 Correlation<T>::kMaxFilterRows);
    const Patch empty{
        .taps = static_cast<int>(run.size()),
        .sums_step =
            run.size() == 1 ? 0 : (run[1].index - run[0].index) * layouts_.sums.tap_stride(kWidth),
        .reach = {Range{}, Range{}, intersection(reach_of(run, width), piece[kWidth]->positions)}};
    std::size_t rows = 0;
    for (const Tap& d : piece[kDepth]->taps) {
      for (const Tap& h : piece[kHeight]->taps) {
        if (rows++ % most_rows == 0) patches_.push_back(empty);
        Patch& patch = patches_.back();
        patch.filter_rows.push_back(
            step_of(layouts_.x.tap({d, h, run[0]}), layouts_.sums.tap({d, h, run[0]})));
        patch.reach[kDepth] = hull(patch.reach[kDepth],
                                   intersection(depth.inside(d.offset), piece[kDepth]->positions));
        patch.reach[kHeight] = hull(
            patch.reach[kHeight], intersection(height.inside(h.offset), piece[kHeight]->positions));
      }
    }
  }

  /// The parts of the patches that lie in a block.
  void list_patches(const Region& region, const WeightTiles<T>& tiles, const Block& block,
                    std::vector<Correlation<T>>& list) const {
    list.clear();
    const SourceLayout& x = layouts_.x;
    const SourceLayout& y = layouts_.y;
    Correlation<T> correlation{.sums = tiles.sums,
                               .x_step = link_ * x.step(kWidth),
                               .y_step = link_ * y.step(kWidth),
                               .lookahead = tiles.lookahead};
    for (const Patch& patch : patches_) {
      const Range height =
          intersection(within(region, kHeight, patch.reach[kHeight]), block.height);
      Range links = within(region, kWidth, patch.reach[kWidth]).shifted(-block.w);
      if (link_ > 1) links = {floor_div(links.begin, link_), ceil_div(links.end, link_)};
      links = intersection(links, {0, block.length});
      if (height.empty() || links.empty() ||
          !within(region, kDepth, patch.reach[kDepth]).contains({block.d, block.d + 1}))
        continue;

      const int64_t w = block.w + links.begin * link_;
      correlation.x = tiles.x + x.position(block.n, block.d, height.begin, w);
      correlation.y = tiles.y + y.position(block.n, block.d, height.begin, w);
      correlation.rows = block.rows.first(height.size() * block.chains);
      correlation.filter_rows = patch.filter_rows;
      correlation.taps = patch.taps;
      correlation.length = links.size();
      correlation.sums_step = patch.sums_step;
      list.push_back(correlation);
    }
  }

  const WeightLayouts& layouts_;
  int64_t link_;
  std::vector<Patch> patches_;
  SlideKernels<T> kernels_ = slide_kernels<T>();
};

std::vector<Candidate> candidates_on(const Stencil& stencil, const Problem& problem,
                                     const char* recipe) {
  const Processor processor = current_processor();
  const int lanes = processor.lanes(problem.dtype);
  const auto format = [&](const Index& strides) {
    return SourceFormat{.order = kPixelMajor,
                        .group_granule = lanes,
                        .in_place = has_whole_vectors(stencil, strides, lanes)};
  };
  const WeightScheme scheme{problem,
                            processor,
                            stencil,
                            format(stencil.source),
                            format(stencil.target),
                            {.vectors = kGroup, .granule = lanes}};

  double taps = 1;
  for (Sweep sweep : stencil.axes) {
    sweep.trim();
    taps *= sweep.mean_taps();
  }
  const auto cycles = [&](const Grid& grid) {
    const auto vectors = static_cast<double>(ceil_div(grid.tile[kGroups], lanes));
    const auto width = static_cast<double>(grid.tile[kPositions + kWidth]);
    const double block = std::min<double>(
        width * static_cast<double>(grid.tile[kPositions + kHeight]), kBlockPositions);
    const double patch = 5.5 + 8 / width + (20 + 40 / vectors) / block;
    return static_cast<double>(grid.pixels()) * vectors * std::max(taps / 9, 0.8) * patch;
  };
  return weight_candidates(scheme, {.recipe = recipe,
                                    .granules = {1, lanes, 1, 1, 1, 1, 1},
                                    .cycles = cycles,
                                    .candidate = candidate_for<WeightPass<Patches>::Kernel>});
}

}  // namespace

Offer offer_depthwise_weight(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass != Pass::weight) return Offer::decline("takes the weight pass");
  if (const char* reason = depthwise_refusal(problem)) return Offer::decline(reason);
  std::optional<Stencil> stencil = stencil_of(problem);
  if (!stencil) return Offer::decline(kNoStencil);

  Offer offer{candidates_on(*stencil, problem, "")};
  // A patch rounds its reach to whole links, which would count some positions in two bands.
  const Sweep& width = stencil->axes[kWidth];
  if (has_whole_vectors(*stencil, stencil->source, current_processor().lanes(problem.dtype)) &&
      has_narrow_borders(width) && link_of(width) == 1 && taps(problem) <= kMostTapsToTrim) {
    for (Sweep& sweep : stencil->axes) sweep.trim();
    std::ranges::move(candidates_on(*stencil, problem, "trimmed"),
                      std::back_inserter(offer.candidates));
  }
  return offer;
}

}  // namespace faltung::cpu
