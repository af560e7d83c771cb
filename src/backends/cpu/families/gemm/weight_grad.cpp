// The weight pass of any problem, as an implicit matrix product whose sum runs over pixels.
//
// A task owns a tile of the gradient, which stays in L2 while tiles of x and y pass by. One side of
// the product is y's channels and the other is (tap, channel of x). Vectors run along either; the
// operand that supplies them is transposed to pixel-major, and the other is best planar. The
// multipliers bound it, except with so few channels that reading x and y does. With the bf16
// dot product, one step takes two pixels.
#include "backends/cpu/families/gemm/long_filter.hpp"
#include "backends/cpu/families/gemm/offset_tables.hpp"
#include "backends/cpu/passes/weight_pass.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/cpu/tiles/pairing.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

bool vectors_on_x(const WeightScheme& scheme) { return scheme.sums.vectors == kChannel; }

template <class T>
class PixelProduct {
 public:
  /// The tables of one piece. They hold for as long as regions keep their shape.
  struct PieceTables {
    std::vector<Line> taps;
    std::vector<Line> channels;
    std::vector<Step> pixels;
    Region shape;
  };
  using Tables = std::vector<PieceTables>;

  explicit PixelProduct(const WeightLayouts& layouts)
      : layouts_(layouts),
        on_x_(vectors_on_x(layouts.scheme)),
        pieces_(pieces_of(layouts.scheme.stencil)) {}

  void add(const Region& region, const WeightTiles<T>& tiles, Tables& tables) const {
    tables.resize(pieces_.size());
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const PieceTables& lines = update(pieces_[i], region, tables[i]);
      if (lines.pixels.empty() || lines.taps.empty()) continue;
      const int64_t x_group = layouts_.x.stride(kGroup);
      const int64_t y_group = layouts_.y.stride(kGroup);
      multiply_in_blocks(multiply_, {.a = on_x_ ? tiles.y : tiles.x,
                                     .b = on_x_ ? tiles.x : tiles.y,
                                     .c = tiles.sums,
                                     .rows = on_x_ ? lines.channels : lines.taps,
                                     .columns = on_x_ ? lines.taps : lines.channels,
                                     .steps = lines.pixels,
                                     .add = true,
                                     .batch = {.count = region.size[kGroups],
                                               .a = on_x_ ? y_group : x_group,
                                               .b = on_x_ ? x_group : y_group,
                                               .c = layouts_.sums.stride(kGroup)},
                                     .lookahead = tiles.lookahead});
    }
  }

 private:
  const PieceTables& update(const Piece& piece, const Region& region, PieceTables& tables) const {
    const Region shape = shape_within(region, piece);
    if (shape == tables.shape) return tables;
    tables.shape = shape;
    list_pixels(piece, region, tables.pixels);
    if (tables.pixels.empty()) return tables;
    list_taps(piece, region.size[kSources], tables.taps);
    list_channels(region.size[kTargets], tables.channels);
    return tables;
  }

  void list_taps(const Piece& piece, int64_t channels, std::vector<Line>& lines) const {
    ColumnCover cover(lines, layouts_.scheme.lanes(), Ragged::mask);
    each_tap(piece, [&](const std::array<Tap, 3>& taps) {
      const int64_t from = layouts_.x.tap(taps);
      const int64_t to = layouts_.sums.tap(taps);
      if (on_x_) return cover.add(from, to, channels);
      for (int64_t c = 0; c < channels; ++c) {
        lines.push_back(
            {from + c * layouts_.x.stride(kChannel), to + c * layouts_.sums.stride(kChannel)});
      }
    });
    cover.flush();
    // Rows that are neighbours in x share its cache lines.
    if (!on_x_) {
      std::ranges::sort(lines, {}, [](const Line& line) { return std::pair(line.from, line.to); });
    }
  }

  void list_channels(int64_t channels, std::vector<Line>& lines) const {
    ColumnCover cover(lines, layouts_.scheme.lanes(), Ragged::overshoot);
    if (!on_x_) {
      cover.add(0, 0, channels);
      return cover.flush();
    }
    for (int64_t k = 0; k < channels; ++k) {
      lines.push_back({k * layouts_.y.stride(kChannel), k * layouts_.sums.stride(kOuter)});
    }
  }

  void list_pixels(const Piece& piece, const Region& region, std::vector<Step>& steps) const {
    steps.clear();
    const SourceLayout& a = on_x_ ? layouts_.y : layouts_.x;
    const SourceLayout& b = on_x_ ? layouts_.x : layouts_.y;
    const std::optional<int> paired_axis = layouts_.scheme.x.paired_axis;
    each_row(piece, region, [&](int64_t n, int64_t d, int64_t h, Range width) {
      for (int64_t w = width.begin; w < width.end; ++w) {
        if (paired_axis && std::array{d, h, w}[*paired_axis] % 2 != 0) continue;
        steps.push_back(step_of(a.position(n, d, h, w), b.position(n, d, h, w)));
      }
    });
  }

  const WeightLayouts& layouts_;
  bool on_x_;
  std::vector<Piece> pieces_;
  Multiply<T> multiply_ = multiply_kernel<T>(layouts_.scheme.has_pairs());
};

