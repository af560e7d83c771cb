// Conformance for programs that a test has chosen, and that the GPU at hand might not be offered.
#pragma once

#include <vector>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::testing {

using ProgramChoice = std::vector<gpu::Program>(const Problem&);

/// Checks each problem's programs on the GPU, and skips the test if there is none of a capability
/// from `least` to `most`.
void check_chosen_programs(const std::vector<Problem>& problems, ProgramChoice* choose, int least,
                           int most);

}  // namespace faltung::testing
