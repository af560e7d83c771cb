// What the rest of the library sees of the GPU backend.
#pragma once

#include <vector>

#include "backends/backend.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Throws UnsupportedError if there is no driver, or no compiler for the GPU.
Backend& backend(Device device);
/// Throws UnsupportedError if there is no driver.
int device_count(Device::Kind kind);
std::vector<Solver> solvers();
/// Whether some kernel may take a backward pass without an activation as a whole. It searches no
/// tilings, and so is quick.
bool has_one_kernel_for(const Problem& backward);

}  // namespace faltung::gpu
