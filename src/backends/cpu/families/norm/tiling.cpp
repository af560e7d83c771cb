#include "backends/cpu/families/norm/tiling.hpp"

#include "backends/cpu/threads.hpp"

namespace faltung::cpu {
namespace {

/// A task with fewer elements is not worth another thread.
constexpr int64_t kMinTaskElements = 1 << 14;
constexpr int64_t kTasksPerThread = 2;
constexpr int64_t kPixelRowsPerStrip = 256;
constexpr int64_t kMinPixelRows = 512;
constexpr int64_t kMinPixelColumns = 512;
/// A row of pixels should be a few whole vectors on any processor.
constexpr int64_t kRowMultiple = 16;
constexpr int64_t kShortRow = 64;

}  // namespace

NormTiling::NormTiling(const Norm& norm)
    : planes(norm.order == Channels::first && norm.positions > 1),
      norm_(norm),
      rows_(norm.batch / norm.slices()) {
  const int64_t wanted = std::clamp<int64_t>(norm.elements_of(NormOperand::x) / kMinTaskElements, 1,
                                             kTasksPerThread * planned_threads());
  if (planes) {
    strip_rows_ = std::max<int64_t>(kStripElements / norm.positions, 1);
    pieces_ = ceil_div(norm.positions, kStripElements);
    const int64_t groups = norm.channels / norm.group_size;
    width_ = norm.group_size * std::clamp<int64_t>(kMinTaskElements / norm.set_size(), 1, groups);
  } else {
    rows_ *= norm.positions;
    while (rows_ % 2 == 0 && 2 * columns() <= kMinPixelColumns &&
           (columns() % kRowMultiple != 0 || columns() < kShortRow)) {
      fold *= 2;
      rows_ /= 2;
    }
    // An odd number of pixels leaves a ragged row, which must at least be long.
    for (int64_t factor = kMinPixelColumns / columns(); factor > 1 && columns() < kShortRow;
         --factor) {
      if (rows_ % factor != 0) continue;
      fold *= factor;
      rows_ /= factor;
    }
    strip_rows_ = kPixelRowsPerStrip;
    // Each task works out its columns' coefficients, so a short matrix is cut along its columns.
    const int64_t row_cuts = norm.slices() * std::max<int64_t>(rows_ / kMinPixelRows, 1);
    const int64_t share = round_up(ceil_div(columns(), ceil_div(wanted, row_cuts)), kRowMultiple);
    width_ = std::min(columns(), std::max(round_up(share, norm.group_size), kMinPixelColumns / 2));
  }
  splits = std::clamp<int64_t>(wanted / tasks(), 1, strips());
}

bool NormTiling::is_whole() const {
  return splits == 1 && (column_blocks() == 1 || (fold == 1 && width_ % norm_.group_size == 0));
}

NormTask NormTiling::task(int64_t index) const {
  const int64_t first = index % column_blocks() * width_;
  index /= column_blocks();
  return {index / splits, index % splits, first, std::min(first + width_, columns())};
}

}  // namespace faltung::cpu
