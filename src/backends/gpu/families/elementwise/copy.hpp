#pragma once

#include "backends/backend.hpp"
#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// A program that copies from the x pointer to the y pointer.
Program copy_program(const Copy& copy);
Program gather_program(const Gather& gather);

}  // namespace faltung::gpu
