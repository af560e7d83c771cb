// Programs of cuda.depthwise_bands, for a GPU so small that each block has several jobs.
#pragma once

#include <utility>
#include <vector>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::testing {

using BandCase = std::pair<Problem, gpu::Program>;

/// Together these reach every part of its kernels.
inline constexpr int kBandCases = 17;
std::vector<BandCase> band_cases();

/// The same for the kernel that has the TMA move its boxes.
std::vector<BandCase> band_cases_for_tma();

/// Random problems, each with any of the programs of an exhaustive search.
std::vector<BandCase> random_band_cases(int count, int seed, int capability);

/// Holds it to the contract.
void check_program(const Problem& problem, const gpu::Program& program, Device device);

/// The two parts of a split f32 must keep it accurate, even at the ends of its range.
void check_split_f32(Device device);

}  // namespace faltung::testing
