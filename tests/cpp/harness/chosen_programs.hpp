// Conformance for programs that a test has chosen, and that the GPU at hand might not be offered.
#pragma once

#include <string>
#include <vector>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::testing {

using ProgramChoice = std::vector<gpu::Program>(const Problem&);

/// The model's favourite, and a seeded sample of the others that an exhaustive search would get:
/// at most `count` in all.
std::vector<gpu::Program> sample_programs(const std::string& solver, const Problem& problem,
                                          const gpu::Hardware& hardware, std::size_t count);

/// The source text of all kernels that are chosen for a problem. The test fails if there are none,
/// or if one takes more shared memory than the hardware has.
std::string chosen_sources(const Problem& problem, ProgramChoice* choose,
                           const gpu::Hardware& hardware);

/// Checks each problem's programs on the GPU, and skips the test if there is none of a capability
/// from `least` to `most`.
void check_chosen_programs(const std::vector<Problem>& problems, ProgramChoice* choose, int least,
                           int most);

}  // namespace faltung::testing
