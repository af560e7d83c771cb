// The forward and data passes of any problem, as an implicit matrix product.
//
// A task owns a tile of positions and target channels. It takes the source channels a chunk at a
// time, brings that chunk of the source and of the weights into L2, and sums over (channel, tap).
// Vectors run either along the target channels, which suits channels-last and small images, or
// along the width, which suits channels-first and few channels. The multipliers bound it, except
// where the sum is so short that the target's memory does. Weights that take several chunks may be
// copied once, into the workspace, instead of by every task. With the bf16 dot product, a pair of
// source channels counts as one.
#include "backends/cpu/families/gemm/long_filter.hpp"
#include "backends/cpu/families/gemm/offset_tables.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/passes/weight_guard.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/tiles/epilogue.hpp"
#include "backends/cpu/tiles/pairing.hpp"
#include "backends/cpu/tiles/source.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

/// Positions vary fastest, so that a thread's next task finds its weights in place.
constexpr std::array<int, 6> kTaskLoops{
    kPositions + kWidth, kPositions + kHeight, kPositions + kDepth, kBatch, kTargets, kGroups};

/// One way to lay a problem onto the product.
struct Scheme : TiledProblem {
  bool planar = false;   ///< Vectors run along the width.
  bool direct = false;   ///< Sums go straight to the tensor.
  bool clipped = false;  ///< No tap meets the padding, so that the source is read in place.
  bool shared_weights = false;

  [[nodiscard]] std::string recipe() const {
    return concat("vectors=", planar ? "width" : "channels", direct ? ",direct" : "",
                  clipped ? ",clipped" : "", stencil.holds_pairs ? ",pairs" : "",
                  shared_weights ? ",filters=shared" : "");
  }

  [[nodiscard]] int64_t width_granule() const { return planar ? 2 * lanes() : 1; }

  /// Whether the kernel rounds its sums to bf16, so that it must form each in one go.
  [[nodiscard]] bool rounds() const { return direct && !stencil.native(); }

  /// Whether each row of a tile goes on into the next, in the source and the target alike.
  [[nodiscard]] bool rows_join() const {
    const Sweep& width = stencil.axes[kWidth];
    return width.bands.size() == 1 && width.bands.front().taps.size() <= 1;
  }

  [[nodiscard]] SourceFormat source_format() const {
    const Order& order = planar ? kPlanar : order_like(stencil.source);
    return {.order = order, .unit_step = planar, .in_place = order == kPixelMajor};
  }
  [[nodiscard]] TargetFormat target_format() const {
    return {.vectors = planar ? kSpace : kChannel,
            .granule = planar && rows_join() ? 1 : lanes(),
            .in_place = direct};
  }
  [[nodiscard]] WeightFormat weight_format() const {
    if (planar) return {.in_place = problem.pass == Pass::forward};
    return {.vectors = kOuter, .granule = lanes()};
  }
};

class CostModel {
 public:
  explicit CostModel(const Scheme& scheme)
      : scheme_(scheme), source_(scheme.stencil, scheme.source_format()) {
    const Stencil& stencil = scheme.stencil;
    for (const Sweep& sweep : stencil.axes) {
      int64_t phases = 1;
      for (const Band& band : sweep.bands) phases = std::max(phases, band.phases.size());
      shared_phases_ *= phases;
      pieces_ *= static_cast<double>(sweep.bands.size());
    }
    taps_ = stencil.mean_taps() / static_cast<double>(stencil.phases());
  }

