// Channels-first layers whose groups have 4 to 32 channels, with small filters, on mma.sync.
//
// Planes are copied into shared memory as they lie, and results leave as whole runs too. A lane
// gathers its operands from there, a pair of columns at a time, so nothing is transposed. A group's
// weights, or their sums, stay in registers. No product mixes groups or has a structural zero, so a
// NaN stays in its window with no repair. Memory is the bound.
#pragma once

#include "backends/gpu/families/grouped_planes/forward.cuh"
#include "backends/gpu/families/grouped_planes/weight_grad.cuh"

namespace faltung::gpu::kernels {

template <class T, GroupedConfig kConfig, template <class, GroupedConfig> class Pass>
void grouped_planes(const Pointers& pointers, const GroupedArguments& arguments) {
  Pass<T, kConfig>(pointers, arguments).run();
}

}  // namespace faltung::gpu::kernels
