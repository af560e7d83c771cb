#include "adapters/margins.hpp"

#include <algorithm>

#include "adapters/adapters.hpp"

namespace faltung {
namespace {

/// The runs that fill `width` positions after an axis's end. Past one reflection each mode is
/// periodic, so a run repeats as many whole periods as are there, and their lengths double.
std::vector<Run> runs_after(const Axis& axis, int64_t width) {
  const int64_t end = axis.in + width;
  std::vector<Run> runs;
  int64_t filled = axis.in;
  int64_t start = 0;  // Of the periodic part.
  int64_t period = axis.in;
  if (axis.padding_mode == PaddingMode::replicate) {
    start = axis.in - 1;
    period = 1;
  } else if (axis.padding_mode == PaddingMode::reflect && axis.in > 1 && width > 0) {
    filled += runs.emplace_back(Run{filled, axis.in - 2, -1, std::min(width, axis.in - 1)}).length;
    period = 2 * (axis.in - 1);
  }
  while (filled < end) {
    const int64_t shift = (filled - start) / period * period;
    filled +=
        runs.emplace_back(Run{filled, filled - shift, 1, std::min(shift, end - filled)}).length;
  }
  return runs;
}

/// The margin before an axis mirrors one after it.
std::vector<Run> runs_around(const Axis& axis, int64_t padded_extent) {
  std::vector<Run> runs = runs_after(axis, padded_extent - axis.in - axis.pad);
  for (const auto& [to, from, step, length] : runs_after(axis, axis.pad)) {
    runs.push_back({axis.in - to - length, axis.in - 1 - from - step * (length - 1), step, length});
  }
  return runs;
}

}  // namespace

std::vector<PlacedCopy> padding_copies(const Problem& problem, const View& padded) {
  const int size = size_of(problem.dtype);
  const auto layout_at = [](const View::Extents& strides, int64_t bytes) {
    return layout_with(strides, alignment_after({}, bytes));
  };
  // The box that has been filled so far. It starts as x, and grows along one axis at a time.
  View::Extents sizes = view(problem, Operand::x).sizes;
  int64_t corner = 0;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes[a];
    if (axis.padding_mode != PaddingMode::zeros) corner += axis.pad * padded.strides[2 + a] * size;
  }
  std::vector<PlacedCopy> copies{
      {{problem.dtype, sizes, problem.x, layout_at(padded.strides, corner)}, 0, corner}};

  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes[a];
    if (axis.padding_mode == PaddingMode::zeros) continue;
    const int64_t stride = padded.strides[2 + a] * size;
    for (const Run& run : runs_around(axis, padded.sizes[2 + a])) {
      const int64_t from = corner + run.from * stride;
      const int64_t to = corner + run.to * stride;
      View::Extents read = padded.strides;
      read[2 + a] *= run.step;
      sizes[2 + a] = run.length;
      copies.push_back(
          {{problem.dtype, sizes, layout_at(read, from), layout_at(padded.strides, to)}, from, to});
    }
    sizes[2 + a] = padded.sizes[2 + a];
    corner -= axis.pad * stride;
  }
  return copies;
}

}  // namespace faltung