  Estimate operator()(const Grid& grid) const {
    const Stencil& stencil = scheme_.stencil;
    const Nest& tile = grid.tile;
    const TargetLayout target(stencil, scheme_.target_format(), tile);
    const WeightLayout weights(stencil, scheme_.weight_format(), tile);
    const auto chunks = static_cast<double>(grid.count(kSources));

    const auto sharers = static_cast<double>(grid.count(kPixelLoops));
    double packing = weights.cycles(tile);
    if (scheme_.shared_weights) {
      packing *= 0.2 + 1.2 / sharers;
    } else if (chunks == 1) {
      packing /= std::max(sharers / 4, 1.0);
    }
    const auto count = [&](Loop loop) { return static_cast<double>(tile[loop]); };
    const double sums = static_cast<double>(grid.pixels()) * count(kGroups) * count(kTargets) *
                        static_cast<double>(stencil.phases());
    const double filters = count(kGroups) * count(kTargets) * count(kSources) *
                           static_cast<double>(taps(scheme_.problem));
    const bool sums_stay = !target.in_place() || chunks > 1 || taps_ * count(kSources) > kMaxSteps;
    return {
        .tasks = grid.count(kTaskLoops),
        .task_cycles = kTaskCycles + target.cycles(tile) +
                       chunks * (source_.cycles(tile) + packing + arithmetic(grid)),
        .bytes = source_.bytes(tile) + ((sums_stay ? sums : 0) + filters) * stencil.sum_bytes()};
  }

 private:
  static constexpr double kTaskCycles = 500;

  /// For one chunk of one task.
  [[nodiscard]] double arithmetic(const Grid& grid) const {
    const Nest& tile = grid.tile;
    const int64_t width = scheme_.rows_join() ? grid.pixels() : tile[kPositions + kWidth];
    const int64_t pixel_lines =
        scheme_.planar ? grid.pixels() / width * ceil_div(width, scheme_.lanes()) : grid.pixels();
    const int64_t rows = scheme_.planar ? tile[kTargets] * shared_phases_ : pixel_lines;
    const int64_t columns =
        scheme_.planar ? pixel_lines : ceil_div(tile[kTargets], scheme_.lanes());
    const double products =
        static_cast<double>(scheme_.stencil.phases()) / static_cast<double>(shared_phases_);
    const double steps = taps_ * static_cast<double>(tile[kSources]);
    const double tables = 3 * products * static_cast<double>(rows + columns) + 150 * pieces_;
    return tables + products * static_cast<double>(tile[kGroups]) *
                        product_cycles(scheme_.processor, rows, columns, steps);
  }

  const Scheme& scheme_;
  SourceModel source_;
  int64_t shared_phases_ = 1;  ///< That one product computes together.
  double pieces_ = 1;
  double taps_ = 1;  ///< For one element of the target.
};

template <class T>
class Gemm {
 public:
  explicit Gemm(Scheme scheme)
      : scheme_(std::move(scheme)),
        source_(scheme_.stencil, scheme_.source_format(), scheme_.grid.tile),
        target_(scheme_.stencil, scheme_.target_format(), scheme_.grid.tile),
        weights_(scheme_.stencil, scheme_.weight_format(), scheme_.grid.tile),
        bias_(scheme_.problem, scheme_.stencil, scheme_.grid.tile) {
    const Grid& grid = scheme_.grid;
    const int64_t last_chunk = (grid.extents[kSources] - 1) % grid.tile[kSources] + 1;
    for (const Piece& piece : pieces_of(scheme_.stencil)) {
      parts_.push_back({piece, steps(piece, grid.tile[kSources]), steps(piece, last_chunk)});
    }
  }

  [[nodiscard]] std::size_t workspace_size() const {
    if (!scheme_.shared_weights) return 0;
    return scheme_.grid.count(kFilterLoops) * shared_stride() * sizeof(T);
  }

  void run(const Operands& operands, std::byte* workspace, const Context& context) const {
    const Grid& grid = scheme_.grid;
    T* shared = scheme_.shared_weights ? reinterpret_cast<T*>(workspace) : nullptr;
    if (shared != nullptr) share_weights(operands.w, shared, context);
    share_tasks(grid.count(kTaskLoops), context, [&](Tasks& tasks) {
      Worker worker(*this, operands, shared);
      while (const auto task = tasks.next()) {
        worker.compute(grid.select(grid.whole(), kTaskLoops, *task),
                       grid.select(grid.whole(), kTaskLoops, tasks.peek()));
      }
    });
  }

 private:
  /// A piece of the stencil, with its steps for a whole chunk of channels and for the last.
  struct Part {
    Piece piece;
    std::vector<Step> steps;
    std::vector<Step> last_steps;
  };

