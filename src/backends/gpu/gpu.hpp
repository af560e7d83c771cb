// What the rest of the library sees of the GPU backend.
#pragma once

#include <vector>

#include "core/backend.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu {

/// Throws Error if there is no driver or no such GPU.
Backend& backend(Device device);
std::vector<Solver> solvers();

}  // namespace faltung::gpu
