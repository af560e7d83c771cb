#include "backends/gpu/families/gemm_mma/lowering.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

namespace faltung::gpu::gemm {
namespace {

/// Bundles and cells grow beyond what is needed only up to these widths.
constexpr int kWidestBundle = 64;
constexpr int kWidestCell = 96;
/// A narrower bundle wastes most of each sector of memory, or of each product.
constexpr int kNarrowestBundle = 12;

/// Cells of `periods` periods each, and the least window that serves them.
LoweredAxis lower(const Axis& axis, bool reversed, int periods, int shift, int fold) {
  const auto stride = static_cast<int>(axis.stride);
  LoweredAxis lowered{{.cell = reversed ? periods * stride : periods,
                       .period = reversed ? periods * stride : periods,
                       .shift = shift,
                       .step = reversed ? periods : periods * stride}};
  lowered.cells = static_cast<int>(ceil_div((reversed ? axis.in : axis.out) + shift, lowered.cell));
  lowered.joins = static_cast<int>(periods * axis.kernel);

  int64_t first = std::numeric_limits<int>::max();
  int64_t last = -first;
  int64_t spacing = 0;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    // The source position that this tap joins with the cell's first period.
    const int64_t reach = tap * axis.dilation - axis.pad;
    const int64_t met = reversed ? ceil_div(-shift - reach, stride) : reach;
    if (tap > 0) spacing = std::gcd(spacing, met - first);
    first = std::min(first, met);
    last = std::max(last, met + lowered.step - lowered.step / periods);
  }
  if (periods > 1) spacing = std::gcd(spacing, lowered.step / periods);
  if (spacing == 0 || fold > 1) spacing = 1;

  lowered.dilation = static_cast<int>(spacing);
  lowered.window = static_cast<int>(ceil_div((last - first) / spacing + 1, fold));
  // If the last chunk has room to spare, the window starts on a whole chunk of the tensor.
  const int64_t aligned = first - floor_mod(first, fold);
  lowered.pad =
      static_cast<int>(last - aligned < int64_t{lowered.window} * fold ? -aligned : -first);
  return lowered;
}

/// Shifting the cells can shorten the window, but leaves their stores misaligned.
std::set<int> shifts_of(const Axis& axis, bool reversed) {
  if (!reversed) return {0};
  const auto shift = static_cast<int>(floor_mod(axis.pad, axis.stride));
  const auto work = [&](int by) {
    const LoweredAxis lowered = lower(axis, true, 1, by, 1);
    return int64_t{lowered.window} * lowered.cells;
  };
  return work(shift) < work(0) ? std::set{shift, 0} : std::set{0};
}

/// In the data pass of a single tap, only the first position of each period gets any products.
void skip_stride_gaps(const Problem& problem, Lowering& lowering) {
  if (problem.pass != Pass::data || problem.bias != Bias::none || problem.residual) return;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    LoweredAxis& lowered = lowering.axes.at(a);
    // Adjacent columns are better stored together, zeros or not.
    const bool adjacent = problem.x.spatial.at(a) == 1;
    if (axis.kernel == 1 && lowered.step == 1 && (axis.pad - lowered.shift) % axis.stride == 0 &&
        !adjacent) {
      lowered.cell = 1;
    }
  }
}

void add_cells(const Problem& problem, Lowering lowering, std::vector<Lowering>& lowerings) {
  const auto& [depth, height, width] = problem.axes;
  const bool reversed = lowering.reversed;
  const int fewest =
      lowering.fold / std::gcd(lowering.fold, reversed ? 1 : static_cast<int>(width.stride));
  const auto outer = [&](const Axis& axis, int periods) {
    return lower(axis, reversed, periods, *shifts_of(axis, reversed).rbegin(), 1);
  };
  lowering.axes[kDepth] = outer(depth, 1);
  for (const int rows : {1, 2, 4}) {
    if (rows > 1 && (height.kernel <= height.stride || rows > height.out)) break;
    lowering.axes[kHeight] = outer(height, rows);
    for (const int more : {1, 2, 4, 8}) {
      if (more > 1 && fewest * more > width.out) break;
      for (const int shift : shifts_of(width, reversed)) {
        lowering.axes[kWidth] = lower(width, reversed, fewest * more, shift, lowering.fold);
        skip_stride_gaps(problem, lowering);
        const int64_t positions = lowering.cell_positions();
        const bool needed = rows == 1 && more == 1;
        const bool narrow = positions * lowering.target_channels <= kWidestCell;
        if ((needed || narrow) && positions <= kMaxColumns) lowerings.push_back(lowering);
      }
    }
  }
}

std::set<int> bundles_of(const Problem& problem) {
  const int64_t width = std::max(problem.in_channels, problem.out_channels);
  std::set<int> bundles;
  for (int most = 1; most == 1 || most * width <= kWidestBundle; most *= 2) {
    const int64_t bundle = std::min<int64_t>(most, problem.groups);
    if (bundle == problem.groups || bundle * width >= kNarrowestBundle) {
      bundles.insert(static_cast<int>(bundle));
    }
  }
  return bundles;
}

}  // namespace

std::vector<Lowering> lowerings_of(const Problem& problem) {
  std::vector<Lowering> lowerings;
  for (const bool reversed : {false, true}) {
    if (problem.pass == (reversed ? Pass::forward : Pass::data)) continue;
    // Only a source has a border.
    if (reversed && problem.pass == Pass::weight && has_padding_modes(problem)) continue;
    for (const int bundle : bundles_of(problem)) {
      const auto in = static_cast<int>(bundle * problem.in_channels);
      const auto out = static_cast<int>(bundle * problem.out_channels);
      Lowering lowering{.reversed = reversed,
                        .bundle = bundle,
                        .source_channels = reversed ? out : in,
                        .target_channels = reversed ? in : out};
      do {
        add_cells(problem, lowering, lowerings);
        lowering.fold *= 2;
      } while (lowering.fold * lowering.source_channels <= chunk_size(problem.dtype));
    }
  }
  return lowerings;
}

}  // namespace faltung::gpu::gemm