  /// From one tile of shared weights to the next.
  [[nodiscard]] int64_t shared_stride() const {
    return round_up(weights_.elements(), kLineBytes / sizeof(T));
  }

  void share_weights(void* tensor, T* shared, const Context& context) const {
    const Grid& grid = scheme_.grid;
    share_tasks(grid.count(kFilterLoops), context, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const Region region = grid.select(grid.whole(), kFilterLoops, *task);
        weights_.load(tensor, region, shared + *task * shared_stride());
      }
    });
  }

  /// Steps follow the weights through memory.
  [[nodiscard]] std::vector<Step> steps(const Piece& piece, int64_t channels) const {
    std::vector<Step> steps;
    each_tap(piece, [&](const std::array<Tap, 3>& taps) {
      const int64_t source = source_.tap(taps);
      const int64_t weight = weights_.tap(taps);
      for (int64_t c = 0; c < channels; ++c) {
        steps.push_back(
            step_of(source + c * source_.stride(kChannel), weight + c * weights_.stride(kChannel)));
      }
    });
    std::ranges::sort(steps, {}, [](Step step) { return std::pair(step.b, step.a); });
    if (scheme_.planar) {
      for (Step& step : steps) std::swap(step.a, step.b);
    }
    return steps;
  }

  /// The lines of the product that stand for a piece's positions.
  void list_pixels(const Piece& piece, const Region& region, Ragged ragged,
                   std::vector<Line>& lines) const {
    ColumnCover cover(lines, scheme_.lanes(), ragged);
    each_row(piece, region, [&](int64_t n, int64_t d, int64_t h, Range width) {
      const int64_t from = source_.position(n, d, h, width.begin);
      const int64_t to = target_.position(n, d, h, width.begin);
      if (scheme_.planar) return cover.add(from, to, width.size());
      for (int64_t w = 0; w < width.size(); ++w) {
        lines.push_back({from + w * source_.step(kWidth), to + w * target_.step(kWidth)});
      }
    });
    cover.flush();
  }

  /// The lines that stand for its channels and phases.
  void list_channels(const Piece& piece, int64_t channels, Ragged ragged,
                     std::vector<Line>& lines) const {
    ColumnCover cover(lines, scheme_.lanes(), ragged);
    const auto& [depth, height, width] = piece;
    for (int64_t d = 0; d < depth->phases.size(); ++d) {
      for (int64_t h = 0; h < height->phases.size(); ++h) {
        for (int64_t w = 0; w < width->phases.size(); ++w) {
          const int64_t from = weights_.tap({Tap{d}, Tap{h}, Tap{w}});
          const int64_t to = (depth->phases.begin + d) * target_.phase_stride(kDepth) +
                             (height->phases.begin + h) * target_.phase_stride(kHeight) +
                             (width->phases.begin + w) * target_.phase_stride(kWidth);
          if (!scheme_.planar) {
            cover.add(from, to, channels);
            cover.flush();
            continue;
          }
          for (std::int32_t k = 0; k < channels; ++k) {
            lines.push_back(
                {from + k * weights_.stride(kOuter), to + k * target_.stride(kChannel), k});
          }
        }
      }
    }
  }

  class Worker {
   public:
    Worker(const Gemm& gemm, const Operands& operands, const T* shared_weights)
        : gemm_(gemm),
          shared_weights_(shared_weights),
          source_(gemm.source_, member(operands, source_of(gemm.scheme_.problem))),
          weights_(gemm.weights_, operands.w),
          epilogue_(gemm.target_, gemm.bias_, gemm.scheme_.problem, operands),
          tables_(gemm.parts_.size()) {}

    void compute(const Region& task, const std::optional<Region>& next) {
      const Grid& grid = gemm_.scheme_.grid;
      epilogue_.start(task);
      for (int64_t chunk = 0; chunk < grid.count(kSources); ++chunk) {
        const Region region = grid.select(task, kChunkLoop, chunk);
        const Factors factors{source_.load<T>(region), weights(region),
                              chunk == 0 ? epilogue_.bias(region) : nullptr};
        look_ahead(task, chunk, next);
        for (std::size_t i = 0; i < tables_.size(); ++i) {
          compute_part(gemm_.parts_[i], region, factors, tables_[i]);
        }
      }
      epilogue_.finish(task);
    }

   private:
    struct Factors {
      const T* source;
      const T* weights;
      const T* bias;
    };

    /// They hold for as long as regions keep their shape.
    struct Tables {
      std::pair<Region, Ragged> key;
      std::vector<Line> pixels;
      std::vector<Line> channels;
    };

    const T* weights(const Region& region) {
      if (shared_weights_ == nullptr) return weights_.load(region);
      return shared_weights_ +
             gemm_.scheme_.grid.number(region, kFilterLoops) * gemm_.shared_stride();
    }

    void look_ahead(const Region& task, int64_t chunk, const std::optional<Region>& next) {
      const Grid& grid = gemm_.scheme_.grid;
      lookahead_.restart();
      if (chunk + 1 == grid.count(kSources)) epilogue_.announce(task, next, lookahead_);
      if (const std::optional<Region> coming = grid.chunk_after(task, chunk, next)) {
        source_.announce(*coming, lookahead_);
        if (shared_weights_ == nullptr) {
          weights_.announce(*coming, lookahead_);
        } else if (grid.count(kSources) > 1) {
          lookahead_.add(weights(*coming), gemm_.shared_stride() * sizeof(T), 1, 0);
        }
      }
      lookahead_.set_pace();
    }

    void compute_part(const Part& part, const Region& region, const Factors& factors,
                      Tables& tables) {
      const Scheme& scheme = gemm_.scheme_;
      const bool whole_chunk = region.size[kSources] == scheme.grid.tile[kSources];
      Product<T> product{.steps = whole_chunk ? part.steps : part.last_steps,
                         .add = region.first[kSources] > 0 || epilogue_.adds(),
                         .lookahead = &lookahead_};

      Ragged ragged =
          product.add || std::ssize(product.steps) > kMaxSteps ? Ragged::mask : Ragged::overlap;
      if (!gemm_.target_.in_place() && scheme.target_format().granule > 1)
        ragged = Ragged::overshoot;
      const std::pair key(shape_within(region, part.piece), ragged);
      if (std::exchange(tables.key, key) != key) {
        gemm_.list_pixels(part.piece, region, ragged, tables.pixels);
        if (!tables.pixels.empty())
          gemm_.list_channels(part.piece, region.size[kTargets], ragged, tables.channels);
      }
      if (tables.pixels.empty()) return;
      product.rows = scheme.planar ? tables.channels : tables.pixels;
      product.columns = scheme.planar ? tables.pixels : tables.channels;

      product.a = factors.source;
      product.b = factors.weights;
      if (scheme.rounds()) {
        product.rounded = epilogue_.template in_target<BFloat16>(region);
      } else {
        product.c = epilogue_.sums(region);
      }
      (scheme.planar ? product.row_bias : product.column_bias) = factors.bias;
      product.batch = {.count = region.size[kGroups],
                       .a = gemm_.source_.stride(kGroup),
                       .b = gemm_.weights_.stride(kGroup),
                       .c = gemm_.target_.stride(kGroup),
                       .bias = gemm_.bias_.group_stride()};
      if (scheme.planar) {
        std::swap(product.a, product.b);
        std::swap(product.batch.a, product.batch.b);
      }
      multiply_in_blocks(gemm_.multiply_, product);
    }

    const Gemm& gemm_;
    const T* shared_weights_;
    SourceTile source_;
    WeightTile<T> weights_;
    Epilogue<T> epilogue_;
    Lookahead lookahead_;
    std::vector<Tables> tables_;  ///< For each part.
  };

  Scheme scheme_;
  SourceLayout source_;
  TargetLayout target_;
  WeightLayout weights_;
  BiasLayout bias_;
  std::vector<Part> parts_;
  Multiply<T> multiply_ = multiply_kernel<T>(scheme_.stencil.holds_pairs);
};

