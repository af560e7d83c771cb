#include "backends/cpu/tiles/stencil.hpp"

#include <cmath>
#include <numeric>

namespace faltung::cpu {
namespace {

bool meets_source(const Sweep& sweep, const Tap& tap, Range positions) {
  return !intersection(sweep.inside(tap.offset), positions).empty();
}

Sweep forward_sweep(const Axis& axis) {
  Sweep sweep{.source_extent = axis.in,
              .target_extent = axis.out,
              .source_step = axis.stride,
              .kernel = axis.kernel,
              .tap_spacing = axis.dilation,
              .padding_mode = axis.padding_mode};
  Band band{.phases = {0, 1}, .positions = {0, axis.out}};
  for (int64_t r = 0; r < axis.kernel; ++r) {
    const Tap tap{r, r * axis.dilation - axis.pad};
    if (meets_source(sweep, tap, band.positions)) band.taps.push_back(tap);
  }
  sweep.bands.push_back(std::move(band));
  return sweep;
}

bool continues(const Band& band, const Band& next) {
  const auto follows = [&](const Tap& tap, const Tap& later) {
    return later.offset == tap.offset && later.index == tap.index + band.phases.size();
  };
  return band.positions == next.positions && std::ranges::equal(band.taps, next.taps, follows);
}

Sweep data_sweep(const Axis& axis) {
  // With one output, any stride gives the same sums. This one gives each tap a phase of its own.
  const bool is_free = axis.out == 1 && axis.padding_mode == PaddingMode::zeros;
  const int64_t stride = is_free && axis.in <= axis.kernel ? axis.kernel : axis.stride;
  Sweep sweep{.source_extent = axis.out,
              .target_extent = axis.in,
              .target_step = stride,
              .kernel = axis.kernel,
              .tap_spacing = axis.dilation / std::gcd(stride, axis.dilation),
              .padding_mode = axis.padding_mode};
  std::vector<Band> phases;
  phases.reserve(sweep.phases());
  for (int64_t phase = 0; phase < sweep.phases(); ++phase) {
    phases.push_back({{phase, phase + 1}, {0, ceil_div(axis.in - phase, stride)}});
  }
  for (int64_t r = axis.kernel - 1; r >= 0; --r) {
    const int64_t reach = r * axis.dilation - axis.pad;
    if (floor_mod(reach, stride) >= sweep.phases()) continue;
    Band& band = phases[floor_mod(reach, stride)];
    const Tap tap{r, -floor_div(reach, stride)};
    if (meets_source(sweep, tap, band.positions)) band.taps.push_back(tap);
  }
  for (Band& band : phases) {
    if (!sweep.bands.empty() && continues(sweep.bands.back(), band)) {
      ++sweep.bands.back().phases.end;
    } else {
      sweep.bands.push_back(std::move(band));
    }
  }
  return sweep;
}

/// If x is circular and its windows go round it exactly once, then y is circular too.
bool wraps_evenly(const Axis& axis) {
  return axis.padding_mode == PaddingMode::circular && axis.in % axis.stride == 0 &&
         axis.in / axis.stride == axis.out;
}

Index activation_strides(const Layout& layout, int64_t channels) {
  const auto [depth, height, width] = layout.spatial;
  return {layout.outer, layout.channel * channels, layout.channel, depth, height, width};
}

}  // namespace

bool Sweep::reads_zeros() const {
  return std::ranges::any_of(bands, [&](const Band& band) {
    return !band.taps.empty() && !(inside(band.taps.front().offset).contains(band.positions) &&
                                   inside(band.taps.back().offset).contains(band.positions));
  });
}

std::vector<int64_t> Sweep::offsets() const {
  std::vector<int64_t> offsets;
  for (const Band& band : bands) {
    for (const Tap& tap : band.taps) offsets.push_back(tap.offset);
  }
  std::ranges::sort(offsets);
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
  return offsets;
}

double Sweep::mean_taps() const {
  double terms = 0;
  for (const Band& band : bands) {
    terms += static_cast<double>(band.phases.size() * band.positions.size()) *
             static_cast<double>(band.taps.size());
  }
  return terms / static_cast<double>(positions());
}

void Sweep::separate_phases() {
  std::vector<Band> separate;
  for (Band& band : bands) {
    for (int64_t phase = band.phases.begin; phase < band.phases.end; ++phase) {
      separate.push_back({{phase, phase + 1}, band.positions, band.taps});
      for (Tap& tap : band.taps) ++tap.index;
    }
  }
  bands = std::move(separate);
}

void Sweep::trim(int64_t granule) {
  std::vector<Band> trimmed;
  for (const Band& band : bands) {
    // As the positions rise, the taps enter the source and leave it from the last to the first.
    const auto entered = [&](int64_t position) {
      return std::ranges::partition_point(
          band.taps, [&](const Tap& tap) { return inside(tap.offset).begin > position; });
    };
    for (int64_t begin = band.positions.begin; begin < band.positions.end;) {
      const auto left = std::ranges::partition_point(
          band.taps, [&](const Tap& tap) { return inside(tap.offset).end > begin; });
      int64_t end = band.positions.end;
      if (const auto next = entered(begin); next != band.taps.begin()) {
        end = std::min(end, inside(std::prev(next)->offset).begin);
      }
      if (left != band.taps.begin()) end = std::min(end, inside(std::prev(left)->offset).end);
      end = std::min(round_up(end, granule), band.positions.end);
      trimmed.push_back({band.phases, {begin, end}, {std::min(entered(end - 1), left), left}});
      begin = end;
    }
  }
  bands = std::move(trimmed);
}

void Sweep::trim_if_mostly_padding(double multiplies, int64_t granule) {
  constexpr int64_t kShortFilter = 7;
  // The share of the multiplies that trimming must save.
  constexpr double kShareIfWide = 0.015;
  constexpr double kShareIfNarrow = 0.08;
  constexpr double kShareIfLong = 0.4;
  constexpr double kMultipliesInBand = 8192;  // Fewer would not pay for its tables.
  constexpr int64_t kMaxBands = 4096;
  if (!reads_zeros()) return;
  const bool exact = kernel <= kShortFilter && granule == 1;
  if (!exact) {
    // A band wastes about as many taps as it has positions, beside those that meet the source.
    const int64_t meeting = std::min(kernel, ceil_div(source_extent, tap_spacing));
    const int64_t length =
        std::max({meeting * tap_spacing / source_step / 4, positions() / kMaxBands,
                  static_cast<int64_t>(std::sqrt(kMultipliesInBand / multiplies)), int64_t{1}});
    granule = round_up(length, granule);
  }
  Sweep trimmed = *this;
  trimmed.trim(granule);
  const double saved = 1 - trimmed.mean_taps() / mean_taps();
  const double if_exact = multiplies < kMultipliesInBand ? kShareIfNarrow : kShareIfWide;
  if (saved > (exact ? if_exact : kShareIfLong)) *this = std::move(trimmed);
}

double Stencil::mean_taps() const {
  return axes[kDepth].mean_taps() * axes[kHeight].mean_taps() * axes[kWidth].mean_taps();
}

int64_t Stencil::phases() const {
  return axes[kDepth].phases() * axes[kHeight].phases() * axes[kWidth].phases();
}

const char* stencil_refusal(const Problem& problem) {
  const bool backward = problem.pass == Pass::data;
  double window = 1;
  for (const Axis& axis : problem.axes) {
    window *=
        static_cast<double>(std::max(axis.kernel, backward ? std::min(axis.stride, axis.in) : 1));
    if (backward && axis.padding_mode != PaddingMode::zeros && !wraps_evenly(axis)) {
      return "the padding's gradient must be added to x's";
    }
  }
  return window > kMaxTaps ? "the filter or the stride spans over 2^16 elements" : nullptr;
}

Stencil stencil_of(const Problem& problem) {
  const bool backward = problem.pass == Pass::data;
  const auto [depth, height, width] = problem.w.spatial;
  Stencil stencil{
      .dtype = problem.dtype,
      .extents = {problem.batch, problem.groups, problem.out_channels, problem.in_channels},
      .source = activation_strides(problem.x, problem.in_channels),
      .target = activation_strides(problem.y, problem.out_channels),
      .weights = {problem.w.outer, problem.w.outer * problem.out_channels, problem.w.channel, depth,
                  height, width}};
  if (backward) {
    std::swap(stencil.extents[kTargets], stencil.extents[kSources]);
    std::swap(stencil.source, stencil.target);
    std::swap(stencil.weights[kOuter], stencil.weights[kChannel]);
  }
  if (problem.residual)
    stencil.residual = activation_strides(*problem.residual, stencil.extents[kTargets]);
  for (int axis = 0; axis < 3; ++axis) {
    stencil.axes[axis] = (backward ? data_sweep : forward_sweep)(problem.axes[axis]);
    stencil.extents[kPositions + axis] = stencil.axes[axis].positions();
  }
  return stencil;
}

Stencil reading_target(const Stencil& stencil) {
  Stencil reader{.dtype = stencil.dtype,
                 .extents = swap_channels(stencil.extents),
                 .source = stencil.target,
                 .source_type = stencil.target_type};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t extent = stencil.axes[axis].target_extent;
    reader.axes[axis] = forward_sweep({.in = extent, .out = extent});
  }
  return reader;
}

std::vector<Piece> pieces_of(const Stencil& stencil) {
  std::vector<Piece> pieces;
  for (const Band& depth : stencil.axes[kDepth].bands) {
    for (const Band& height : stencil.axes[kHeight].bands) {
      for (const Band& width : stencil.axes[kWidth].bands)
        pieces.push_back({&depth, &height, &width});
    }
  }
  return pieces;
}

}  // namespace faltung::cpu
