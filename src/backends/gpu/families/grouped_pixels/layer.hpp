// What all schedules of a problem share: whether the family takes it, and its kernel's arguments.
#pragma once

#include <string>

#include "backends/gpu/families/grouped_pixels/config.hpp"
#include "faltung/problem.hpp"

namespace faltung::gpu::grouped_pixels {

/// Why the family does not take a problem, or nothing.
std::string refusal(const Problem& problem);

/// These lack all that a schedule chooses.
kernels::GroupedPixelsConfig config_of(const Problem& problem);
kernels::GroupedPixelsArguments arguments_of(const Problem& problem);

}  // namespace faltung::gpu::grouped_pixels
