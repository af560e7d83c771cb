#include "planner/stand_in.hpp"

#include <algorithm>
#include <cstdlib>

#include "problem/shape.hpp"

namespace faltung {
namespace {

/// A slice of the channels is common, and cheap enough to time as it lies.
constexpr int64_t kMaxPlacesPerElement = 4;
constexpr int64_t kNegligiblePlaces = 1 << 16;

bool is_sparse(const View& shape) {
  if (shape.elements() == 0) return false;
  const int64_t places = shape.max_offset() - shape.min_offset() + 1;
  return places > kNegligiblePlaces && places / kMaxPlacesPerElement > shape.elements();
}

View::Extents closed_up(const View& shape, DType dtype) {
  const int64_t granule = Layout::kFullAlignment / size_of(dtype);
  std::array<std::size_t, 5> axes{0, 1, 2, 3, 4};
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return std::abs(shape.strides[axis]); });

  View::Extents strides{};
  // What the next stride would be if it left no gap, before and after.
  int64_t old_dense = 1;
  int64_t dense = 1;
  for (const std::size_t axis : axes) {
    const int64_t old = std::abs(shape.strides[axis]);
    if (old == 0) continue;
    const int64_t least = old == old_dense ? dense : dense + 1;
    const int64_t stride = least + floor_mod(old - least, granule);
    strides[axis] = shape.strides[axis] < 0 ? -stride : stride;
    old_dense = old * shape.sizes[axis];
    dense = stride * shape.sizes[axis];
  }
  return strides;
}

}  // namespace

Problem stand_in_for(Problem problem) {
  for (const Operand operand : kOperands) {
    const View shape = view(problem, operand);
    if (!is_sparse(shape)) continue;
    const int alignment = layout_of(problem, operand).alignment;
    set_layout(problem, operand, layout_with(closed_up(shape, problem.dtype), alignment));
  }
  return canonical(problem);
}

}  // namespace faltung
