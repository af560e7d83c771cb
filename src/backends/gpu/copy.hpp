#pragma once

#include "backends/gpu/program.hpp"
#include "core/backend.hpp"

namespace faltung::gpu {

/// A program that copies from the x pointer to the y pointer.
Program copy_program(const Copy& copy);

}  // namespace faltung::gpu
