#pragma once

#include "faltung/problem.hpp"

namespace faltung::gpu {

/// Whether each output along the axis reads just the input at its own position.
bool is_plain(const Axis& axis);

/// The same sums over the same memory, with as few axes as the strides allow. An axis cut into
/// patches becomes more channels, and axes that no window crosses become one.
Problem with_merged_axes(Problem problem);

}  // namespace faltung::gpu
