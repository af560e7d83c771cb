// Random norms, and holding a backend's against the definition.
#pragma once

#include <cstdint>
#include <random>

#include "problem/norm.hpp"

namespace faltung::testing {

/// Any valid one, of up to some 100,000 elements.
Norm random_norm(std::mt19937_64& engine);

enum class NormData : std::uint8_t {
  gaussian,
  offset,    ///< x's mean is 1000 deviations, or as many as 16 bits resolve.
  outlier,   ///< The first element of x is huge.
  poisoned,  ///< One element of x is NaN, and one of dy infinite.
};

/// Runs it twice, with NaN in the outputs, the workspace and guard zones. Fails the current test
/// unless it keeps the contract, and gives the same bits both times.
void check_norm(const Norm& norm, Device device, NormData data, std::uint64_t seed);
/// Checks so many random ones, with each kind of data in turn.
void check_random_norms(Device device, int count, std::uint64_t seed);

}  // namespace faltung::testing
