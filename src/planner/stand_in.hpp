// A view into a much larger tensor, such as a crop, would need scratch memory as large as that
// tensor. So it is timed and checked through a stand-in whose gaps have been closed up.
#pragma once

#include "faltung/problem.hpp"

namespace faltung {

/// The problem itself, unless an operand reaches over several times the memory that it fills. That
/// operand keeps the order of its axes, the alignment of its strides, and a small gap for each gap.
Problem stand_in_for(Problem problem);

}  // namespace faltung
