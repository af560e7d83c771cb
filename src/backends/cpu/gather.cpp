// A gather as one copy for each run of positions whose sources follow one another.
#include "backends/cpu/gather.hpp"

#include <algorithm>

#include "backends/cpu/copy.hpp"

namespace faltung::cpu {
namespace {

using Source = SequenceMap::Source;

/// Copies `length` positions of so many rows, from `row` and `position` of y on.
void copy_run(const Gather& gather, const Operands& operands, const Source& source, int64_t row,
              int64_t rows, int64_t position, int64_t length, const Context& context) {
  static constexpr double kZero = 0;
  const auto at = [&](void* data, const Layout& layout, int64_t outer, int64_t along) {
    const int64_t offset = outer * layout.outer + along * strides_of(layout).at(gather.axis);
    return static_cast<std::byte*>(data) + offset * size_of(gather.dtype);
  };
  Copy copy{.dtype = gather.dtype, .sizes = gather.sizes, .to = gather.y};
  copy.sizes[0] = rows;
  copy.sizes.at(gather.axis) = length;
  const void* from = &kZero;
  if (source.from != Source::From::zero) {
    const bool is_history = source.from == Source::From::history;
    copy.from = is_history ? gather.history : gather.x;
    from = at(is_history ? operands.history : operands.x, copy.from, source.row, source.position);
  }
  copier_for(copy)(from, at(operands.y, gather.y, row, position), context);
}

}  // namespace

Executable gatherer_for(const Gather& gather) {
  return {[gather](const Operands& operands, std::byte*, const Context& context) {
    if (View{gather.sizes}.elements() == 0) return;
    SequenceMap map = gather.map;
    map.segments.offsets = static_cast<const int*>(operands.segments);
    // Without segments, all rows have the same runs.
    const int64_t rows = map.segments.count > 1 ? 1 : gather.sizes[0];
    const int64_t end = gather.sizes.at(gather.axis);
    for (int64_t row = 0; row < gather.sizes[0]; row += rows) {
      for (int64_t position = 0, length = 0; position < end; position += length) {
        const Source first = map.source_of(row, position);
        length = std::min<int64_t>(first.run, end - position);
        copy_run(gather, operands, first, row, rows, position, length, context);
      }
    }
  }};
}

}  // namespace faltung::cpu
