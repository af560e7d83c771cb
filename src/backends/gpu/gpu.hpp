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

}  // namespace faltung::gpu