/// For the operand whose elements are broadcast, each to `uses` multiply-adds. With wide pixels
/// every step of the sum reads another cache line of it, so enough uses repay a transposition.
SourceFormat broadcast_format(const Index& strides, DType dtype, double uses) {
  constexpr double kUsesToTranspose = 256;
  const Order& order = order_like(strides);
  const bool shares_lines = std::abs(strides[kSpace + kWidth]) * size_of(dtype) < kLineBytes;
  if (order == kPixelMajor && !shares_lines && uses >= kUsesToTranspose) return {.order = kPlanar};
  return {.order = order, .in_place = !crowds_cache(strides, dtype)};
}

std::vector<Candidate> candidates_with_vectors_on(Operand operand, const Request& request,
                                                  const Stencil& stencil,
                                                  std::optional<int> paired_axis) {
  const Problem& problem = request.problem;
  const bool on_x = operand == Operand::x;
  WeightScheme scheme{{request, stencil}};
  const int lanes = scheme.lanes();
  const auto whole_vectors = [&](const Index& strides, int64_t channels) {
    return strides[kChannel] == 1 && channels % lanes == 0 && !crowds_cache(strides, stencil.dtype);
  };
  if (on_x) {
    scheme.x = {.order = kGroupMajor,
                .in_place = whole_vectors(stencil.source, problem.in_channels)};
    scheme.y = broadcast_format(stencil.target, stencil.dtype,
                                stencil.mean_taps() * static_cast<double>(problem.in_channels));
    scheme.sums = {.vectors = kChannel};
  } else {
    scheme.x = broadcast_format(stencil.source, stencil.dtype,
                                stencil.mean_taps() * static_cast<double>(problem.out_channels));
    scheme.y = {.order = kPixelMajor,
                .in_place = whole_vectors(stencil.target, problem.out_channels)};
    scheme.sums = {.vectors = kOuter, .granule = lanes};
  }
  scheme.x.paired_axis = scheme.y.paired_axis = paired_axis;

  const Sweep& width = stencil.axes[kWidth];
  const int64_t filter_rows = stencil.axes[kDepth].kernel * stencil.axes[kHeight].kernel;
  const double share_of_taps = stencil.mean_taps() / static_cast<double>(taps(problem));
  const auto pieces = static_cast<double>(pieces_of(stencil).size());
  const auto cycles = [&](const Grid& grid) {
    const int64_t channels = grid.tile[kSources];
    // Unless the pixels are padded to a pitch, vectors run on from one tap into the next.
    const bool taps_join =
        width.tap_spacing == 1 && pitch(channels, stencil.sum_bytes()) == channels;
    const int64_t across = taps_join ? ceil_div(width.kernel * channels, lanes)
                                     : width.kernel * ceil_div(channels, lanes);
    const int64_t rows = on_x ? grid.tile[kTargets] : taps(problem) * channels;
    const int64_t columns = on_x ? filter_rows * across : ceil_div(grid.tile[kTargets], lanes);
    const double steps = static_cast<double>(grid.pixels()) / pieces / (paired_axis ? 2 : 1);
    return static_cast<double>(grid.tile[kGroups]) * pieces * share_of_taps *
           product_cycles(scheme.processor, rows, columns, steps);
  };
  const int64_t vectors = 2 * int64_t{lanes};
  Nest granules{1, 1, on_x ? RegisterTiles::kUsualRows : vectors, on_x ? vectors : 2, 1, 1, 1};
  if (paired_axis) granules[kPositions + *paired_axis] = 2;
  return weight_candidates(scheme, {.recipe = concat(on_x ? "vectors=x" : "vectors=y",
                                                     scheme.has_pairs() ? ",pairs" : ""),
                                    .granules = granules,
                                    .cycles = cycles,
                                    .candidate = candidate_for<WeightPass<PixelProduct>::Kernel>});
}

void add_candidates(const Request& request, Stencil stencil, std::optional<int> paired_axis,
                    Offer& offer) {
  for (int axis = 0; axis < 3; ++axis) {
    // A pair must not cross from one band into the next.
    stencil.axes[axis].trim_if_mostly_padding(stencil.multiplies_per_tap(),
                                              paired_axis == axis ? 2 : 1);
  }
  for (const Operand operand : {Operand::y, Operand::x}) {
    std::ranges::move(candidates_with_vectors_on(operand, request, stencil, paired_axis),
                      std::back_inserter(offer.candidates));
  }
}

/// Takes the pixels two at a time, along the first axis of y that is even.
void add_candidates_with_pairs(const Request& request, const Stencil& stencil, Offer& offer) {
  if (stencil.extents[kBatch] % 2 == 0) {
    return add_candidates(request, with_paired_samples(stencil, request.problem), {}, offer);
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (stencil.extents[kPositions + axis] % 2 == 0) {
      return add_candidates(request, stencil, axis, offer);
    }
  }
}

}  // namespace

Offer offer_gemm_weight(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass != Pass::weight) return Offer::decline("takes the weight pass");
  if (const char* reason = stencil_refusal(problem)) {
    if (has_padding_modes(problem)) return Offer::decline(reason);
    return offer_in_pieces(problem, offer_gemm_weight);
  }
  const Stencil stencil = stencil_of(problem);
  Offer offer;
  add_candidates(request, stencil, std::nullopt, offer);
  if (can_multiply_pairs(problem.dtype)) add_candidates_with_pairs(request, stencil, offer);
  return offer;
}

}  // namespace faltung::cpu
