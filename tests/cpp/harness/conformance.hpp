// The contract, as a test of any candidate on any problem.
#pragma once

#include <cmath>
#include <functional>
#include <span>

#include "faltung/planner.hpp"

namespace faltung::testing {

/// Allows every candidate that any policy could.
inline const Policy kAllowAll{.math = {.tf32 = true, .transforms = true}};

/// Builds each candidate and runs it on guarded tensors, with NaN in its outputs and workspace:
///
///  - on whole numbers, dense or sparse, where own direct kernels must match the fp64 reference,
///    rounded once, and a vendor's must keep them whole and keep zeros;
///  - on random data, where it must meet the error bound and give the same bits twice;
///  - on positive data far from zero, where it must meet the bound and give no negative result;
///  - with one huge value in an activation, which must change no bit outside its windows;
///  - with NaN and Inf, few or many, in an activation or the weights, which own kernels must keep
///    inside their windows.
///
/// Transforms are held only to the error bounds, and to the last.
///
/// Adds a test failure for each breach, and returns how many candidates could be built.
int check_candidates(const Problem& problem, Device device, std::span<const Candidate> candidates);

/// Checks every candidate of one solver on `count` random problems that it accepts, of up to so
/// many multiply-adds and elements. Returns how many candidates ran.
int check_solver(const Solver& solver, Device device, int count, std::uint64_t seed,
                 double size = HUGE_VAL);

/// The size for kernels that run on fibres, and for adapters that wrap many others.
inline constexpr double kSmallSize = 1e5;

}  // namespace faltung::testing
