// What the machine offers the tests, and how much of them to run.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "faltung/solver.hpp"

namespace faltung::testing {

/// Why the device cannot be used, or nothing if it can.
std::string unavailable(Device device);
/// The same for NVRTC. Under FALTUNG_TEST_REQUIRE_NVRTC it throws instead, which fails the test.
std::string nvrtc_unavailable();

/// One of the default solvers.
Solver solver_named(const std::string& name);

/// How many random problems each solver is given: FALTUNG_TEST_SAMPLES, or kDefaultSamples.
inline constexpr int kDefaultSamples = 120;
int samples();

/// An integer from the environment.
int setting(const char* name, int fallback);

/// Calls `work(i)` for each i below `count`: in order for the CPU, whose kernels use the cores
/// themselves. For a GPU the time goes into compiling, so on all cores, or FALTUNG_TEST_THREADS.
void for_each_index(Device device, std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace faltung::testing
