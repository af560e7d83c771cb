// What all schedules of a problem share: whether the family takes it, and its kernel's arguments.
#pragma once

#include <string>
#include <vector>

#include "backends/gpu/families/grouped_pixels/config.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "backends/gpu/runtime/tensor_mapping.hpp"
#include "faltung/problem.hpp"

namespace faltung::gpu::grouped_pixels {

/// Whether y is the source.
constexpr bool is_reversed(const Problem& problem) {
  return problem.pass == Pass::data || problem.pass == Pass::backward;
}

/// Why the family does not take a problem, or nothing.
std::string refusal(const Problem& problem);

/// These lack all that a schedule chooses.
kernels::GroupedPixelsConfig config_of(const Problem& problem);
kernels::GroupedPixelsArguments arguments_of(const Problem& problem);

/// Whether the TMA can move the problem's boxes.
bool suits_tma(const Problem& problem, const Hardware& hardware);
/// Whether it can move this one, which has all channels of its pixels if it `is_whole`.
bool suits_tma(const kernels::PixelBox& box, bool is_whole);
/// In the order of GroupedPixelsTmaArguments.
std::vector<TensorMapping> mappings_of(const Problem& problem,
                                       const kernels::GroupedPixelsConfig& config);

}  // namespace faltung::gpu::grouped_pixels
