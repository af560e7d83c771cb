#pragma once

#include <set>

#include "backends/gpu/hardware.hpp"
#include "backends/gpu/runtime/compiler.hpp"

namespace faltung::testing {

/// A short list of kernels with every template and code path that runs on this hardware.
std::set<gpu::KernelSource> covering_list(const gpu::Hardware& hardware);

}  // namespace faltung::testing
