#pragma once

#include <set>
#include <string>

#include "backends/gpu/solvers.hpp"

namespace faltung::testing {

/// What one of gpu::own_solvers offers, and nothing where the planner would not ask it.
std::vector<gpu::Program> programs_of(const Solver& solver, const Problem& problem,
                                      const gpu::Hardware& hardware,
                                      const gpu::Recipe& wanted = gpu::Recipe());

/// A short list of kernels for this hardware, in which each template argument of each kernel takes
/// every value that random problems give it. Of numbers, only 0, 1 and more are told apart.
std::set<gpu::KernelSource> covering_list(const gpu::Hardware& hardware);

/// The names of all kernels that there are templates for, read from the files themselves.
std::set<std::string> all_kernel_names();
/// Those without the ones that need tensor cores.
std::set<std::string> portable_kernel_names();

}  // namespace faltung::testing
