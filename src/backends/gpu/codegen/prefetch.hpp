// Memory is idle from the end of one kernel until the next has started its own loads. A dependent
// launch can fill that gap by asking for the first bytes of its inputs.
#pragma once

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// Gives the program's first launch what a sweep through the samples and positions reads first.
void add_prefetches(Program& program, const Problem& problem, const Hardware& hardware);

}  // namespace faltung::gpu