/// Returns the best tiling's grid.
Grid add_tilings(Scheme scheme, Offer& offer) {
  const Stencil& stencil = scheme.stencil;
  const int64_t targets = scheme.planar ? RegisterTiles::kUsualRows : 2 * scheme.lanes();
  const int64_t sources = scheme.rounds() ? stencil.extents[kSources] : 1;
  const Nest granules{1, 1, targets, sources, 1, 1, scheme.width_granule()};
  const auto tilings =
      list_tilings(stencil.extents, granules, CostModel(scheme), scheme.runners_up);
  for (const Tiling& tiling : tilings) {
    scheme.grid = tiling.grid;
    offer.candidates.push_back(with_weight_guard(
        candidate_for<Gemm>(scheme.recipe() + tiling.option, tiling.seconds, scheme),
        scheme.problem, stencil));
  }
  return tilings.front().grid;
}

void add_with_own_and_shared_weights(Scheme scheme, Offer& offer) {
  const Grid grid = add_tilings(scheme, offer);
  const double filter_bytes =
      static_cast<double>(taps(scheme.problem)) * scheme.stencil.sum_bytes() *
      static_cast<double>(grid.extents[kSources]) * static_cast<double>(grid.extents[kTargets]);
  scheme.shared_weights =
      !scheme.planar && filter_bytes > cache_bytes() && grid.count(kPixelLoops) > 1;
  if (scheme.shared_weights) add_tilings(scheme, offer);
}

