// The problems that the tests run: known hard cases, and seeded random ones.
#pragma once

#include <array>
#include <functional>
#include <random>
#include <vector>

#include "faltung/solver.hpp"

namespace faltung::testing {

/// Each row of suite/edge_cases.csv in every pass, dtype and layout, with accumulate on and off.
/// With fewer samples than the default, a share of those variants.
std::vector<Problem> edge_cases();

/// A small canonical problem from one of the families of layers, in any pass, dtype and layout.
Problem random_problem(std::mt19937_64& engine);
/// The problem with some of its addresses not aligned to their elements.
Problem misaligned(Problem problem, std::mt19937_64& engine);
/// The same with any padding mode on each axis.
Problem with_padding_modes(Problem problem, std::mt19937_64& engine);
/// The same with a random activation and residual, as far as the pass and the solver take them.
Problem with_epilogue(Problem problem, const Solver& solver, std::mt19937_64& engine);
/// The same with moments, if the pass and the solver take them.
Problem with_moments(Problem problem, const Solver& solver, std::mt19937_64& engine);
/// The same with a random prologue and affine, if the solver takes them and the problem has no
/// sequences.
Problem with_prologue(Problem problem, const Solver& solver, std::mt19937_64& engine);
/// A weight pass as part of a backward pass without an activation, if the solver takes one. Any
/// other problem stays as it is.
Problem with_both_gradients(Problem problem, const Solver& solver);
/// Whether it takes only problems with a causal axis, or only the backward pass.
bool is_for_sequences(const Solver& solver);
/// The same with a causal first axis, and whichever features of sequences the solver takes. It may
/// become a backward pass. For a causal solver it becomes depthwise.
Problem with_sequences(Problem problem, const Solver& solver, std::mt19937_64& engine);
/// Valid offsets, with some segments empty or very short. None for a problem without segments.
std::vector<double> random_offsets(const Problem& problem, std::mt19937_64& engine);

/// The memory of x, w and y after `solve` has run on small integers in f64, whose sums are exact.
std::array<std::vector<double>, 3> integers_after(
    const Problem& problem, const std::function<void(const Operands&)>& solve);

}  // namespace faltung::testing