void add_candidates(Scheme scheme, Offer& offer) {
  Stencil& stencil = scheme.stencil;
  for (int axis = 0; axis < 3; ++axis) {
    if (!scheme.planar) stencil.axes[axis].separate_phases();
    // Vectors along the width must not cross from one band into the next.
    stencil.axes[axis].trim_if_mostly_padding(stencil.multiplies_per_tap(),
                                              axis == kWidth ? scheme.width_granule() : 1);
  }
  add_with_own_and_shared_weights(scheme, offer);

  // Thin borders save too few multiplies to be worth bands of their own, but may save the copy.
  constexpr int64_t kMaxTapsToClip = 27;
  scheme.clipped = scheme.direct && scheme.source_format().in_place &&
                   stencil.source_type.native() && taps(scheme.problem) <= kMaxTapsToClip &&
                   std::ranges::any_of(stencil.axes, &Sweep::reads_zeros);
  if (!scheme.clipped) return;
  for (Sweep& sweep : stencil.axes) sweep.trim();
  add_with_own_and_shared_weights(scheme, offer);
}

/// Whether a sum is complete after one block of steps, and nothing more is to be done to it.
bool is_one_product(const Problem& problem, const Stencil& stencil) {
  int64_t steps = stencil.extents[kSources];
  for (const Sweep& sweep : stencil.axes) {
    int64_t most = 1;
    for (const Band& band : sweep.bands) most = std::max<int64_t>(most, std::ssize(band.taps));
    steps *= most;
  }
  return steps <= kMaxSteps && !problem.accumulate && !has_epilogue(problem);
}

}  // namespace

Offer offer_gemm(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass == Pass::weight) return Offer::decline("takes the forward and data passes");
  if (const char* reason = stencil_refusal(problem)) {
    if (has_padding_modes(problem) || has_epilogue(problem)) return Offer::decline(reason);
    return offer_in_pieces(problem, offer_gemm);
  }
  const Stencil stencil = stencil_of(problem);

  Offer offer;
  for (const bool planar : {false, true}) {
    const bool contiguous =
        planar ? stencil.target[kSpace + kWidth] == 1 && stencil.axes[kWidth].phases() == 1
               : stencil.target[kChannel] == 1;
    add_candidates({{request, stencil}, planar}, offer);
    if (contiguous && stencil.native()) {
      add_candidates({{request, stencil}, planar, /*direct=*/true}, offer);
    }
    if (can_multiply_pairs(problem.dtype) && stencil.extents[kSources] % 2 == 0) {
      const Stencil pairs = with_paired_channels(stencil, problem);
      add_candidates({{request, pairs}, planar}, offer);
      if (contiguous && is_one_product(problem, pairs)) {
        add_candidates({{request, pairs}, planar, /*direct=*/true}, offer);
      }
    }
  }
  return offer;
}

}  // namespace faltung::cpu
